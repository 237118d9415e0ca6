"""Branches that a pipeline calls one by one, in one forward."""

from functools import partial
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig
from peft import LoraConfig

import cfgcache
from cfgcache.integrations.diffusers.plans.prefix import PrefixPlan
from tests.fixtures.counting import probe
from tests.fixtures.harness import PACKED, assert_exact, assert_falls_back, build, predictions, worst_error
from tests.fixtures.pipelines import noise_image
from tests.fixtures.probes import at_step, budgeted

SEQUENTIAL = [*PACKED, "qwen-image-padded", "wan", "wan-image", "wan2.2-5b-image", "modular-wan"]
SEQUENTIAL += ["krea2", "lumina2", "cosmos3"]


def passes_over_the_weights(case):
    """Grows at each call of the denoiser's last linear layer."""
    calls = []
    modules = [module for path, module in case.denoiser.named_modules() if isinstance(module, torch.nn.Linear)]
    getattr(case.denoiser, "proj_out", modules[-1]).register_forward_hook(probe(lambda *_: calls.append(1)))
    return calls


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_n_steps_take_n_plus_one_passes(name, device):
    case = build(name).to(device, torch.float32)
    calls = passes_over_the_weights(case)
    assert assert_exact(case, pack=True, num_inference_steps=5).passes_packed == 4
    assert len(calls) == 2 * 5 + (5 + 1)  # stock's call, then ours


@pytest.mark.parametrize("name", ["qwen-image", "flux", "flux2", "chroma", "wan", "krea2", "lumina2"])
def test_a_batch_of_prompts(name):
    assert assert_exact(build(name, prompt=(7, 12), negative=(6, 5)), pack=True).passes_packed == 2


@pytest.mark.parametrize("shorter", ["prompt", "negative_prompt"])
@pytest.mark.parametrize("name", ["flux", "flux2", "wan", "lumina2"])
def test_each_branch_attends_at_its_own_length(name, shorter):
    """Cut at the denoiser, since some pipelines take only embeddings of one length."""
    case = build(name)

    def cut(module, args, kwargs):
        if torch.equal(kwargs["encoder_hidden_states"], case.inputs[f"{shorter}_embeds"]):
            kwargs |= {key: kwargs[key][:, :5] for key in kwargs if key.startswith("encoder_")}
            kwargs |= {key: kwargs[key][..., :5, :] for key in kwargs if key == "txt_ids"}
            cuts.append(1)
        return args, kwargs

    cuts = []
    case.denoiser.register_forward_pre_hook(cut, with_kwargs=True)
    assert assert_exact(case, pack=True).passes_packed == 2 and len(cuts) == 2 * 3


@pytest.mark.parametrize("name", ["qwen-image-edit", "flux", "flux-kontext", "flux-controlnet", "flux2", "krea2"])
def test_several_images_for_one_prompt(name):
    """Some of these pipelines leave arguments at one row."""
    assert assert_exact(build(name), pack=True, num_images_per_prompt=2).passes_packed == 2


def test_several_images_for_several_prompts():
    case = build("qwen-image", prompt=(7, 12), negative=(6, 5))
    assert assert_exact(case, pack=True, num_images_per_prompt=2).passes_packed == 2


def test_cosmos3_with_an_image_and_with_actions():
    assert assert_exact(build("cosmos3"), pack=True, image=noise_image(32), num_frames=5).passes_packed == 2
    action = diffusers.CosmosActionCondition(
        mode="policy", chunk_size=4, domain_name="bridge_orig_lerobot", resolution_tier=256, image=noise_image(32)
    )
    unset = {"height": None, "width": None, "num_frames": None, "output_type": "latent"}
    assert assert_exact(build("cosmos3", action_gen=True, action_dim=64), True, action=action, **unset).passes_packed


def test_cosmos3_merges_its_branches_caches():
    report = assert_exact(build("cosmos3"), pack=True)
    assert (report.caches_built, report.condition_tokens, report.passes_packed) == (2, 11 + 4, 2)


def test_cosmos3_fills_a_packed_cache_if_there_is_none_to_merge():
    with mock.patch.object(PrefixPlan, "adopt"):
        assert assert_exact(build("cosmos3"), pack=True).caches_built == 3


def test_both_of_wans_denoisers():
    assert assert_exact(build("wan2.2"), pack=True, num_inference_steps=8).passes_packed == 8 - 2


