"""What an offloaded denoiser fetches: modulation once or twice a call, and all else once a step."""

from statistics import mode
from unittest import mock

import accelerate
import diffusers
import pytest
import torch
from peft import LoraConfig

import cfgcache
from tests.fixtures import harness
from tests.fixtures.counting import count_flops, peak_bytes, probe
from tests.fixtures.harness import predictions, worst_error
from tests.fixtures.offloaded_pipelines import OFFLOADED
from tests.fixtures.probes import at_step, budgeted
from tests.fixtures.prompted import lora
from tests.fixtures.weights import WAYS, bytes_read, enlarged, loads, modulation, offload

TABLES, PACKED, BY_BLOCK = "timestep layers run ahead", "guidance run in one pass", "weights loaded once a step"
TABLED = ["flux", "flux-kontext", "flux-controlnet", "qwen-image", "qwen-image-edit", "modular-qwen-image", "sd3"]
TABLED += ["hunyuan-video", "longcat", "glm-image", "hunyuan-video-1", "kandinsky5", "kandinsky6"]
ONE_BRANCH = ["minimax-h3", "minimax-h3-image"]
BLOCKWISE = ["wan", "wan-image", "wan2.2", "krea2", "lumina2", "cosmos3", "flux2", "chroma", "qwen-image-2.1"]
BLOCKWISE += ["cosmos-predict2", "cosmos-predict2.5", "anima", "wan-vace", "wan-animate"]


def build(name, **changes):
    torch.manual_seed(0)
    return OFFLOADED[name](**changes) if name in OFFLOADED else harness.build(name, **changes)


def large(name, **changes):
    if name in ("flux", "wan"):  # many small images take less time than one large one
        rows = 129 if name == "flux" else 65
        return build(name, size=64, slots=12, prompt=(7,) * rows, negative=(3,) * rows, **changes)
    return enlarged(build(name, **changes))


def compared(case, options=None, **changes):
    """Stock's predictions, with the report and with both counts of loads."""
    with loads(case.denoiser) as stock:
        expected = predictions(case, **changes)
    with cfgcache.enable(case.pipe, strict=True, **options or {}) as handle, loads(case.denoiser) as ours:
        assert worst_error(predictions(case, **changes), expected) < 1e-4
    assert not handle.report().fallbacks
    return handle.report(), stock, ours


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TABLED, *ONE_BRANCH, *BLOCKWISE])
def test_each_family_under_sequential_offload(name):
    steps = {} if name == "minimax-h3-image" else {"num_inference_steps": 6}
    report, stock, ours = compared(offload(large(name), "sequential"), **steps)
    assert (TABLES in report.applied) == (name not in BLOCKWISE)
    assert (BY_BLOCK in report.applied) == (name not in (*ONE_BRANCH, "sd3"))
    if TABLES in report.applied:
        assert 0 < max(modulation(ours)) <= 2 < max(modulation(stock))
    if report.passes_packed and name not in ("wan2.2", "cosmos3"):  # two models, and a prefix that is skipped
        assert mode(ours.values()) == mode(stock.values()) - report.passes_packed


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [pytest.param(large, marks=pytest.mark.slow), build])
def test_each_way_to_offload(way, make, device):
    case = offload(make("flux", num_layers=3).to(device, torch.float32), way, device)
    report, stock, ours = compared(case, num_inference_steps=5)
    assert (BY_BLOCK in report.applied) == (make is large)
    assert (set(stock.values()), set(ours.values()), set(modulation(ours))) == ({10}, {6, 2}, {2})
    with loads(case.denoiser) as afterwards:
        case(num_inference_steps=5)
    assert afterwards == stock


@pytest.mark.gpu
def test_with_streamed_group_offload():
    case = offload(large("qwen-image").to("cuda", torch.float32), "streamed", "cuda")
    assert {TABLES, BY_BLOCK} <= set(compared(case, num_inference_steps=5)[0].applied)


@pytest.mark.parametrize("way", ["sequential", "block"])
@pytest.mark.parametrize(
    ("name", "changes", "real", "target"),
    [
        ("qwen-image", {}, diffusers.QwenImageTransformer2DModel, 0.38),
        ("flux", {}, diffusers.FluxTransformer2DModel, 0.41),
        ("flux", {"true_cfg_scale": 1.0}, diffusers.FluxTransformer2DModel, 0.77),
    ],
)
def test_weight_bytes_of_28_steps_at_real_proportions(name, changes, real, target, way):
    case = offload(build(name, size=16, num_layers=1, **changes), way)
    _, stock, ours = compared(case, num_inference_steps=28, output_type="latent")
    with accelerate.init_empty_weights():
        model = real()
    assert bytes_read(ours, case.denoiser, model) <= target * bytes_read(stock, case.denoiser, model)


def test_what_has_nothing_to_save_says_so():
    report, stock, ours = compared(offload(build("ernie-image"), "block"), num_inference_steps=4)
    assert ours == stock and "nothing exact to save" in str(report) and "try next" in str(report)


