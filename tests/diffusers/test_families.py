"""Every family against stock, by the predictions that the scheduler is handed."""

from unittest import mock

import diffusers
import pytest
import torch
from diffusers.callbacks import SDCFGCutoffCallback, SDXLCFGCutoffCallback

import cfgcache
from cfgcache.integrations.common.trees import map_tensors, tree_map
from tests.fixtures.counting import count_flops, probe
from tests.fixtures.harness import (
    CASES,
    JOINT,
    ONE_PER_FAMILY,
    PACKED,
    STAGED,
    assert_exact,
    build,
    noise_in_fp32,
    predictions,
    rewritten,
    worst_error,
)
from tests.fixtures.internals import TorchDispatchMode
from tests.fixtures.pipelines import noise_image, words

MASKED = ["sana", "pixart-alpha", "ltx"]
CROSS = [*MASKED, "sd", "wan"]


def another_prompt(case):
    if "prompt_embeds" in case.inputs:
        return {"prompt_embeds": map_tensors(lambda embeds: 1 - embeds.flip(-1), case.inputs["prompt_embeds"])}
    # As many tokens, so that only the values tell.
    return {"prompt": tree_map(lambda text: text.replace("w", "w1", 3), case.inputs["prompt"])}


@pytest.mark.parametrize("name", CASES)
def test_fp32_is_stock_with_less_work(name, device):
    case = build(name).to(device, torch.float32)
    report = assert_exact(case, pack=name in PACKED)
    assert worst_error(predictions(case, **another_prompt(case)), predictions(case)) > 2e-3, "the prompt is hidden"
    if name in PACKED:
        assert report.passes_packed == 2
        return
    if name not in STAGED:
        assert report.passes_from_cache + report.caches_built == report.passes >= 2 * report.caches_built
        assert report.condition_tokens < report.stock_condition_tokens
    stock_flops = count_flops(case)
    with cfgcache.enable(case.pipe, pack=False):
        assert count_flops(case) < stock_flops


def assert_as_close_to_fp32_as_stock(case, device, backend):
    with noise_in_fp32():
        stock = predictions(case.to(device, torch.bfloat16))
        with cfgcache.enable(case.pipe, backend=backend, strict=True) as handle:
            ours = predictions(case)
        truth = predictions(case.to(device, torch.float32))
    assert worst_error(ours, truth) <= 1.5 * worst_error(stock, truth)
    return handle.report()


@pytest.mark.parametrize("name", [*ONE_PER_FAMILY, *JOINT, *STAGED, "sd", "wan-image", "flux", "chroma"])
def test_bf16(name, device):
    assert assert_as_close_to_fp32_as_stock(build(name), device, "auto").applied


@pytest.mark.parametrize("name", [*ONE_PER_FAMILY, *JOINT, "sd", "wan-image"])
def test_bf16_on_the_fused_kernel(name, fused_device):
    report = assert_as_close_to_fp32_as_stock(build(name), fused_device, "fused")
    assert list(report.attention_calls) == ["fused"]


@pytest.mark.parametrize(("name", "backend"), [("omnigen-edit", "fused"), ("pixart-sigma", "fused"), ("sd", "sdpa")])
def test_auto_takes_fused_for_ragged_branches(name, backend, fused_device):
    case = build(name).to(fused_device, torch.bfloat16)
    with cfgcache.enable(case.pipe) as handle:
        case()
    assert list(handle.report().attention_calls) == [backend]


@pytest.mark.parametrize("name", ["omnigen-edit", "sana", "ltx", "wan"])
def test_autocast(name, device):
    case = build(name).to(device, torch.float32)
    truth = predictions(case, output_type="latent")
    with torch.autocast(device, torch.bfloat16):
        stock = predictions(case, output_type="latent")
        with cfgcache.enable(case.pipe, strict=True):
            ours = predictions(case, output_type="latent")
    assert worst_error(ours, truth) <= 1.5 * worst_error(stock, truth)


@pytest.mark.parametrize(
    ("name", "applied"),
    [
        ("omnigen-edit", ["prompt and input images read once", "padding dropped"]),
        (
            "sana",
            [
                "prompt prepared for attention once",
                "the prompt's padding skipped",
                "an empty prompt needed no attention",
            ],
        ),
        ("sd", ["image-only layers shared", "prompt prepared for attention once"]),
        (
            "sdxl",
            [
                "prompt prepared for attention once",
                "repeated prompt tokens read once",
                "an empty prompt needed no attention",
            ],
        ),
        (
            "wan-image",
            [
                "prompt prepared for attention once",
                "repeated prompt tokens read once",
                "input image prepared for attention once",
            ],
        ),
    ],
)
def test_the_report_says_what_applied(name, applied):
    assert assert_exact(build(name)).applied == applied


