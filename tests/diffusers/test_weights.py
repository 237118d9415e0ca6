"""Weights that move or change under a cache."""

import copy

import pytest
import torch
from peft import LoraConfig

import cfgcache
from tests.fixtures import internals
from tests.fixtures.harness import assert_exact, assert_falls_back, build


def with_lora(name):
    case = build(name)
    case.denoiser.add_adapter(LoraConfig(r=4, target_modules=["to_k", "to_v"], init_lora_weights=False), "style")
    return case


@pytest.mark.parametrize(("name", "branches"), [("sana", 1), ("wan", 2)])
def test_a_scaled_lora(name, branches):
    assert assert_exact(with_lora(name), attention_kwargs={"scale": 0.7}).caches_built == branches


@pytest.mark.parametrize("name", ["sana", "sd", "cosmos3"])
@pytest.mark.parametrize("change", ["weight", "switch", "edit"])
def test_a_callback_changes_weights_behind_the_cache(name, change):
    def callback(pipe, step, *_):
        if step in (1, 3):  # changed, then put back for the next call
            if change == "weight":
                case.denoiser.set_adapters("style", 0.25 if step == 1 else 1.0)
            elif change == "switch":
                (case.denoiser.disable_lora if step == 1 else case.denoiser.enable_lora)()
            else:
                [weight for path, weight in case.denoiser.named_parameters() if ".to_v.base" in path][-1].neg_()
        return {}

    case = with_lora(name)
    report = assert_exact(case, num_inference_steps=4, callback_on_step_end=callback)
    assert report.caches_built == report.passes_from_cache


@pytest.mark.parametrize("where", ["hook", "scheduler", "patch"])
def test_other_user_code_changes_weights(where):
    case = build("sana")

    def flip(*_):
        case.denoiser.caption_projection.linear_2.weight.neg_()

    class Flipping(type(case.pipe.scheduler)):
        def step(self, *args, **kwargs):
            flip()
            return super().step(*args, **kwargs)

    if where == "hook":
        case.denoiser.register_forward_hook(flip)
    elif where == "patch":
        stock = case.pipe.scheduler.convert_model_output
        case.pipe.scheduler.convert_model_output = lambda *args, **kwargs: flip() or stock(*args, **kwargs)
    else:
        case.pipe.scheduler = Flipping.from_config(case.pipe.scheduler.config)
    assert assert_exact(case, num_inference_steps=4).caches_built == 4


def test_a_callback_swaps_a_block():
    case = build("sana")
    blocks = case.denoiser.transformer_blocks
    original, spare = blocks[0], copy.deepcopy(blocks[1])

    def swap(pipe, step, *_):
        blocks[0] = spare if step < 2 else original
        return {}

    assert assert_exact(case, callback_on_step_end=swap).caches_built == 2


def test_offload_switched_on_by_a_callback():
    def offload(pipe, *_):
        if not internals.has_accelerate_hook(pipe.transformer):
            pipe.enable_model_cpu_offload(device="cpu")
        return {}

    case = build("sana", negative=(3,))
    with cfgcache.enable(case.pipe):
        case(callback_on_step_end=offload)
    assert assert_exact(case).passes == 3


SETUPS = {
    "model offload": lambda case, device: case.pipe.enable_model_cpu_offload(device=device),
    "sequential offload": lambda case, device: case.pipe.enable_sequential_cpu_offload(device=device),
    "leaf offload": lambda case, device: case.pipe.enable_group_offload(device, offload_type="leaf_level"),
    "block offload": lambda case, device: case.pipe.enable_group_offload(
        device, num_blocks_per_group=1, use_stream=device.type == "cuda"
    ),
    "layerwise casting": lambda case, device: case.pipe.to(device).transformer.enable_layerwise_casting(
        torch.float8_e4m3fn, torch.float32
    ),
}


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", ["omnigen", "cosmos3", "ltx", "wan"])
def test_offload_and_casting_keep_the_cache(name, setup, device):
    if (setup, device) == ("sequential offload", "cpu"):
        pytest.skip("accelerate cannot offload from the CPU to the CPU")
    case = build(name)
    case.inputs = {key: value.to(device) if torch.is_tensor(value) else value for key, value in case.inputs.items()}
    SETUPS[setup](case, torch.device(device))
    for _ in range(2):
        report = assert_exact(case, output_type="latent")
        assert report.passes_from_cache == 2 * report.caches_built


@pytest.mark.gpu
def test_streamed_leaf_offload_stays_on_stock():
    case = build("wan")
    case.pipe.enable_group_offload(torch.device("cuda"), offload_type="leaf_level", use_stream=True)
    case.inputs = {key: value.cuda() if torch.is_tensor(value) else value for key, value in case.inputs.items()}
    assert_falls_back(case, "streamed leaf-level offload", output_type="latent")
