"""diffusers' pipelines on the device: stock's result, on the fast path, with no wait added to a steady step."""

import warnings
from contextlib import nullcontext
from functools import partial

import diffusers
import pytest
import torch
from peft import LoraConfig

import cfgcache
from cfgcache.attention.memory import upload
from cfgcache.budget import gauge
from cfgcache.budget.calibrated import CHECKS
from cfgcache.integrations.common import digests
from cfgcache.integrations.diffusers import offload_modulation
from cfgcache.integrations.diffusers.layers import modulation
from tests.fixtures import prompted
from tests.fixtures.harness import build, noise_in_fp32, predictions, worst_error
from tests.fixtures.profiles import calibrated

from .backend import NAME, counted_waits, without_float64
from .comparing import LATENT, assert_close, assert_no_wait_added, enabled_calls, inputs_on_device, stock_calls

pytestmark = pytest.mark.slow

STEPS = 4, 5  # by then every comparison is trusted
TEXT, TABLES, PACKED = "prompt prepared for attention once", "timestep layers run ahead", "guidance run in one pass"
# The documented cost of a table: a step reads its timestep, and uploads each branch's rows. That upload blocks here as
# on MPS, and does not on CUDA.
LOOK_UP = {modulation.__name__: 1, upload.__module__: 2}
# An operator costs several times what it does on the host, so these have one block of each kind.
SHALLOW = {
    "sd": {
        "block_out_channels": (16,),
        "down_block_types": ("CrossAttnDownBlock2D",),
        "up_block_types": ("UpBlock2D",),
    },
    "flux": {"num_layers": 1, "num_single_layers": 1},
    "wan": {"num_layers": 1},
    "qwen-image": {"num_layers": 1},
}
FLAVOURS = {"float64": nullcontext, "no float64": without_float64}


@pytest.mark.parametrize(
    ("name", "saving", "flavour"),
    [
        ("omnigen-edit", "prompt and input images read once", "no float64"),
        ("sd", TEXT, "no float64"),
        ("sdxl", TEXT, "float64"),
        ("sana", TEXT, "no float64"),
        ("pixart-sigma", TEXT, "float64"),
        ("wan", TEXT, "float64"),
        ("flux", PACKED, "no float64"),
        ("qwen-image", PACKED, "float64"),
        ("qwen-image-padded", "padding dropped", "no float64"),
    ],
)
def test_a_family_in_bf16(name, saving, flavour):
    call = LATENT | {"num_inference_steps": STEPS[1]}
    with FLAVOURS[flavour](), noise_in_fp32():
        case = build(name).to(NAME, torch.bfloat16)
        stock, ours = stock_calls(case, STEPS), enabled_calls(case, STEPS)
        with cfgcache.enable(case.pipe, strict=True):
            in_fp32 = predictions(case.to(NAME, torch.float32), **call)
        truth = predictions(case.to("cpu", torch.float32), **call)
    assert_close(in_fp32, truth)  # bf16's own rounding would hide an error of a few percent
    assert_close(ours.predictions, truth, 1.5 * worst_error(stock.predictions, truth))
    assert saving in ours.report.applied, str(ours.report)
    assert_no_wait_added(ours.waits, stock.waits)


def under_a_manager(pipe):
    manager = diffusers.ComponentsManager()
    for name, part in pipe.components.items():
        if isinstance(part, torch.nn.Module):
            manager.add(name, part)
    manager.enable_auto_cpu_offload(NAME)


OFFLOADS = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(device=NAME),
    "sequential": lambda pipe: pipe.enable_sequential_cpu_offload(device=NAME),
    "block": lambda pipe: pipe.enable_group_offload(torch.device(NAME), num_blocks_per_group=1),
    "leaf": lambda pipe: pipe.enable_group_offload(torch.device(NAME), offload_type="leaf_level"),
    "modulation": partial(offload_modulation, device=NAME),
    "manager": under_a_manager,
}


