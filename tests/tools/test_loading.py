"""The files and names that people bring to the commands, against the same loaded by hand."""

import argparse
import json
import shutil
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import cfgcache
from cfgcache.cli import main
from cfgcache.integrations.diffusers import demo
from cfgcache.integrations.tools import flags
from cfgcache.integrations.tools.loading import load_pipeline
from cfgcache.integrations.tools.schedulers import scheduler_like
from tests.fixtures import prompted, unets
from tests.fixtures.pipelines import Case, noise_image
from tests.fixtures.setups import lora_weights
from tests.tools.single_files import checkpoint_weights, unet_weights, write, write_gguf
from tests.tools.test_modular import modular_sdxl

slow = pytest.mark.slow
SDE = {"algorithm_type": "sde-dpmsolver++"}
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def parsed(*arguments):
    parser = argparse.ArgumentParser()
    flags.add_flags(parser)
    return parser.parse_args(arguments)


def loaded(*arguments):
    return load_pipeline(parsed(*arguments), torch.device("cpu"), torch.float32)


def draw(pipe, prompt="w1 w2", **call):
    pipe.set_progress_bar_config(disable=True)
    call = {"num_inference_steps": 2, "output_type": "np"} | call
    return pipe(prompt, generator=torch.Generator().manual_seed(0), **call)[0]


def refusal(capsys, *arguments):
    assert main(["compare", "w1", *arguments]) == 1
    return capsys.readouterr().err.splitlines()[-1]


def stable_diffusion():
    pipe = prompted.stable_diffusion().pipe
    pipe.register_modules(text_encoder=prompted.encoder(transformers.CLIPTextModel, 24))
    pipe.register_to_config(requires_safety_checker=False)
    return pipe


def sdxl():
    """diffusers knows SDXL by the tenth layer of its second text encoder."""
    pipe = prompted.sdxl().pipe
    second = prompted.encoder(transformers.CLIPTextModelWithProjection, 16, num_hidden_layers=10)
    pipe.register_modules(text_encoder_2=second)
    return pipe


def save_configs(pipe, folder):
    pipe.save_pretrained(folder)
    for weights in Path(folder).rglob("*.safetensors"):
        weights.unlink()


