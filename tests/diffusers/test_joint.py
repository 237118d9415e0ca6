"""Joint attention without padding, and the stages that run once."""

import diffusers
import pytest
import torch
from peft import LoraConfig

import cfgcache
from tests.fixtures import internals
from tests.fixtures.composed_pipelines import instruct_pix2pix
from tests.fixtures.counting import probe
from tests.fixtures.harness import JOINT, STAGED, assert_exact, assert_falls_back, build, predictions, worst_error


def shapes_seen(module):
    seen = []
    module.register_forward_hook(probe(lambda _, args, output: seen.append(tuple(output.shape[:-1]))))
    return seen


def last_call(case, path, **changes):
    """The [rows, tokens] that a module computed in one enabled call."""
    seen = shapes_seen(case.denoiser.get_submodule(path))
    with cfgcache.enable(case.pipe, strict=True, pack=False):
        case(**changes)
    return seen


@pytest.mark.parametrize(
    ("name", "path", "step"),
    [
        ("krea2", "transformer_blocks.1.ff.up", [(1, 7 + 16), (1, 5 + 16)]),
        ("ideogram4", "layers.1.feed_forward.w1", [(1, 7 + 16)]),
        ("hunyuan-video", "transformer_blocks.0.attn.add_q_proj", None),
        ("qwen-image-padded", "transformer_blocks.0.attn.add_q_proj", [(2, 7), (2, 3)]),
        ("auraflow", "context_embedder", [(2, 7 + 1)]),
        ("sd3", "context_embedder", [(2, 77 + 1)]),
    ],
)
def test_padding_never_enters_a_block(name, path, step):
    case = build(name)
    masks = [[mask for key, mask in case.inputs.items() if key.startswith(side) and "mask" in key] for side in "pn"]
    step = step or [(1, sum(max(1, int(mask.sum())) for mask in side)) for side in masks]
    assert last_call(case, path) == 3 * step


@pytest.mark.parametrize("name", ["krea2", "hunyuan-video", "qwen-image-padded", "lumina2", "auraflow", "z-image"])
@pytest.mark.parametrize("pack", [False, True])
def test_rows_of_different_lengths(name, pack):
    assert assert_exact(build(name, prompt=(7, 8, 6), negative=(5, 6, 8)), pack).passes_from_cache


def test_ideogram4_rows_of_different_lengths():
    assert assert_exact(build("ideogram4", prompt=(7, 2))).passes_from_cache == 4


@pytest.mark.parametrize("name", ["krea2", "hunyuan-video", "qwen-image-padded"])
@pytest.mark.parametrize("bits", ["000001111111", "101100101001", "111111111111", "000000000001"])
def test_masks_of_any_shape(name, bits):
    case = build(name, prompt=(7, 7), negative=(5, 5))
    case.inputs["prompt_embeds_mask"][0] = torch.tensor([int(bit) for bit in bits])
    assert assert_exact(case, pack=True).passes_from_cache


@pytest.mark.parametrize("name", ["krea2", "qwen-image-padded"])
def test_a_branch_with_no_text(name):
    case = build(name)
    case.inputs["negative_prompt_embeds_mask"].zero_()
    assert assert_exact(case).passes_from_cache and assert_exact(case, pack=True).passes_packed


def test_hunyuan_with_an_input_image():
    case = build("hunyuan-video")
    given = {"image_embeds": torch.randn(1, 4, case.denoiser.config.image_embed_dim)}
    case.denoiser.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | given), with_kwargs=True)
    assert assert_exact(case).passes_from_cache == 4


def test_a_mask_that_is_a_bias():
    case = build("krea2")
    case.denoiser.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"encoder_attention_mask": kwargs["encoder_attention_mask"].float()}),
        with_kwargs=True,
    )
    assert_falls_back(case, "not boolean")


def test_sd3_with_skip_layer_guidance_and_with_t5():
    assert (
        "repeated prompt tokens computed once"
        in assert_exact(build("sd3"), skip_guidance_layers=[1], num_inference_steps=12).applied
    )
    case = build("sd3")
    with cfgcache.enable(case.pipe, strict=True) as handle:
        case(prompt_embeds=torch.randn_like(case.inputs["prompt_embeds"]))
    assert not handle.report().applied


