"""What a steady step asks of the host and the device, counted; and what happens if its trust is misplaced."""

from functools import wraps

import diffusers
import pytest
import torch

import cfgcache
from cfgcache.integrations.diffusers.passes.comparisons import Comparisons
from tests.fixtures.composed_pipelines import controlnet
from tests.fixtures.counting import steady_step
from tests.fixtures.harness import CASES, build, predictions, rewritten, worst_error

# Deep enough that the few operations of a pass's own weigh no more than at real depth.
DEEP = {
    "sd": {"layers_per_block": 2},
    "sdxl": {"layers_per_block": 2},
    "sana": {"num_layers": 6},
    "pixart-sigma": {"num_layers": 6},
    "flux": {"num_layers": 3, "num_single_layers": 6},
    "qwen-image": {"num_layers": 6},
    "wan": {"num_layers": 6},
}
# diffusers' guiders hook the model between its passes, as a callback might.
LIBRARY_LOOPS = [name for name in CASES if not name.startswith("modular")]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LIBRARY_LOOPS)
def test_the_exact_mode_adds_no_wait(name):
    """CI counts the waits of a sample of these on a second device, in tests/device."""
    steps = (20, 24) if name.startswith("wan2.2") else (8, 12) if name.endswith(("img2img", "wan-video")) else (5, 6)
    case = build(name)
    stock = steady_step(case, steps)
    with cfgcache.enable(case.pipe, strict=True) as handle:
        ours = steady_step(case, steps)
    assert handle.report().applied and not ours.by_wait - stock.by_wait


@pytest.mark.parametrize("pack", ["auto", pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*DEEP, "omnigen-edit"])
def test_a_step_dispatches_no_more_than_stocks(name, pack):
    case = build(name, **DEEP.get(name, {"num_layers": 6}))
    stock = steady_step(case, (4, 5))
    with cfgcache.enable(case.pipe, strict=True, pack=pack):
        assert steady_step(case, (4, 5)).ops <= (1.02 if name in DEEP else 1.2) * stock.ops


def test_beside_a_callback_every_step_is_compared_by_value():
    """It edits through `.data`, which no count of edits shows, long after the first steps."""
    case = build("flux")
    negative = case.inputs["negative_prompt_embeds"]

    def edit(pipe, step, *_):
        if step in (5, 7):
            negative.data.neg_()
        return {}

    call = {"num_inference_steps": 10, "callback_on_step_end": edit}
    expected = predictions(case, **call)
    with cfgcache.enable(case.pipe, strict=True) as handle:
        assert worst_error(predictions(case, **call), expected) < 1e-4
    assert handle.report().passes_packed > 3


def part_late(scheduler):
    """As a later diffusers might: late in the loop, the branches of one batch get different latents."""

    def scale(stock, self, x, time):
        return stock(self, x, time) + (time < 300) * torch.arange(len(x)).view(-1, 1, 1, 1)

    return rewritten(scheduler, "scale_model_input", scale)


def test_after_misplaced_trust_the_call_is_made_again(monkeypatch):
    case = build("sd")
    monkeypatch.setattr(type(case.pipe.scheduler), "scale_model_input", part_late(type(case.pipe.scheduler)))
    expected = predictions(case, num_inference_steps=10)
    with cfgcache.enable(case.pipe, strict=True) as handle:
        assert worst_error(predictions(case, num_inference_steps=10)[10:], expected) < 1e-4
        assert "ran twice" in str(handle.report()) and handle.report().passes == 10
        assert worst_error(predictions(case, num_inference_steps=10), expected) < 1e-4
    assert "image-only layers shared" in handle.report().applied


@pytest.mark.parametrize("given", ["a generator", "the global seed", "latents"])
def test_the_call_that_is_made_again_draws_the_same_noise(given, monkeypatch):
    case = build("sd")
    case.pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler()
    monkeypatch.setattr(type(case.pipe.scheduler), "scale_model_input", part_late(type(case.pipe.scheduler)))

    def draw():
        torch.manual_seed(5)
        own = {
            "a generator": {"generator": torch.Generator().manual_seed(3)},
            "latents": {"latents": torch.ones(1, 4, 8, 8)},
        }
        return case.pipe(**case.inputs | own.get(given, {}) | {"num_inference_steps": 10, "output_type": "latent"})[0]

    expected, state = draw(), torch.get_rng_state()
    with cfgcache.enable(case.pipe, strict=True) as handle:
        assert worst_error([draw()], [expected]) < 1e-4 and torch.equal(torch.get_rng_state(), state)
    assert "ran twice" in str(handle.report())


@pytest.mark.parametrize("other", [1, torch.nan])
def test_neither_infinity_nor_nan_hides_misplaced_trust(other):
    comparisons, mask = Comparisons(trusting=True), torch.tensor([0, -torch.inf])
    assert all(comparisons.same("claim", mask, mask.clone()) for _ in range(3)) and comparisons.held()
    assert comparisons.same("claim", mask, mask + other) and not comparisons.held()


@pytest.mark.parametrize("place", ["__call__", "step", "scale_model_input", "a hook on another model"])
def test_user_code_on_a_class_or_another_model_may_change_the_weights(place, monkeypatch):
    case, calls = controlnet(), []
    weight = case.denoiser.mid_block.attentions[0].transformer_blocks[0].attn2.to_v.weight

    def flip(*_):
        calls.append(None)
        if len(calls) % 8 in (5, 0):
            weight.neg_()
        return {}

    kind, name = (type(case.pipe), "__call__") if place == "__call__" else (type(case.pipe.scheduler), place)
    stock = getattr(kind, name, None)
    if place == "__call__":
        monkeypatch.setattr(kind, name, wraps(stock)(lambda *a, **k: stock(*a, **k, callback_on_step_end=flip)))
    elif stock:
        monkeypatch.setattr(kind, name, wraps(stock)(lambda *a, **k: (flip(), stock(*a, **k))[1]))
    else:
        case.pipe.controlnet.register_forward_hook(lambda *_: flip() or None)
    expected = predictions(case, num_inference_steps=8)
    with cfgcache.enable(case.pipe, strict=True) as handle:
        assert worst_error(predictions(case, num_inference_steps=8), expected) < 1e-4
    assert handle.report().caches_built > 1