@slow
@pytest.mark.parametrize(
    ("make", "repository"),
    [
        (stable_diffusion, "stable-diffusion-v1-5--stable-diffusion-v1-5"),
        (sdxl, "stabilityai--stable-diffusion-xl-base-1.0"),
    ],
)
def test_a_checkpoint_takes_its_configs_from_the_hubs_cache_or_from_a_folder(make, repository, capsys):
    pipe = make()
    write(checkpoint_weights(pipe), "my model.safetensors")
    message = refusal(capsys, "--model", "my model.safetensors")
    assert f"could not be fetched from {repository.replace('--', '/')}" in message and "--config" in message

    save_configs(pipe, "configs")
    ours, notes = loaded("--model", "my model.safetensors", "--config", "configs")
    by_hand = type(pipe).from_single_file("my model.safetensors", config="configs")
    expected = draw(by_hand)
    assert type(ours) is type(pipe) and not notes and np.array_equal(draw(ours), expected)
    assert np.abs(expected - draw(pipe)).max() < 1e-4  # the file holds the pipeline that it was written from

    cached = Path("hub", f"models--{repository}")
    shutil.move("configs", cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir(exist_ok=True)
    (cached / "refs" / "main").write_text("a" * 40)
    assert np.array_equal(draw(loaded("--model", "my model.safetensors")[0]), expected)


def test_a_checkpoint_that_is_marked_as_predicting_v_gets_such_a_scheduler():
    pipe = stable_diffusion()
    write(checkpoint_weights(pipe) | {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}, "v.safetensors")
    save_configs(pipe, "configs")
    ours, notes = loaded("--model", "v.safetensors", "--config", "configs", "--scheduler", "euler")
    assert ours.scheduler.config.prediction_type == "v_prediction" and ours.scheduler.config.rescale_betas_zero_snr
    assert "prediction_type='v_prediction'" in notes[0]


@slow
def test_both_commands_take_a_checkpoint_a_lora_a_sampler_and_a_strength(capsys):
    pipe = stable_diffusion()
    write(checkpoint_weights(pipe), "x.safetensors")
    save_configs(pipe, "configs")
    lora = {name.replace("transformer.", "unet.", 1): x for name, x in lora_weights(Case(pipe, {}), 0).items()}
    write(lora, "style.safetensors")
    noise_image(32).save("in.png")
    given = ["--model", "x.safetensors", "--config", "configs", "--lora", "style.safetensors:0.7", "--image", "in.png"]
    given += ["--scheduler", "DPM++ 2M SDE Karras", "--strength", "0.6", "--steps", "10", "--device", "cpu"]
    assert main(["calibrate", *given, "--budget", "0.7"]) == 0
    printed = capsys.readouterr().out
    assert "6 steps of DPMSolverMultistep" in printed and "6 of the 10 steps ran, since a strength of 0.6" in printed
    assert [line[:8].strip() for line in printed.splitlines()[:3]] == ["speed", "result", "try next"]
    assert main(["compare", "w1 w2", *given, "--profile", "profile.json", "--rounds", "1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["exact"]["report"]["passes"] == 6 and "6 of the 10 steps ran" in "".join(result["notes"])
    assert result["budgets"][0]["report"]["expected_psnr"] == cfgcache.Profile.load("profile.json").psnr

    by_hand = diffusers.StableDiffusionImg2ImgPipeline.from_single_file("x.safetensors", config="configs")
    kind = diffusers.DPMSolverMultistepScheduler
    by_hand.scheduler = kind.from_config(by_hand.scheduler.config, use_karras_sigmas=True, **SDE)
    by_hand.load_lora_weights(lora, adapter_name="style")
    by_hand.set_adapters("style", 0.7)
    (image,) = draw(by_hand, image=Image.open("in.png"), strength=0.6, num_inference_steps=10)
    tile = np.kron((image * 255).round().astype(np.uint8), np.ones((8, 8, 1), np.uint8))
    assert tile[0].tobytes() in Image.open("compare.png").tobytes()


def test_a_unet_in_its_original_layout_replaces_the_models_own(capsys):
    pipe = stable_diffusion()
    pipe.save_pretrained("base")
    next(Path("base/unet").glob("*.safetensors")).unlink()  # the weights that are replaced are never read
    pipe.unet = stable_diffusion().unet
    write(unet_weights(pipe.unet), "unet.safetensors")
    assert np.abs(draw(loaded("--model", "base", "--denoiser", "unet.safetensors")[0]) - draw(pipe)).max() < 1e-4
    assert "has a UNet but no text encoder; give a" in refusal(capsys, "--model", "unet.safetensors")
    assert "has 1 denoiser to replace" in refusal(capsys, "--model", "base", *["--denoiser", "unet.safetensors"] * 2)
    for other in (prompted.stable_diffusion(cross_attention_dim=8).denoiser, torch.nn.Linear(2, 2)):
        write(other.state_dict(), "other.safetensors")
        message = refusal(capsys, "--model", "base", "--denoiser", "other.safetensors")
        assert "other.safetensors: it does not fit the UNet2DConditionModel of base" in message


@slow
def test_gguf_files_replace_both_transformers_of_wan(capsys):
    pytest.importorskip("gguf")
    pipe = prompted.wan().pipe
    pipe.register_modules(transformer_2=prompted.wan().denoiser)
    pipe.register_to_config(boundary_ratio=0.9)
    pipe.save_pretrained("base")
    parts = {}
    for name in ("transformer", "transformer_2"):
        write_gguf(prompted.wan().denoiser.state_dict(), f"{name}.gguf")
        quantised = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
        parts[name] = type(pipe.transformer).from_single_file(
            f"{name}.gguf", config="base", subfolder=name, quantization_config=quantised, dtype=torch.float32
        )
    given = ["--model", "base", "--denoiser", "transformer.gguf", "--denoiser", "transformer_2.gguf"]
    call = {"height": 32, "width": 32, "num_frames": 1, "max_sequence_length": 12, "num_inference_steps": 4}
    expected = draw(diffusers.WanPipeline.from_pretrained("base", **parts), **call)
    assert np.array_equal(draw(loaded(*given)[0], **call), expected) and not np.allclose(draw(pipe, **call), expected)

    small = ["--size", "32", "--frames", "1", "--steps", "2", "--rounds", "1", "--device", "cpu", "--json"]
    assert main(["compare", "w1", *given[:4], *small]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["exact"]["max_difference"] < 0.05 and "own transformer_2 ran" in result["notes"][0]
    assert "a GGUF file is not a whole pipeline" in refusal(capsys, "--model", "transformer.gguf")


def test_a_modular_pipeline_takes_a_denoiser():
    modular_sdxl().pipe.save_pretrained("base")
    weights = unet_weights(other := prompted.sdxl().denoiser)
    write(weights, "unet.safetensors")
    pipe, _ = loaded("--model", "base", "--denoiser", "unet.safetensors")
    torch.testing.assert_close(pipe.unet.state_dict(), other.state_dict(), rtol=0, atol=0)


@slow
def test_each_lora_has_its_own_weight():
    by_hand = demo.load()
    for seed, name in enumerate("ab"):
        write(lora_weights(Case(demo.load(), {}), seed), f"{name}.safetensors")
        by_hand.load_lora_weights(".", weight_name=f"{name}.safetensors", adapter_name=name)
    call = demo.SETTINGS | {"prompt": "a star", "height": 32, "width": 32}
    at_full_weight = draw(by_hand, **call)
    by_hand.set_adapters(["a", "b"], [-0.5, 1.0])
    ours = draw(loaded("--lora", "a.safetensors:-0.5", "--lora", "b.safetensors")[0], **call)
    assert np.array_equal(ours, draw(by_hand, **call)) and not np.allclose(ours, at_full_weight, atol=0.01)


@pytest.mark.parametrize(
    ("text", "source", "weight"),
    [
        ("x.safetensors:0.7", "x.safetensors", 0.7),
        ("someone/style-1.5:0", "someone/style-1.5", 0),
        ("someone/style-1.5", "someone/style-1.5", 1),
        (r"C:\loras\x.safetensors", r"C:\loras\x.safetensors", 1),
        (r"C:\loras\x.safetensors:.7", r"C:\loras\x.safetensors", 0.7),
        ("C:x.safetensors", "C:x.safetensors", 1),
        ("runs/12:30/x.safetensors", "runs/12:30/x.safetensors", 1),
        ("epoch:3", "epoch:3", 1),
        ("epoch:3:0.5", "epoch:3", 0.5),
    ],
)
def test_a_colon_may_be_part_of_a_loras_path(text, source, weight):
    Path("epoch:3").mkdir()
    assert parsed("--lora", text).lora == [(source, weight)]


@pytest.mark.parametrize(
    ("flag", "names", "cause"),
    [
        ("--model", ["lora_unet_mid_block.lora_down.weight"], "it is a LoRA; give it as --lora"),
        ("--denoiser", ["transformer.blocks.0.to_q.lora_A.weight"], "it is a LoRA; give it as --lora"),
        ("--model", ["double_blocks.0.img_attn.norm.key_norm.scale"], "give a transformer or UNet as --denoiser"),
        ("--denoiser", ["blocks.0.ffn.0.weight", "blocks.0.ffn.0.scale_weight"], "as in scaled fp8"),
        ("--lora", ["model.diffusion_model.out.0.weight"], "it holds no LoRA weights"),
        *((flag, None, "was its download cut short?") for flag in ("--model", "--denoiser", "--lora")),
    ],
)
def test_a_file_of_another_kind_is_refused_before_any_model_is_loaded(flag, names, cause, capsys):
    write({name: torch.zeros(8) for name in names or ["a"]}, "x.safetensors")
    if names is None:
        Path("x.safetensors").write_bytes(Path("x.safetensors").read_bytes()[:-4])
    assert cause in refusal(capsys, "--model", ".", flag, "x.safetensors")


def test_a_missing_package_is_named(capsys, monkeypatch):
    from diffusers.utils import dummy_torch_and_torchsde_objects as stand_ins
    from diffusers.utils import import_utils

    monkeypatch.setattr(diffusers, "DPMSolverSDEScheduler", stand_ins.DPMSolverSDEScheduler)
    monkeypatch.setitem(import_utils.BACKENDS_MAPPING, "torchsde", (lambda: False, import_utils.TORCHSDE_IMPORT_ERROR))
    assert "pip install torchsde" in refusal(capsys, "--model", ".", "--scheduler", "DPM++ SDE Karras")
    monkeypatch.setitem(sys.modules, "gguf", None)
    Path("x.gguf").touch()
    assert "pip install gguf" in refusal(capsys, "--model", ".", "--denoiser", "x.gguf")


def test_a_sampler_that_does_not_suit_is_refused_before_the_weights_are_read(capsys):
    shutil.copytree(demo.FOLDER, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    message = refusal(capsys, "--model", "model", "--scheduler", "euler_ancestral")
    assert "Euler a cannot follow the noise schedule of this flow model; try Euler, Heun, DPM++," in message


def test_a_sampler_that_the_pipelines_call_refuses_is_named(capsys):
    """Flux hands every scheduler a shift, which DPM++ takes only where it depends on the size, unlike schnell's."""
    pipe = prompted.flux().pipe
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe.save_pretrained("schnell")
    message = refusal(capsys, "--model", "schnell", "--size", "32", "--scheduler", "dpmpp_2m")
    assert "diffusers' 'dpmpp_2m' does not take" in message and "leave out --scheduler" in message


def test_a_sampler_that_leaves_noise_in_a_flow_model_says_so():
    pipe, notes = loaded("--scheduler", "deis")
    pipe.scheduler.set_timesteps(10)
    assert pipe.scheduler.sigmas[-1] > 0 and "leaves some noise" in notes[1]


def sampled(scheduler):
    torch.manual_seed(0)
    scheduler.set_timesteps(16)  # fewer would end in steps of a lower order
    latents = 3 * torch.randn(1, 1, 2, 2)
    for time in scheduler.timesteps:
        scaled = scheduler.scale_model_input(latents, time) if hasattr(scheduler, "scale_model_input") else latents
        latents = scheduler.step(scaled.sin(), time, latents).prev_sample
    return latents


@pytest.mark.parametrize(
    ("is_flow", "names", "kind", "settings"),
    [
        (
            False,
            ["Euler a", "euler_ancestral", "EULER A", "EulerAncestralDiscreteScheduler"],
            "EulerAncestralDiscrete",
            {},
        ),
        (False, ["Euler", "euler normal", "eulerdiscrete"], "EulerDiscrete", {}),
        (False, ["euler sgm_uniform", "Euler SGM Uniform"], "EulerDiscrete", {"timestep_spacing": "trailing"}),
        (False, ["DPM++ 2M", "dpmpp_2m", "dpm++"], "DPMSolverMultistep", {}),
        (
            False,
            ["DPM++ 2M SDE Karras", "dpmpp_2m_sde_gpu karras"],
            "DPMSolverMultistep",
            SDE | {"use_karras_sigmas": True},
        ),
        (False, ["DPM++ 2M SDE Heun"], "DPMSolverMultistep", SDE | {"solver_type": "heun"}),
        (
            False,
            ["dpmpp_3m_sde_exponential"],
            "DPMSolverMultistep",
            SDE | {"solver_order": 3, "use_exponential_sigmas": True},
        ),
        (False, ["DPM++ SDE", "dpmpp_sde"], "DPMSolverSDE", {}),
        (False, ["DPM2 a", "dpm_2_ancestral"], "KDPM2AncestralDiscrete", {}),
        (False, ["uni_pc", "UniPC", "unipcm"], "UniPCMultistep", {}),
        (False, ["PLMS"], "PNDM", {"skip_prk_steps": True}),
        (True, ["euler", "Euler Simple", "FlowMatchEuler"], "FlowMatchEulerDiscrete", {}),
        (True, ["euler karras"], "FlowMatchEulerDiscrete", {"use_karras_sigmas": True}),
        (True, ["heun"], "FlowMatchHeunDiscrete", {}),
        (True, ["dpmpp_2m"], "DPMSolverMultistep", FLOW),
        (True, ["uni_pc"], "UniPCMultistep", FLOW),
    ],
)
def test_a_name_samples_as_its_scheduler_does(is_flow, names, kind, settings):
    own = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0) if is_flow else unets.scheduler("epsilon")
    expected = sampled(getattr(diffusers, f"{kind}Scheduler").from_config(own.config, **settings))
    for name in names:
        assert torch.equal(sampled(scheduler_like(own, name)), expected), name


def test_a_name_overrides_what_the_models_own_scheduler_was_set_to():
    own = diffusers.DPMSolverMultistepScheduler(use_karras_sigmas=True, solver_order=3, **SDE)
    expected = diffusers.DPMSolverMultistepScheduler(use_exponential_sigmas=True)
    assert torch.equal(sampled(scheduler_like(own, "DPM++ 2M Exponential")), sampled(expected))
    assert not scheduler_like(own, "DDIM").config.clip_sample
    assert scheduler_like(diffusers.DDPMScheduler(), "DDIM").config.clip_sample
    assert scheduler_like(diffusers.UniPCMultistepScheduler(**FLOW), "Euler").shift == 3


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Eular a", "the nearest are Euler a,"),
        ("DPM++ 2S a Karras", "the nearest are DPM++ 2M"),
        ("Karras", "is not one of diffusers' schedulers"),
        ("Euler a Karras", "diffusers has no Karras schedule for Euler a"),
        ("DPM++ 2M Karras", "has no Karras schedule for a flow model"),
        ("Heun", "Heun cannot follow the noise schedule"),  # its flow form has no shift by the image's size
    ],
)
def test_a_name_that_cannot_be_served_says_why(name, cause):
    with pytest.raises(ValueError) as caught:
        scheduler_like(diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True), name)
    assert cause in str(caught.value)