@pytest.mark.parametrize(
    ("way", "name", "saving"),
    [
        ("model", "wan", TEXT),
        ("sequential", "wan", TEXT),
        ("sequential", "flux", TABLES),
        ("block", "qwen-image", TABLES),
        ("leaf", "ltx", TEXT),
        ("modulation", "qwen-image", TABLES),
        ("manager", "modular-wan", TEXT),
    ],
)
def test_under_offload(way, name, saving):
    case = inputs_on_device(build(name, **SHALLOW.get(name, {})))
    OFFLOADS[way](case.pipe)
    stock, ours = stock_calls(case, STEPS), enabled_calls(case, STEPS)
    assert_close(ours.predictions, stock.predictions)
    assert saving in ours.report.applied, str(ours.report)
    assert_no_wait_added(ours.waits, stock.waits, allowed=LOOK_UP if saving == TABLES else None)
    assert ours.waits.total() <= stock.waits.total(), (ours.waits, stock.waits)


@pytest.mark.parametrize("use_dora", [False, True])
def test_modulation_on_the_host_visits_the_device_with_a_later_loras_weights(use_dora):
    case = inputs_on_device(build("flux", **SHALLOW["flux"]))
    offload_modulation(case.pipe, NAME)
    case.denoiser.add_adapter(LoraConfig(r=4, target_modules=["norm1.linear"], use_dora=use_dora))
    owner = case.denoiser.transformer_blocks[0].norm1
    weights = list(owner.parameters())
    case(**LATENT, num_inference_steps=1)  # the device refuses a weight that stays behind
    assert all(now is then and now.is_cpu for now, then in zip(owner.parameters(), weights, strict=True))


def assert_budget_as_on_the_host(case, steps, budget, predict="all"):
    """The longer call has more steps of both kinds, so that the waits of a predicted step count too."""
    with cfgcache.enable(case.pipe, budget=budget, predict=predict):
        expected = predictions(case, **LATENT, num_inference_steps=steps[1])
    case.to(NAME, torch.float32)
    stock = stock_calls(case, (3, 3 + steps[1] - steps[0]))
    ours = enabled_calls(case, steps, budget=budget, predict=predict)
    assert_close(ours.predictions, expected, 1e-3)
    assert ours.report.spent <= budget, str(ours.report)
    assert_no_wait_added(ours.waits, stock.waits)


@pytest.mark.parametrize(("predict", "budget", "steps"), [("all", 0.75, (12, 16)), ("guidance", 0.9, (14, 17))])
@pytest.mark.parametrize(("name", "flavour"), [("sd", "float64"), ("flux", "no float64"), ("wan", "no float64")])
def test_a_budget(name, flavour, predict, budget, steps):
    with FLAVOURS[flavour]():
        assert_budget_as_on_the_host(build(name, **SHALLOW[name]), steps, budget, predict)


def test_a_budget_under_a_scheduler_that_adds_noise():
    case = build("sd", **SHALLOW["sd"])
    case.pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler()
    with warnings.catch_warnings(), without_float64():
        warnings.filterwarnings("ignore", "the sampler adds noise")
        assert_budget_as_on_the_host(case, (16, 20), 0.75)


def test_a_profile_is_fitted_there_and_waits_only_to_check_its_misses():
    call = LATENT | {"num_inference_steps": 14}
    case = build("sana", num_layers=1).to(NAME, torch.float32)
    with without_float64():
        profile = calibrated(case, budget=0.75, runs=12, **call)
        entry = profile.entries[0]
        predict = "guidance" if "c" in entry.passes else "all"
        with cfgcache.enable(case.pipe, budget=0.75, predict=predict), counted_waits() as budgets_waits:
            predictions(case, **call)
        with cfgcache.enable(case.pipe, profile=profile, strict=True) as handle:
            with counted_waits() as waits:
                got = predictions(case, **call)
            report = handle.report()
            assert_close(got, predictions(case.to("cpu", torch.float32), **call), 1e-3)
    assert entry.weights and report.steps == entry.passes and not report.fallbacks, str(report)
    # The denoiser's and the decoder's weights are recognised once in a call.
    assert_no_wait_added(waits, budgets_waits, {gauge.__name__: len(CHECKS), digests.__name__: 2})


@pytest.mark.parametrize(("make", "way"), [(prompted.stable_diffusion, None), (prompted.flux, "model")])
def test_the_prompt_cache(make, way):
    case = make()
    if way:
        OFFLOADS[way](case.pipe)
    else:
        case.pipe.to(NAME)
    with without_float64():
        expected = predictions(case)
        with cfgcache.enable(case.pipe, prompt_cache="10MB", strict=True) as handle:
            for _ in range(2):
                assert_close(predictions(case), expected)
    report = handle.report()
    assert report.prompt_cache_hits and not report.prompt_cache_misses and not report.fallbacks, str(report)
