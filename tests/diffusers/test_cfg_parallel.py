"""Branches across ranks, in real processes. The functions before each test run in every rank."""

import os
import time
import warnings

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.models.attention_processor import AttnProcessor2_0

import cfgcache
from cfgcache.distributed import Fingerprint, assign
from tests.fixtures import composed_pipelines as composed
from tests.fixtures import internals, setups
from tests.fixtures import joint_pipelines as joint
from tests.fixtures.counting import count_flops, probe
from tests.fixtures.harness import CASES, build, predictions, worst_error
from tests.fixtures.probes import Poisoning
from tests.fixtures.ranks import Ranks, pairs

pytestmark = pytest.mark.slow


def with_inputs(case, **more):
    case.inputs |= more
    return case


MORE = {
    "controlnet": composed.controlnet,
    "pix2pix": composed.instruct_pix2pix,
    "cogvideox": joint.cogvideox,  # of no family
    "skip-layers": setups.skip_layers,
    "qwen-image-edit, two images": lambda: with_inputs(build("qwen-image-edit"), num_images_per_prompt=2),
    "two prompts": lambda: build("sana", prompt=(7, 2), negative=(1, 1)),
    "two prompts, one by one": lambda: build("wan", prompt=(7, 2), negative=(1, 3)),
}


@pytest.fixture(scope="module")
def three():
    with Ranks(3) as ranks:
        yield ranks


def make(name):
    torch.manual_seed(0)
    case = MORE[name]() if name in MORE else build(name)
    return case.to("cuda", torch.float32) if dist.get_backend() == "nccl" else case


def compare(name, size=2, options=None, changes=None):
    """The error against one process with the same options, and the reports of both."""
    case, options, changes = make(name), options or {}, changes or {}
    with cfgcache.enable(case.pipe, pack=False, **options) as alone, warnings.catch_warnings():
        warnings.simplefilter("ignore", cfgcache.FallbackWarning)
        expected = predictions(case, **changes)
        with cfgcache.enable(case.pipe, group=pairs["first"] if size == 2 else dist.group.WORLD, **options) as handle:
            return worst_error(predictions(case, **changes), expected), handle.report(), alone.report()


def assert_spread(results, tolerance=1e-4):
    for rank, (error, report, alone) in enumerate(results):
        assert error < tolerance and report.rank == rank and report.fallbacks in ([], alone.fallbacks)
        assert f"branches spread over {len(results)} ranks" in report.applied
    return [report for _, report, _ in results]


ONE_CALL_EACH = {"ideogram4"}  # its branches go to two different models
VARIANTS = ("sd2", "sd-", "sdxl-", "wan-image-", "wan2.2-", "wan-video", "pixart-alpha", "sana-qk", "cosmos3-")


@pytest.mark.parametrize("name", [name for name in (*CASES, *MORE) if not name.startswith(VARIANTS)])
def test_two_ranks_give_one_processs_result(name, three):
    if name.startswith("omnigen"):
        build(name)  # skips without torchvision
    reports = assert_spread(three.run(compare, name, ranks=2))
    assert all(report.bytes_sent for report in reports) or name in ONE_CALL_EACH


@pytest.mark.parametrize(("name", "working"), [("sana", 2), ("wan", 2), ("pix2pix", 3), ("two prompts", 3)])
def test_three_ranks(name, working, three):
    reports = assert_spread(three.run(compare, name, 3))
    assert sum(report.bytes_sent > 0 for report in reports) == working


@pytest.mark.parametrize("name", ["cosmos3", "pixart-sigma"])
def test_a_rank_holds_only_its_branches_caches(name, three):
    results = three.run(compare, name, 3)
    held = [report.kv_bytes_by_device.get("cpu", 0) for report in assert_spread(results)]
    assert held[0] and held[1] and not held[2] and sum(held) == results[0][2].kv_bytes_by_device["cpu"]


@pytest.mark.parametrize("predict", ["all", "guidance"])
@pytest.mark.parametrize("name", ["sd", "flux"])
def test_with_a_budget(name, predict, three):
    results = three.run(compare, name, 2, {"budget": 0.8, "predict": predict}, {"num_inference_steps": 20}, ranks=2)
    assert all(report.spent == results[0][2].spent < 1 for report in assert_spread(results, 1e-3))


def audited(trouble):
    """Each rank has a store of its own, and the second alone returns latents and has a callback."""

    def callback(pipe, step, timestep, tensors):
        if trouble:
            pipe._progress = step
        return {}

    case, is_second, reports = make("flux"), dist.get_rank() == 1, []
    own = {"output_type": "latent", "callback_on_step_end": callback} if is_second else {}
    with cfgcache.enable(case.pipe, group=pairs["first"], psnr=10, audits="memory", on_report=reports.append):
        for _ in range(2):
            case(num_inference_steps=12, **own)
    return reports