def test_a_scaled_lora():
    case = build("flux")
    case.denoiser.add_adapter(LoraConfig(r=4, target_modules=["to_k", "to_v"], init_lora_weights=False))
    assert assert_exact(case, pack=True, joint_attention_kwargs={"scale": 0.6}).passes_packed == 2


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("edited", "packed"), [("prompt_embeds", 4), ("negative_prompt_embeds", 3)])
def test_a_result_is_not_handed_to_a_changed_call(edited, packed, in_place):
    def callback(pipe, step, time, tensors):
        if step not in (1, 5):  # changed, then put back for the next call
            return {}
        return {edited: tensors[edited].neg_() if in_place else -tensors[edited]}

    hook = {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": [edited]}
    assert assert_exact(build("wan"), pack=True, num_inference_steps=6, **hook).passes_packed == packed


def test_a_negative_that_keeps_changing_is_not_computed_twice():
    case, name = build("wan"), "negative_prompt_embeds"
    calls = passes_over_the_weights(case)
    hook = {"callback_on_step_end": lambda *given: {name: given[3][name] * 1.1}}
    assert_exact(case, True, num_inference_steps=6, callback_on_step_end_tensor_inputs=[name], **hook)
    assert len(calls) == 2 * 2 * 6


@pytest.mark.parametrize("change", ["latents", "weights"])
def test_code_between_the_branches(change):
    """A hook on the denoiser gives the negative branch other latents, or other weights."""
    case = build("flux")
    bias = case.denoiser.proj_out.bias
    original = bias.detach().clone()

    def hook(module, args, kwargs):
        negative = kwargs["encoder_hidden_states"] is case.inputs["negative_prompt_embeds"]
        late = negative and kwargs["timestep"].max() < 0.8
        if change == "weights":
            return None if torch.equal(bias, original + late) else (bias.copy_(original + late), None)[1]
        return args, kwargs | {"hidden_states": kwargs["hidden_states"] + late}

    case.denoiser.register_forward_pre_hook(hook, with_kwargs=True)
    assert 0 < assert_exact(case, pack=True, num_inference_steps=10).passes_packed < 9


@pytest.mark.parametrize("name", ["qwen-image", "wan", "cosmos3"])
def test_out_of_memory_while_packed(name):
    case = build(name)
    expected, calls = predictions(case, num_inference_steps=5), []

    def fail(*_):
        calls.append(1)
        if len(calls) == 4:  # the second packed pass
            raise torch.OutOfMemoryError("CUDA out of memory")

    case.denoiser.proj_out.register_forward_pre_hook(probe(fail))
    with cfgcache.enable(case.pipe) as handle, pytest.warns(cfgcache.FallbackWarning, match="do not fit") as caught:
        assert worst_error(predictions(case, num_inference_steps=5), expected) < 1e-4
    assert sum(warning.category is cfgcache.FallbackWarning for warning in caught) == 1
    assert handle.report().passes_packed == 1 and len(calls) == 4 + 2 * 3
    assert name == "qwen-image" or handle.report().passes_from_cache >= 4  # the caches are still in use


@pytest.mark.parametrize(
    ("size", "weights", "packs"),
    [(64, "", True), (768, "", False), (768, "cast", True), (2112, "cast", False), (2112, "offloaded", True)],
)
def test_auto_packs_small_calls_and_slow_weights(size, weights, packs):
    case = build("flux", size=size)
    if weights == "cast":
        case.denoiser.enable_layerwise_casting(torch.bfloat16, torch.float32)
    if weights == "offloaded":
        case.denoiser.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    cheap = mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", lambda query, **_: query)
    with cheap, cfgcache.enable(case.pipe) as handle:
        case(num_inference_steps=2, output_type="latent")
    assert handle.report().passes_packed == packs
    assert ("pack=True packs at any size" in str(handle.report())) != packs


def test_a_block_cache_keeps_its_branches_apart():
    case = build("flux")
    case.denoiser.enable_cache(FirstBlockCacheConfig(0.3))
    assert assert_falls_back(case, "a cache of its own", num_inference_steps=6).passes_packed == 0


SKIP = diffusers.LayerSkipConfig([1], fqn="blocks", skip_attention=False, skip_ff=True)


@pytest.mark.parametrize("start", [0.0, 0.5])
def test_a_guider_that_changes_the_model_between_branches(start):
    case = build("modular-wan")
    guider = diffusers.SkipLayerGuidance(
        skip_layer_config=SKIP, skip_layer_guidance_start=start, skip_layer_guidance_stop=1.0
    )
    case.pipe.update_components(guider=guider)
    assert_falls_back(case, "has the diffusers hook", num_inference_steps=6)


@pytest.mark.parametrize(
    "guider", [diffusers.AdaptiveProjectedGuidance, partial(diffusers.ClassifierFreeGuidance, start=0.3, stop=0.8)]
)
def test_other_guiders(guider):
    case = build("modular-wan")
    case.pipe.update_components(guider=guider())
    assert assert_exact(case, pack=True, num_inference_steps=10).passes_packed >= 3


def test_what_cannot_be_packed_warns_only_if_asked_for():
    case = build("wan")
    case.denoiser.blocks[0].attn1.set_processor(type("Mine", (type(case.denoiser.blocks[0].attn1.processor),), {})())
    with cfgcache.enable(case.pipe, strict=True) as handle:
        case()
        assert "cannot be packed" in str(handle.report()) and handle.report().passes_from_cache == 4
        with handle.options(pack=True), pytest.raises(cfgcache.FallbackError, match="cannot be packed"):
            case()


def test_packing_stacks_with_a_budget():
    case = build("qwen-image")
    got, report = budgeted(case)
    with cfgcache.enable(case.pipe, budget=0.5, pack=False):
        assert worst_error(got, predictions(case, num_inference_steps=24)) < 1e-3
    assert (report.passes, report.passes_packed, report.passes_predicted) == (24, 11, 24)


def test_no_patch_stays_after_a_failure():
    case = build("flux")
    with cfgcache.enable(case.pipe), pytest.raises(ZeroDivisionError):
        case(callback_on_step_end=at_step(1, lambda *_: 1 / 0))
    assert not any("forward" in vars(module) for module in case.denoiser.modules())


@pytest.mark.parametrize("value", ["yes", 1, None])
def test_a_bad_value(value):
    with pytest.raises(ValueError, match="pack must be"):
        cfgcache.enable(build("flux").pipe, pack=value)