def test_tables_are_on_by_default_only_where_they_pay():
    case = build("flux")
    assert TABLES not in compared(case)[0].applied and TABLES in compared(case, {"tables": True})[0].applied
    assert TABLES not in compared(offload(case, "leaf"), {"tables": False})[0].applied


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("name", ["flux", "qwen-image-edit", "hunyuan-video"])
def test_tables_for_a_batch(name, pack):
    """As many samples as steps, so that no length tells the two apart."""
    prompts = {"prompt": (7, 5, 3), "negative": (2, 2, 2)} if name != "qwen-image-edit" else {}
    copies = {} if prompts else {"num_images_per_prompt": 3}
    assert TABLES in compared(build(name, **prompts), {"tables": True, "pack": pack}, **copies)[0].applied


@pytest.mark.parametrize("name", ["flux", "qwen-image", "glm-image", "hunyuan-video-1"])
def test_in_bfloat16_every_timestep_is_in_the_table(name):
    exact = predictions(build(name), num_inference_steps=7)
    case = offload(build(name).to("cpu", torch.bfloat16), "leaf")
    stock = predictions(case, num_inference_steps=7)
    with cfgcache.enable(case.pipe, strict=True), loads(case.denoiser) as ours:
        got = predictions(case, num_inference_steps=7)
    assert max(modulation(ours)) <= 2 and worst_error(got, exact) < 1.5 * worst_error(stock, exact)


@pytest.mark.parametrize("name", ["flux", "qwen-image"])
@pytest.mark.parametrize("pack", [False, True])
def test_one_timestep_for_a_batch_of_prompts(name, pack):
    """As modular Flux and loops written by hand give it."""
    case = build(name, prompt=(7, 5), negative=(2, 2))
    one = lambda module, args, kwargs: (args, kwargs | {"timestep": kwargs["timestep"][:1]})  # noqa: E731
    case.denoiser.register_forward_pre_hook(one, with_kwargs=True)
    assert TABLES in compared(case, {"tables": True, "pack": pack})[0].applied


@pytest.mark.parametrize("edited", ["prompt_embeds_clip", "negative_prompt_embeds_clip"])
def test_block_by_block_when_only_one_branch_has_a_table(edited):
    edit = at_step(1, lambda pipe, tensors: {edited: tensors[edited] / 2})
    call = {"callback_on_step_end": edit, "callback_on_step_end_tensor_inputs": [edited], "num_inference_steps": 8}
    case = offload(build("kandinsky5"), "disk")
    expected = predictions(case, **call)
    with cfgcache.enable(case.pipe) as handle:
        assert worst_error(predictions(case, **call), expected) < 1e-4
    assert {TABLES, PACKED} <= set(handle.report().applied)


def test_a_timestep_that_the_table_lacks():
    def nudge(module, args, kwargs):
        calls.append(1)
        return args, kwargs | {"timestep": kwargs["timestep"] * (0.9 if len(calls) % 10 in (5, 6) else 1)}

    case, calls = offload(build("flux"), "leaf"), []
    case.denoiser.register_forward_pre_hook(nudge, with_kwargs=True)
    assert set(modulation(compared(case, num_inference_steps=5)[2])) == {2 + 1}


@pytest.mark.parametrize("scale", [1.0, 0.6])
def test_a_lora_on_the_modulation_that_a_callback_reweights(scale):
    case = large("flux")
    case.denoiser.add_adapter(LoraConfig(r=4, target_modules=["norm1.linear", "to_v"], init_lora_weights=False))

    def reweight(pipe, step, *_):
        if step >= 2:
            pipe.transformer.set_adapters("default", 0.2 if step < 7 else 1.0)
        return {}

    call = {"callback_on_step_end": reweight, "joint_attention_kwargs": {"scale": scale}, "num_inference_steps": 8}
    report, _, ours = compared(offload(case, "block"), **call)
    # Each branch fills a table twice, and the one packed step that follows the change has none.
    assert set(modulation(ours)) == {5} and report.passes_packed == 6


@pytest.mark.parametrize("path", ["transformer_blocks.0.img_mod.1", "time_text_embed", "transformer_blocks.1"])
def test_a_hook_where_the_timestep_goes_sees_stocks_calls(path):
    case, seen = offload(build("qwen-image"), "leaf"), []
    case.denoiser.get_submodule(path).register_forward_hook(lambda module, args, output: seen.append(len(output)))
    expected = predictions(case)
    with cfgcache.enable(case.pipe) as handle, pytest.warns(cfgcache.FallbackWarning):
        assert worst_error(predictions(case), expected) < 1e-4
    assert seen[:6] == seen[6:] and f"a hook on {path}" in str(handle.report())