def test_under_a_target_the_ranks_audit_together_and_compute_the_same_steps(three):
    (audit, first), (its_audit, second) = three.run(audited, False, ranks=2)
    assert audit.spent == its_audit.spent == 1.5 and audit.measured_psnr and its_audit.measured_psnr
    assert first.steps == second.steps and "." in first.steps and first.bytes_sent and second.bytes_sent


def test_no_rank_audits_a_call_that_one_of_them_cannot_repeat(three):
    reports = [report for own in three.run(audited, True, ranks=2) for report in own]
    assert all(report.spent == 1 and "a callback changed" in str(report) for report in reports)


def poisoned():
    case = make("pix2pix")  # three branches, so that one rank runs two
    expected = predictions(case)
    torch.compiler.reset()
    case.denoiser.compile(backend=Poisoning(), fullgraph=True)
    with cfgcache.enable(case.pipe, group=pairs["first"]) as handle:
        return worst_error(predictions(case), expected), handle.report().bytes_sent


def test_no_output_is_read_after_the_next_forward(three):
    assert all(error < 1e-4 and sent for error, sent in three.run(poisoned, ranks=2))


def unsplittable(name):
    torch.manual_seed(0)
    if name == "layer numbers":
        case = joint.sd3(prompt=(7, 3), negative=(1, 1))
        case.inputs |= {"skip_guidance_layers": [0, 1], "skip_layer_guidance_start": 0, "skip_layer_guidance_stop": 1}
    elif name == "positions":
        case = joint.flux(prompt=(2, 2), negative=(1, 1), slots=2)
    else:
        case = with_inputs(build("sd"), num_images_per_prompt=4)
        case.denoiser.set_attn_processor(type("Frames", (AttnProcessor2_0,), {"__module__": "diffusers.pipelines.x"})())
    expected = predictions(case)
    with cfgcache.enable(case.pipe, group=pairs["first"]) as handle, warnings.catch_warnings():
        warnings.simplefilter("ignore", cfgcache.FallbackWarning)
        return worst_error(predictions(case), expected), str(handle.report())


@pytest.mark.parametrize(
    ("name", "reason"),
    [("layer numbers", "its skip_layers may"), ("positions", "without the others"), ("processor", "every branch")],
)
def test_rows_that_cannot_be_told_apart_stay_together(name, reason, three):
    for error, report in three.run(unsplittable, name, ranks=2):
        assert error < 1e-4 and reason in report


def work(name):
    """This rank's share of stock's FLOPs, and the exchanges that it took part in."""
    case, exchanges, stock = make(name), [], dist.all_gather_object

    def call():
        return case(num_inference_steps=6, output_type="latent")

    whole = count_flops(call)
    dist.all_gather_object = lambda *args: (exchanges.append(None), stock(*args))
    try:
        with cfgcache.enable(case.pipe, strict=True, group=pairs["first"]):
            return count_flops(call) / whole, len(exchanges)
    finally:
        dist.all_gather_object = stock


@pytest.mark.parametrize(("name", "first_step"), [("sdxl", 1), ("flux", 2)])
def test_each_rank_does_half_the_work_with_one_exchange_a_step(name, first_step, three):
    for share, exchanges in three.run(work, name, ranks=2):
        assert share < 0.55 and exchanges == first_step + 5 + 1


def edit_negative(pipe, step, timestep, tensors):
    return {"negative_prompt_embeds": -tensors["negative_prompt_embeds"]} if step == 1 else {}


def test_a_foreseen_call_that_changes_is_computed_anew(three):
    changes = {"callback_on_step_end": edit_negative, "callback_on_step_end_tensor_inputs": ["negative_prompt_embeds"]}
    assert_spread(three.run(compare, "wan", 2, None, changes | {"num_inference_steps": 5}, ranks=2))


def beside(name):
    def run(**options):
        torch.manual_seed(0)
        case = setups.SETUPS[name][0]()
        setups.SETUPS[name][1](case)
        with cfgcache.enable(case.pipe, **options) as handle, warnings.catch_warnings():
            warnings.simplefilter("ignore", cfgcache.FallbackWarning)
            return predictions(case, num_inference_steps=4, output_type="latent"), handle.report()

    got, report = run(group=pairs["first"])
    return worst_error(got, run()[0]), report


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("PAG", "may count on having every branch"),
        ("FirstBlockCache, cross families", "a cache of its own"),
        ("IP-Adapter, with a scale that a callback changes", None),
        ("LoRA, re-weighted by a callback", None),
        ("T2I-Adapter", None),
        ("Group offload", None),
    ],
)
def test_beside_other_things(name, reason, three):
    for error, report in three.run(beside, name, ranks=2):
        assert error < 1e-4 and (reason in str(report) and not report.bytes_sent if reason else report.bytes_sent)


