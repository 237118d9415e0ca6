"""`offload_modulation`."""

import pytest
import torch

import cfgcache
from cfgcache.integrations.diffusers import offload_modulation
from tests.fixtures.harness import build, predictions, worst_error
from tests.fixtures.prompted import lora
from tests.fixtures.weights import enlarged, loads, modulation


def test_modulation_can_stay_on_the_host(device):
    case = build("qwen-image")
    expected = predictions(case)
    offload_modulation(case.pipe, device)
    case.inputs |= {name: value.to(device) for name, value in case.inputs.items() if torch.is_tensor(value)}
    places = {name: weight.device.type for name, weight in case.denoiser.named_parameters()}
    assert set(modulation(places)) == {"cpu"} and places["img_in.weight"] == device
    with cfgcache.enable(case.pipe, strict=True), loads(case.denoiser) as ours:
        assert worst_error(predictions(case), expected) < 1e-4
    assert set(modulation(ours)) == set(ours.values()) == {1}
    assert worst_error(predictions(case), expected) < 1e-4
    for pipe, cause in ((case.pipe, "already offloaded"), (build("wan").pipe, "no modulation")):
        with pytest.raises(ValueError, match=cause):
            offload_modulation(pipe, device)


def load_lora(case, seed, **options):
    weights = lora(case.denoiser, "transformer", seed, ("norm1.linear", "img_mod.1", "to_k"))
    case.pipe.load_lora_weights(weights, adapter_name="style", **options)


@pytest.mark.parametrize("name", ["flux", "qwen-image"])
def test_loras_come_and_go_with_modulation_on_the_host(name, device):
    resident, ours = build(name).to(device, torch.float32), build(name).to(device, torch.float32)
    offload_modulation(ours.pipe, device)
    handle, before = cfgcache.enable(ours.pipe, strict=True, prompt_cache="10MB"), predictions(ours)
    for change in (
        lambda case: load_lora(case, 0),
        lambda case: load_lora(case, 1, hotswap=True),
        lambda case: (case.pipe.fuse_lora(lora_scale=0.5), case.pipe.unload_lora_weights()),
        lambda case: load_lora(case, 2),
    ):
        change(resident), change(ours)
        expected = predictions(resident)
        assert worst_error(predictions(ours), expected) < 1e-4 < worst_error(before, expected)
        assert "timestep layers run ahead" in handle.report().applied
        before = expected


@pytest.mark.parametrize("make", [build, lambda name: enlarged(build(name))])
def test_the_hosts_own_weights_return_though_moving_makes_new_ones(make, monkeypatch):
    """GGUF's `to` always does, and a new weight looks like an edit."""
    case = make("flux")
    expected = predictions(case)
    offload_modulation(case.pipe, "cpu")
    weights = list(case.denoiser.parameters())
    monkeypatch.setattr(torch.nn.Parameter, "to", lambda weight, *_: weight.detach().clone())
    with cfgcache.enable(case.pipe, strict=True) as handle:
        assert worst_error(predictions(case, callback_on_step_end=lambda *_: {}), expected) < 1e-4
    assert {"timestep layers run ahead", "guidance run in one pass"} <= set(handle.report().applied)
    assert list(map(id, case.denoiser.parameters())) == list(map(id, weights))