def test_cross_layers_see_only_the_tokens_that_matter():
    case, seen = build("sana"), {"to_k": [], "to_q": []}
    for name, shapes in seen.items():
        module = getattr(case.denoiser.transformer_blocks[1].attn2, name)
        module.register_forward_hook(probe(lambda _, args, out, shapes=shapes: shapes.append(tuple(out.shape[:2]))))
    with cfgcache.enable(case.pipe):
        case()
    assert seen == {"to_k": [(1, 7 + 1)], "to_q": [(1, 16)] * 3}


@pytest.mark.parametrize(("name", "branches", "later"), [("omnigen-edit", 1, [3 * (1 + 4)] * 2), ("cosmos3", 2, [])])
def test_the_prefix_runs_once(name, branches, later):
    case, tokens = build(name), []
    case.denoiser.layers[1].mlp.register_forward_hook(probe(lambda _, args, out: tokens.append(out.shape[:-1].numel())))
    with cfgcache.enable(case.pipe, pack=False):
        case()
    assert tokens[branches:] == later and tokens[0] > max(later, default=0)


class HostReads(TorchDispatchMode):
    """Counts the operations that would wait for a GPU, while `armed`."""

    armed, count = False, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.count += self.armed and bool(reads & set(function.tags))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", [*ONE_PER_FAMILY, "krea2", "hunyuan-video", "auraflow"])
def test_no_layer_waits_for_the_device(name, fused_device):
    case = build(name).to(fused_device, torch.bfloat16)
    with cfgcache.enable(case.pipe, backend="fused", pack=False) as handle:
        case()  # the kernel's self-check does wait
        watch = HostReads()
        for path, module in case.denoiser.named_modules():
            if path.endswith(("attn2", "self_attn", "attn")):
                module.register_forward_pre_hook(probe(lambda *_: setattr(watch, "armed", handle.report().passes > 2)))
                module.register_forward_hook(probe(lambda *_: setattr(watch, "armed", False)))
        with watch:
            case()
    assert watch.count == 0 and handle.report().attention_calls["fused"]


@pytest.mark.parametrize("name", ["cosmos3", "sana", "sdxl", "wan", "krea2"])
def test_a_plain_call_recognises_its_condition_without_reading_it(name):
    case, reads = build(name), []
    with cfgcache.enable(case.pipe, pack=False), mock.patch.object(torch, "equal", wraps=torch.equal) as equal:
        for steps in (2, 5):
            equal.reset_mock()
            case(num_inference_steps=steps)
            reads.append(equal.call_count)
    assert reads[0] == reads[1]


def test_an_unseen_write_is_noticed_by_its_count():
    """Nothing marks this call as running user code."""
    case, scheduler = build("wan"), diffusers.UniPCMultistepScheduler

    def write(stock, *args, **kwargs):
        case.inputs["prompt_embeds"].neg_()
        return stock(*args, **kwargs)

    with mock.patch.object(scheduler, "convert_model_output", rewritten(scheduler, "convert_model_output", write)):
        assert assert_exact(case, num_inference_steps=4).caches_built > 2


@pytest.mark.parametrize("name", CROSS)
def test_prompt_batches_and_several_images_per_prompt(name):
    case = build(name, prompt=(7, 1, 12), negative=(1, 5, 1))
    count = "num_videos_per_prompt" if name in ("ltx", "wan") else "num_images_per_prompt"
    assert assert_exact(case).passes_from_cache
    if name not in ("ltx", "wan"):  # their stock pipelines do not repeat given embeddings
        assert assert_exact(case, **{count: 2}).passes_from_cache


def test_omnigen_batches():
    tag = "<img><|image_1|></img>"
    case = build("omnigen")
    assert assert_exact(case, prompt=[words(3), words(60)], input_images=[None, None], num_images_per_prompt=2)
    prompts, images = [f"{words(3)} {tag}", f"{tag} {words(9)}"], [[noise_image(48)], [noise_image(32)]]
    assert assert_exact(case, prompt=prompts, input_images=images, num_images_per_prompt=2).passes_from_cache == 2


def test_cosmos3_video_from_an_image():
    assert assert_exact(build("cosmos3"), image=noise_image(32), num_frames=5).passes_from_cache == 4