def go_wrong(name, fault):
    """Rank 1 differs. Returns the error, the steps done before it, and the next call's result."""
    case, steps, odd = make(name), [], dist.get_rank() == 1

    def fail(*_):
        raise KeyError("injected")

    def on_step(pipe, step, *_):
        steps.append(step)
        if odd and step == 1:
            {"callback": fail, "death": lambda: os._exit(1), "sleep": lambda: time.sleep(8)}.get(fault, list)()
        return {}

    changes = {
        "latents": {"generator": torch.Generator().manual_seed(1)},
        "prompt": {"prompt_embeds": case.inputs["prompt_embeds"].roll(1, 1)},
        "negative": {"negative_prompt_embeds": -case.inputs["negative_prompt_embeds"]},
        "unguided": {"guidance_scale": 1.0},
        "scale": {"guidance_scale": 4.51},
        "arguments": {"height": 33},
    }
    if odd and fault in ("denoiser", "decoder"):
        (case.denoiser.proj_out if fault == "denoiser" else case.pipe.vae.decoder).register_forward_pre_hook(
            probe(fail)
        )
    with cfgcache.enable(case.pipe, group=pairs["first"]), pytest.raises(Exception) as caught:
        case(callback_on_step_end=on_step, **changes.get(fault, {}) if odd else {})
    after = None if fault in ("death", "sleep") else compare(name)[0]
    return f"{caught.type.__name__}: {caught.value}", len(steps), after


@pytest.mark.parametrize(
    ("name", "fault", "argument"),
    [
        ("sana", "latents", "in hidden_states"),
        ("sana", "prompt", "in encoder_hidden_states"),
        ("sana", "unguided", "hidden_states"),
        ("wan", "scale", "the call's guidance_scale"),
        ("wan", "negative", "in encoder_hidden_states"),
    ],
)
def test_ranks_that_differ_are_told_at_the_first_step(name, fault, argument, three):
    for message, steps, after in three.run(go_wrong, name, fault, ranks=2):
        assert message.startswith("ValueError: rank 1 differs from rank 0") and argument in message
        assert steps == 0 and after < 1e-4


@pytest.mark.parametrize("fault", ["arguments", "denoiser", "callback", "decoder"])
def test_a_rank_that_raises_ends_the_others_and_the_next_call_works(fault, three):
    (heard, _, after), (own, _, own_after) = three.run(go_wrong, "wan", fault, ranks=2)
    assert heard == f"RuntimeError: rank 1 failed with {own}" and max(after, own_after) < 1e-4


@pytest.mark.parametrize("fault", ["death", "sleep"])
def test_a_rank_that_dies_or_stalls_ends_the_others(fault):
    with Ranks(2, seconds=5) as ranks:
        assert "rank 0 lost contact" in ranks.run(go_wrong, "sana", fault)[0][0]


def under_diffusers_parallelism(kind):
    case = make("flux")
    expected = predictions(case, output_type="latent")
    configs = {
        "context": diffusers.ContextParallelConfig(ulysses_degree=2),
        "tensor": diffusers.TensorParallelConfig(tp_degree=2),
    }
    with internals.cpu_as_accelerator():
        case.denoiser.enable_parallelism(config=configs[kind])
    with cfgcache.enable(case.pipe, group=dist.group.WORLD) as handle, pytest.warns(cfgcache.FallbackWarning):
        return worst_error(predictions(case, output_type="latent"), expected), handle.report().fallbacks


@pytest.mark.parametrize("kind", ["context", "tensor"])
def test_diffusers_own_parallelism_is_left_alone(kind):
    with Ranks(2) as ranks:
        for error, reasons in ranks.run(under_diffusers_parallelism, kind):
            assert error < 1e-4 and len(reasons) == 2 and all(f"{kind} parallelism" in reason for reason in reasons)


@pytest.mark.gpu
def test_over_nccl():
    with Ranks(2, "nccl") as ranks:
        for name in ("sana", "wan", "flux", "cosmos3"):
            assert_spread(ranks.run(compare, name))
        assert all("differs from rank 0" in message for message, *_ in ranks.run(go_wrong, "sana", "latents"))
        assert "rank 1 failed" in ranks.run(go_wrong, "wan", "denoiser")[0][0]


def test_assigning_balances_tokens():
    assert assign([5, 9], [0, 0])[0] == [0, 1]
    assert assign([4, 4, 8], [0, 0]) == ([1, 1, 0], [8, 8])
    assert assign([3, 0, 3, 1], [0, 0, 0, 0, 0])[1] == [3, 3, 1, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fingerprint_ignores_rounding_but_not_one_word(dtype):
    text = torch.randn(2, 77, 768)
    text[:, 0, 0] = 800
    rounded, reworded = text * (1 + torch.finfo(dtype).eps * torch.randn_like(text) / 2), text.clone()
    reworded[1, 5] = torch.randn(768)
    own, *others = (Fingerprint.of(tensor.to(dtype)) for tensor in (text, rounded, reworded))
    assert [own.is_near(other) for other in others] == [True, False]


def test_a_group_must_be_one():
    with pytest.raises(TypeError, match="process group"):
        cfgcache.enable(None, group=2)
