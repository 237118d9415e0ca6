"""A modular pipeline under its own offload, in the tools and on the command line."""

import json
from pathlib import Path
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.modular_pipelines.components_manager import CustomOffloadHook, custom_offload_with_hook

import cfgcache
from cfgcache.cli import main
from tests.fixtures import bounce, prompted
from tests.fixtures.composed_pipelines import ModularCase, silence
from tests.fixtures.harness import assert_exact, build, predictions, worst_error
from tests.fixtures.offloaded_pipelines import minimax_h3
from tests.fixtures.profiles import calibrated

slow = pytest.mark.slow


def modular_sdxl():
    base, blocks = prompted.sdxl(), diffusers.StableDiffusionXLAutoBlocks()
    silence(blocks)
    pipe = blocks.init_pipeline()
    parts = {name: part for name, part in base.pipe.components.items() if part is not None}
    pipe.update_components(**parts)
    return ModularCase(pipe, prompted.PROMPTS | {"height": 64, "width": 64})


def offloaded(case, device="cpu"):
    """As `ComponentsManager.enable_auto_cpu_offload`, with a strategy that keeps one model on the device."""
    models = {name: part for name, part in case.pipe.components.items() if isinstance(part, torch.nn.Module)}
    place = torch.empty(0, device=device).device
    hooks = [custom_offload_with_hook(name, model, place) for name, model in models.items()]
    for hook, other in ((hook, other) for hook in hooks for other in hooks if hook is not other):
        hook.add_other_hook(other)
    return case


@pytest.mark.parametrize(
    ("name", "options", "saving"),
    [
        ("modular-qwen-image", {"pack": True}, "guidance run in one pass"),
        ("modular-qwen-image", {"tables": True}, "timestep layers"),
        ("modular-wan", {}, "prompt prepared for attention once"),
    ],
)
def test_the_exact_mode_works_under_the_managers_offload(name, options, saving, device):
    case = offloaded(build(name).to(device, torch.float32), device)
    expected = predictions(case)
    with cfgcache.enable(case.pipe, strict=True, **options) as handle:
        assert max(worst_error(predictions(case), expected) for _ in range(2)) < 1e-4
    assert any(saving in each for each in handle.report().applied) and not handle.report().fallbacks


def test_the_prompt_cache_leaves_an_offloaded_encoder_on_the_host(device):
    case, called = offloaded(modular_sdxl().to(device, torch.float32), device), []
    expected, stock = predictions(case), CustomOffloadHook.pre_forward

    def arrive(hook, *args, **kwargs):
        called.append(hook.model_id)
        return stock(hook, *args, **kwargs)

    with cfgcache.enable(case.pipe, prompt_cache="10MB", strict=True) as handle:
        case()
        with mock.patch.object(CustomOffloadHook, "pre_forward", arrive):
            assert worst_error(predictions(case), expected) < 1e-4
    assert handle.report().prompt_cache_hits and not handle.report().prompt_cache_misses
    assert "unet" in called and not any(name.startswith("text_encoder") for name in called)


@pytest.mark.gpu
def test_under_a_real_components_manager():
    case, manager = build("modular-qwen-image").to("cuda", torch.float32), diffusers.ComponentsManager()
    for name in ("transformer", "vae"):
        manager.add(name, getattr(case.pipe, name))
    manager.enable_auto_cpu_offload("cuda")
    assert assert_exact(case, pack=True).passes_packed


@slow
def test_the_tools_take_the_defaults_of_its_blocks_and_its_guider():
    case = modular_sdxl()
    inputs = case.inputs | {"height": 16, "width": 16}
    row = cfgcache.compare(case.pipe, inputs, budget=0.2, rounds=1).to_dict()["budgets"][0]
    assert len(row["report"]["steps"]) == 50 and row["fewer_steps"]["steps"] == 10
    with cfgcache.enable(case.pipe, profile=calibrated(case, runs=8, num_inference_steps=12)):
        case.pipe.update_components(guider=diffusers.ClassifierFreeGuidance(2.0))
        with pytest.warns(cfgcache.FallbackWarning, match=r"guider.config.guidance_scale is 2.0, not 7.5"):
            case(num_inference_steps=12, output_type="latent")


def test_a_state_that_holds_only_sound_is_scored():
    pipe, call = bounce.modular(torch.tensor([0]))
    result = cfgcache.compare(pipe, call, budget=0.7, rounds=1, num_inference_steps=9, output="audio").to_dict()
    assert list(result["budgets"][0]["outputs"]) == ["sound"] and result["budgets"][0]["log_mel_distance"] > 0


def test_a_call_that_asks_for_latents_is_audited_on_them():
    pipe, call = bounce.modular(torch.tensor([0]))
    measured = []
    for asked in ({"output": ["latents", "audio_latents"]}, {"output": "audio"}, {}):
        with cfgcache.enable(pipe, psnr=20) as handle:
            pipe(**call, **asked, num_inference_steps=9, generator=torch.Generator().manual_seed(0))
        measured += handle.report().measured_psnr
    assert measured[0] != measured[1] == measured[2]


def test_a_state_of_latents_has_each_of_them_scored():
    case = minimax_h3()
    inputs = {name: value for name, value in case.inputs.items() if name != "output"}
    result = cfgcache.compare(case.pipe, inputs, budget=0.5, rounds=1, num_inference_steps=13)
    outputs = result.to_dict()["budgets"][0]["outputs"]
    assert len(outputs) == 2 and 0 < outputs["sound"]["psnr"] < 150


@slow
def test_the_commands_load_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    modular_sdxl().pipe.save_pretrained("model")
    assert not Path("model/model_index.json").exists()
    flags = ["--model", "model", "--size", "32", "--steps", "12", "--scale", "3", "--offload"]
    assert main(["calibrate", *flags, "--budget", "0.5"]) == 0
    assert cfgcache.Profile.load("profile.json").entries[0].fitted_for.configs["guider"]["guidance_scale"] == 3
    capsys.readouterr()
    assert main(["compare", "w1 w2", *flags, "--profile", "profile.json", "--rounds", "1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (
        result["exact"]["max_difference"] < 0.05
        and "prompt prepared for attention once" in result["exact"]["report"]["applied"]
    )
    assert "steps predicted by a profile" in result["budgets"][0]["report"]["applied"]

    next(Path("model/unet").glob("*.safetensors")).unlink()
    assert main(["compare", "w1", *flags]) == 1 and "cannot load model" in capsys.readouterr().err