def test_cosmos3_with_actions():
    case = build("cosmos3", action_gen=True, action_dim=64)
    action = diffusers.CosmosActionCondition(
        mode="policy", chunk_size=4, domain_name="bridge_orig_lerobot", resolution_tier=256, image=noise_image(32)
    )
    report = assert_exact(case, action=action, height=None, width=None, num_frames=None, output_type="latent")
    assert report.passes_from_cache == 4


@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_guidance_off(name):
    assert assert_exact(build(name), guidance_scale=1.0).caches_built == 1


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize(
    ("prompt", "negative"),
    [
        ("000001111111", "000000000001"),
        ("101100101001", "000100001000"),
        ("111100000000", "000000000000"),
        ("000000000000", "000000000000"),
        ("000000010000", "100000000000"),
        ("111111111111", "111111111111"),
    ],
)
def test_masks_of_any_shape(name, prompt, negative):
    positive, negative = (torch.tensor([[int(bit) for bit in bits]]) for bits in (prompt, negative))
    report = assert_exact(build(name), prompt_attention_mask=positive, negative_prompt_attention_mask=negative)
    assert report.passes_from_cache == 2


def test_repeated_tokens_fold_around_a_gap_in_the_mask():
    case = build("sana")
    case.inputs["prompt_embeds"][0, [2, 3, 5, 6]] = case.inputs["prompt_embeds"][0, 1].clone()
    case.inputs["prompt_attention_mask"][0, 4] = 0
    assert assert_exact(case).condition_tokens == 1 + 2


@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_a_new_size_or_prompt_on_the_next_call(name):
    case = build(name)
    calls = [{}, {"height": 96, "width": 64}, another_prompt(case), {}]
    expected = [predictions(case, **changes) for changes in calls]
    with cfgcache.enable(case.pipe, strict=True) as handle:
        for changes, stock in zip(calls, expected, strict=True):
            assert worst_error(predictions(case, **changes), stock) < 1e-4
            assert handle.report().passes_from_cache


@pytest.mark.parametrize("name", ["sana", "ltx", "sd", "sdxl", "wan"])
@pytest.mark.parametrize("edit", ["replace", "in place", "through data"])
def test_a_callback_edits_the_embeddings(name, edit):
    def callback(pipe, step, timestep, tensors):
        embeddings = tensors["prompt_embeds"]
        if step == 1 and edit == "replace":
            return {"prompt_embeds": -embeddings}
        if step == 1:
            (embeddings if edit == "in place" else embeddings.data).neg_()
        if step == 3 and edit != "replace":
            embeddings.neg_()  # Wan's pipeline hands over the test's own input
        return {}

    case = build(name)
    hook = {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    plain = assert_exact(case, num_inference_steps=4)
    with torch.inference_mode(edit == "through data"):
        report = assert_exact(case, num_inference_steps=4, **hook)
    assert report.caches_built == 2 * plain.caches_built and report.passes_from_cache


@pytest.mark.parametrize(("name", "cutoff"), [("sd", SDCFGCutoffCallback), ("sdxl", SDXLCFGCutoffCallback)])
def test_a_callback_cuts_guidance_off(name, cutoff):
    report = assert_exact(build(name), num_inference_steps=4, callback_on_step_end=cutoff(cutoff_step_ratio=0.25))
    assert (report.caches_built, report.passes_from_cache) == (2, 2)


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("sd", "HeunDiscreteScheduler"),
        ("sdxl", "KDPM2AncestralDiscreteScheduler"),
        ("sana", "FlowMatchHeunDiscreteScheduler"),
    ],
)
def test_second_order_schedulers(name, scheduler):
    case = build(name)
    case.pipe.scheduler = getattr(diffusers, scheduler)()
    report = assert_exact(case, latents=torch.randn(1, 4, 4, 4)) if name == "sana" else assert_exact(case)
    assert (report.caches_built, report.passes) == (1, 5)


@pytest.mark.parametrize("name", ["pixart-sigma", "sd", "wan-image"])
def test_fused_projections(name):
    case = build(name)
    case.denoiser.fuse_qkv_projections()
    for path, weight in case.denoiser.named_parameters():
        if "_kv" in path:
            weight.data.neg_()  # so that the unfused weights, which remain, would give another result
    assert assert_exact(case).passes_from_cache
    case.denoiser.unfuse_qkv_projections()
    assert assert_exact(case).passes_from_cache