@pytest.mark.parametrize(
    ("name", "path", "rows"),
    [
        ("krea2", "txt_in.linear_1", [1, 1]),
        ("lumina2", "context_refiner.0.attn.to_q", [1, 1]),
        ("lumina2", "noise_refiner.0.attn.to_q", [1, 1, 1, 1]),  # the first step shows that another branch comes
        ("z-image", "context_refiner.0.attention.to_q", [2]),
        ("z-image", "noise_refiner.0.attention.to_q", [1, 1, 1]),
        ("sd", "down_blocks.0.resnets.0.conv1", None),
        ("ltx2", "transformer_blocks.0.attn1.to_q", [2, 1, 1, 2, 1, 2, 1]),
    ],
)
def test_a_stage_runs_once_for_each_input(name, path, rows):
    case = build(name)
    if rows is None:  # a hook that cfgcache does not watch turns sharing off, so the forward itself is counted
        module, seen = case.denoiser.get_submodule(path), []
        stock = getattr(module, internals.CONV_FORWARD)
        setattr(module, internals.CONV_FORWARD, lambda x, *rest: seen.append(len(x)) or stock(x, *rest))
        with cfgcache.enable(case.pipe, strict=True):
            case()
        assert seen == [1, 1, 1]
    else:
        assert [shape[0] for shape in last_call(case, path)] == rows


def test_one_folded_prompt_for_two_images():
    assert assert_exact(build("sd3"), guidance_scale=1.0, num_images_per_prompt=2).applied == [
        "repeated prompt tokens computed once"
    ]


def test_a_feed_forward_in_chunks_keeps_every_token():
    case = build("sd3", slots=336)
    case.denoiser.enable_forward_chunking(4, dim=1)
    expected = predictions(case)
    with cfgcache.enable(case.pipe, strict=True):
        assert worst_error(predictions(case), expected) == 0


def test_unet_weights_that_change_between_two_branches():
    class Sequential(diffusers.StableDiffusionPipeline):
        @torch.no_grad()
        def __call__(self, text):
            outputs = []
            for time in (900, 900, 500, 500):
                self.unet.down_blocks[0].resnets[0].conv1.weight.neg_()
                outputs.append(self.unet(torch.ones(1, 4, 8, 8), time, text).sample)
            return outputs

    case = build("sd")
    pipe, text = Sequential(**case.pipe.components, requires_safety_checker=False), case.inputs["prompt_embeds"]
    expected = pipe(text)
    with cfgcache.enable(pipe, strict=True) as handle:
        assert worst_error(pipe(text), expected) < 1e-4 and handle.report().passes_from_cache == 3


def test_z_image_does_not_share_a_padded_image():
    assert assert_exact(build("z-image", size=64)).applied == ["prompt-only layers run once"]


def test_instruct_pix2pix_rows_differ_by_their_image():
    assert assert_exact(instruct_pix2pix()).applied == ["prompt prepared for attention once"]


def test_an_editing_hook_in_a_shared_unet_layer_sees_every_row():
    case = build("sd")
    case.denoiser.down_blocks[0].resnets[0].conv1.register_forward_hook(lambda _, args, out: out.cumsum(0))
    assert assert_falls_back(case, "a hook on down_blocks.0.resnets.0.conv1").applied == []


@pytest.mark.parametrize("name", ["krea2", "lumina2", "z-image"])
def test_a_callback_re_weights_a_lora_in_a_text_stage(name):
    def callback(pipe, step, *_):
        if step in (1, 3):
            case.denoiser.set_adapters("style", 0.25 if step == 1 else 1.0)
        return {}

    case = build(name)
    config = LoraConfig(r=4, target_modules=r".*refiner.*\.to_v", init_lora_weights=False)
    case.denoiser.add_adapter(config, "style")
    assert_exact(case, pack=True, num_inference_steps=4, callback_on_step_end=callback)


@pytest.mark.parametrize("name", ["lumina2", "ltx2", "krea2"])
def test_group_offload_runs_every_stage(name, tmp_path):
    case = build(name)
    expected = predictions(case)
    case.denoiser.enable_group_offload(torch.device("cpu"), num_blocks_per_group=2, offload_to_disk_path=str(tmp_path))
    with cfgcache.enable(case.pipe, strict=True) as handle:
        assert worst_error(predictions(case), expected) < 1e-4
    assert not any("-only layers" in saving for saving in handle.report().applied)


@pytest.mark.parametrize("name", [*JOINT, *STAGED])
def test_inference_mode_and_a_second_call(name):
    case = build(name)
    with torch.inference_mode():
        assert assert_exact(case, pack="auto").applied == assert_exact(case, pack="auto", num_inference_steps=4).applied