def test_a_layer_that_is_called_twice_is_left_to_stock():
    case = offload(build("hunyuan-video-1", image_condition_type="token_replace"), "leaf")
    expected = predictions(case)
    with cfgcache.enable(case.pipe, strict=True) as handle:
        assert worst_error(predictions(case), expected) < 1e-4
    assert "called twice" in str(handle.report()) and handle.report().passes_packed


@pytest.mark.slow
@pytest.mark.parametrize("predict", ["all", "guidance"])
def test_with_a_budget(predict):
    expected = budgeted(large("flux", num_layers=1), 0.75, predict)[0]
    case = offload(large("flux", num_layers=1), "block")
    with loads(case.denoiser) as ours:
        got, report = budgeted(case, 0.75, predict)
    assert worst_error(got, expected) < 1e-3 and set(modulation(ours)) == {2} and report.spent <= 0.75


@pytest.mark.parametrize("way", ["sequential", "disk"])
def test_with_the_prompt_cache_tables_outlive_the_call(way):
    case = offload(build("qwen-image"), way)
    expected, other = predictions(case), predictions(case, num_inference_steps=4)
    with cfgcache.enable(case.pipe, prompt_cache="1MB", strict=True):
        case()
        with loads(case.denoiser) as ours:
            assert worst_error(predictions(case), expected) < 1e-4
        assert ours and not modulation(ours)
        assert worst_error(predictions(case, num_inference_steps=4), other) < 1e-4


def test_untested_source_checks_its_modulation(monkeypatch):
    case = offload(build("flux"), "leaf")
    harness.make_untested(case, monkeypatch)
    report = compared(case)[0]
    assert TABLES in report.applied and "checked itself" in str(report)


def test_a_lora_on_disk_is_not_taken_to_change_between_passes():
    case = build("flux")
    case.pipe.load_lora_weights(lora(case.denoiser, "transformer", 0, ("to_k",)))
    call = {"callback_on_step_end": lambda *_: {}, "num_inference_steps": 4}
    with mock.patch("torch.empty_like", torch.rand_like):  # what disk offload leaves in place of a weight
        report, _, ours = compared(offload(case, "disk"), **call)
    assert report.passes_packed == 3 and set(modulation(ours)) == {2}


@pytest.mark.parametrize("name", ["qwen-image", "qwen-image-edit", "flux", "lumina2", "krea2", "wan"])
@pytest.mark.parametrize("tabled", [False, True])
def test_a_packed_call_does_no_more_arithmetic_than_stock(name, tabled):
    case = build(name)
    stock = count_flops(case)
    with cfgcache.enable(case.pipe, pack=True, tables=tabled) as handle:
        assert count_flops(case) <= stock and handle.report().passes_packed


def test_block_by_block_does_not_double_the_activations():
    def peak():
        return peak_bytes(lambda: case(output_type="latent"), case.pipe.vae)[0]

    case = enlarged(build("wan", ffn_dim=256, slots=12))
    with cfgcache.enable(case.pipe, pack=True):
        batched = peak()
    offload(case, "block")
    stock = peak()
    with cfgcache.enable(case.pipe) as handle:
        assert peak() < 1.25 * stock < 1.6 * stock < batched and handle.report().passes_packed == 2


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_a_later_branch_has_the_callers_modes(context):
    case = offload(large("wan"), "leaf")
    with context(), cfgcache.enable(case.pipe, strict=True) as handle:
        got = predictions(case, output_type="latent")
        assert handle.report().passes_packed == 2 and BY_BLOCK in handle.report().applied
        with handle.options(pack=False):
            assert worst_error(got, predictions(case, output_type="latent")) == 0


@pytest.mark.parametrize("at", [5, 6])
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_failure_in_either_branch_leaves_no_weight_behind(error, at):
    case, calls = offload(large("wan"), "sequential"), []
    expected = predictions(case, num_inference_steps=5)

    def fail(*_):
        calls.append(1)
        if len(calls) == at:
            raise error("out of memory")

    case.denoiser.blocks[1].ffn.register_forward_hook(probe(fail))
    with cfgcache.enable(case.pipe) as handle:
        with pytest.raises(error) if error is KeyboardInterrupt else pytest.warns(match="do not fit"):
            assert worst_error(predictions(case, num_inference_steps=5), expected) < 1e-4
        assert all(weight.is_meta for weight in case.denoiser.blocks[0].parameters())
        assert worst_error(predictions(case, num_inference_steps=5), expected) < 1e-4
    assert BY_BLOCK in handle.report().applied


def test_glm_image_does_not_go_block_by_block_with_a_cache_that_its_pipeline_switches():
    def switch(module, args, kwargs):
        kwargs["kv_caches"].set_mode("skip")

    case = offload(build("glm-image"), "leaf")
    case.denoiser.register_forward_pre_hook(switch, with_kwargs=True)
    with cfgcache.enable(case.pipe) as handle:
        case()
    assert "an object that may change" in str(handle.report()) and not handle.report().passes_packed
