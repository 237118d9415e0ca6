"""Counted in bytes of live tensors, which is exact on any device."""

import gc

import peft
import pytest
import torch

import cfgcache
from tests.fixtures.counting import LiveBytes, peak_bytes
from tests.fixtures.harness import ONE_PER_FAMILY, build


@pytest.mark.parametrize("name", [*ONE_PER_FAMILY, "omnigen", "sd", "wan-image", "wan2.2"])
def test_peaks(name):
    case = build(name)
    case()  # the scheduler keeps some tensors from call to call
    stock_denoising, stock_decoding = peak_bytes(case, case.pipe.vae)
    with cfgcache.enable(case.pipe, pack=False) as handle:  # a packed pass has the activations of all its branches
        denoising, decoding = peak_bytes(case, case.pipe.vae)
    assert denoising <= stock_denoising + handle.report().cache_bytes
    assert decoding <= stock_decoding and handle.report().passes_from_cache


@pytest.mark.parametrize("name", ["cosmos3", "sana"])
@pytest.mark.slow
def test_flat_over_50_calls_without_the_garbage_collector(name):
    case, left = build(name), set()
    gc.disable()
    try:
        with cfgcache.enable(case.pipe) as handle, LiveBytes() as live:
            for _ in range(50):
                case(num_inference_steps=2, output_type="latent")
                left.add(live.now)
    finally:
        gc.enable()
    assert len(left) == 1 and left.pop() < handle.report().cache_bytes


def test_a_prompt_that_changes_at_every_step_holds_one_step_of_caches():
    def drift(pipe, step, timestep, tensors):
        return {"prompt_embeds": tensors["prompt_embeds"] * 1.01}

    case = build("wan")
    with cfgcache.enable(case.pipe, pack=False) as handle:
        case()
        one_step = handle.report().cache_bytes
        case(num_inference_steps=6, callback_on_step_end=drift, callback_on_step_end_tensor_inputs=["prompt_embeds"])
    assert handle.report().cache_bytes == one_step and handle.report().caches_built > 6


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_budget_does_not_copy_omnigens_mask(wrapped, monkeypatch):
    case, masks, copies, clone = build("omnigen-edit"), [], [], torch.Tensor.clone
    with case.denoiser.register_forward_pre_hook(lambda _, a, k: masks.append(k["attention_mask"]), with_kwargs=True):
        case(num_inference_steps=1)
    if wrapped:
        case.pipe.transformer = peft.get_peft_model(case.denoiser, peft.LoraConfig(target_modules=["to_k"])).eval()
    monkeypatch.setattr(torch.Tensor, "clone", lambda tensor: copies.append(tensor.shape) or clone(tensor))
    with cfgcache.enable(case.pipe, budget=0.75, strict=True):
        case(num_inference_steps=16, output_type="latent")
    assert copies and masks[0].shape not in copies


def test_a_kept_traceback_keeps_no_cache():
    def fail(pipe, step, *_):
        raise KeyboardInterrupt

    def held_after_failure():
        with LiveBytes() as live, pytest.raises(KeyboardInterrupt) as caught:
            case(callback_on_step_end=fail)
        assert caught.tb is not None
        return live.now

    case = build("cosmos3")
    stock = held_after_failure()
    with cfgcache.enable(case.pipe) as handle:
        assert held_after_failure() == stock and handle.report().cache_bytes
