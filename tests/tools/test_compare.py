"""The `compare` command, and the demo model behind it."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import PreTrainedTokenizerFast

import cfgcache
from cfgcache.cli import main
from cfgcache.integrations.diffusers import demo
from cfgcache.integrations.tools import flags
from cfgcache.integrations.tools.compare import sheet
from cfgcache.integrations.tools.working_copy import Sample, WorkingCopy
from tests.fixtures import language, prompted
from tests.fixtures.counting import probe
from tests.fixtures.harness import build
from tests.fixtures.profiles import calibrated, psnr_of
from training import demo as train
from training import scenes


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compare(capsys, *arguments):
    assert main(["compare", *arguments, "--rounds", "1", "--device", "cpu", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_the_first_run():
    arguments = [sys.executable, "-m", "cfgcache", "compare", "A red house, at night.", "--steps", "4"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    for expected in (
        "the same, up to rounding",
        "reused a cache",
        "the prompt's padding skipped",
        "not a real model's",
    ):
        assert expected in done.stdout
    assert "it/s" not in done.stderr and len(done.stderr) < 2000  # it is a log, not a terminal
    assert Image.open("compare.png").width > 3 * 256


def test_json_and_the_flags(capsys):
    flags = ["--negative-prompt", "red", "--steps", "3", "--scale", "3", "--seed", "7", "--out", "my sheet.jpg"]
    exact = (result := compare(capsys, "a star", *flags))["exact"]
    assert exact["max_difference"] < 0.05 and result["files"] == ["my sheet.jpg"]
    assert exact["speedup"] == result["stock"]["seconds"] / exact["seconds"]
    assert (exact["report"]["passes"], exact["report"]["condition_tokens"]) == (3, 3 + 2)
    assert Image.open("my sheet.jpg").format == "JPEG"


def test_budgets_stand_beside_fewer_steps(capsys):
    result = compare(capsys, "a red star", "--budget", "0.75", "0.5", "--steps", "20")
    assert [(each["spent"], each["fewer_steps"]["steps"]) for each in result["budgets"]] == [(0.75, 15), (0.5, 10)]
    assert all(result["exact"]["psnr"] > each["psnr"] > each["fewer_steps"]["psnr"] for each in result["budgets"])
    assert Image.open("compare.png").height > 3 * 256


@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
@pytest.mark.parametrize(("predict", "kept"), [("all", [0.33, 0.5]), ("guidance", [0.33])])
def test_budgets_that_run_the_same_steps_run_once(predict, kept):
    case = build("sana", num_layers=1)
    passes = []
    case.denoiser.proj_out.register_forward_hook(probe(lambda *_: passes.append(1)))
    call = case.inputs | {"num_inference_steps": 28, "predict": predict}
    result = cfgcache.compare(case.pipe, {}, budget=[0.33, 0.325, 0.5, 0.52], rounds=1, **call).to_dict()
    assert [each["budget"] for each in result["budgets"]] == kept
    assert "Budget 0.325 is left out: it runs the same steps as budget 0.33." in result["notes"]
    assert predict == "guidance" or len(passes) == 2 * (28 + 9 + 14)


@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
def test_budgets_that_agree_in_one_loop_and_differ_in_another_both_run():
    case = build("sana", num_layers=1)
    stock = type(case.pipe)
    twice = lambda self, **call: [stock.__call__(self, **call, num_inference_steps=n) for n in (8, 30)][1]  # noqa: E731
    case.pipe.__class__ = type("TwoLoops", (stock,), {"__call__": twice})
    call = {name: value for name, value in case.inputs.items() if name != "num_inference_steps"}
    result = cfgcache.compare(case.pipe, {}, budget=[0.65, 0.7], rounds=1, **call).to_dict()
    assert [each["report"]["passes"] for each in result["budgets"]] == [5 + 19, 5 + 21]


@pytest.mark.parametrize("free_noise", [False, True])
def test_the_generator_is_on_the_device_where_the_pipeline_draws(free_noise, monkeypatch):
    """Helios, LTX and EasyAnimate hand it to `torch.randn` on their device, and FreeNoise to `randperm` on the host."""
    case = build("sana")
    devices = []
    generator = torch.Generator
    case.pipe.free_noise_enabled = free_noise
    with mock.patch.object(type(case.pipe), "_execution_device", torch.device("cuda:1")):
        working = WorkingCopy(case.pipe)
    monkeypatch.setattr(torch, "Generator", lambda device: devices.append(str(device)) or generator())
    working.draw(Sample(case.inputs, 0), None, steps=1)
    assert devices == ["cpu" if free_noise else "cuda:1"]


@pytest.mark.gpu
def test_a_pipeline_that_draws_on_the_gpu():
    case = build("ltx-image").to("cuda", torch.float32)
    call = case.inputs | {"num_inference_steps": 2, "decode_timestep": 0.05}
    assert cfgcache.compare(case.pipe, {}, rounds=1, **call).to_dict()["exact"]["max_difference"] < 0.05


def test_a_video_model_from_a_folder(capsys):
    build("cosmos3").pipe.save_pretrained("my model")
    flags = ["--model", "my model", "--size", "64x32", "--frames", "5", "--steps", "2"]
    result = compare(capsys, "w1 {w2} $HOME 灯台\n" * 30, *flags)
    exact = result["exact"]
    assert exact["report"]["families"] == ["Cosmos3"] and exact["max_difference"] < 0.05 and not result["notes"]
    assert Image.open("compare.png").height > 4 * 128
    assert result["files"] == ["compare.png", "compare.webp"] and Image.open("compare.webp").n_frames == 5


def test_an_input_image(capsys):
    build("omnigen").pipe.save_pretrained("model")
    Image.new("LA", (51, 37)).save("in put.png")
    flags = ["--model", "model", "--image", "in put.png", "--size", "32", "--steps", "2"]
    assert compare(capsys, "<img><|image_1|></img> дом 家 بيت", *flags)["exact"]["report"]["passes_from_cache"] == 1


def test_images_as_people_have_them():
    def opened(image, name, **options):
        image.save(name, **options)
        result = flags.open_image(Path(name))
        assert result.mode == "RGB"
        return result

    rotation = Image.Exif()
    rotation[0x0112] = 6
    assert opened(Image.new("RGB", (7, 3)), "phone.jpg", exif=rotation).size == (3, 7)
    palette = Image.new("P", (2, 2))
    palette.putpalette([9, 8, 7])
    for image, name, options, colour in (
        (palette, "palette.png", {}, (9, 8, 7)),
        (palette, "clear.png", {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGBA", (2, 2), (255, 0, 0, 51)), "alpha.png", {}, (255, 204, 204)),
        (Image.new("L", (2, 2), 90), "grey.png", {}, (90, 90, 90)),
        (Image.new("I;16", (2, 2), 90 * 257), "deep.png", {}, (90, 90, 90)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "print.tif", {}, (255, 0, 0)),
    ):
        assert opened(image, name, **options).getpixel((0, 0)) == colour, name


def test_letters_that_no_font_has_are_spelt_out(monkeypatch):
    monkeypatch.setattr(sheet, "FONTS", ())
    assert sheet.lettering("a 家", 16)[1] == "a \\u5bb6"


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["a red giraffe"], "does not know 'giraffe'. It knows subjects: lighthouse,"),
        (["a star", "--negative-prompt", "blurry"], "does not know 'blurry'"),
        (["a st\udce4r", "--model", "."], "not valid text"),
        (["a star", "--model", ".", "--image", __file__], "cannot read the image"),
        ([], "SanaPipeline needs a prompt"),
        (["a star", "--profile", __file__], "cannot use the profile"),
        (["a star", "--profile", "missing.json"], "No such file"),
        (["a star", "--size", "512"], "only draws 128x128"),
        (["a star", "--model", "no/such/folder"], "cannot load no/such/folder"),
        (["a star", "--model", "."], "model_index.json"),
        (["a star", "--model", ".", "--image", "missing.png"], "cannot read the image missing.png"),
        (["a star", "--model", "x.safetensors"], "cannot load x.safetensors: there is no such file"),
        (["a star", "--model", __file__], "a single file must be a .safetensors checkpoint"),
        (["a star", "--denoiser", "x.gguf"], "x.gguf: there is no such file"),
        (["a star", "--config", "."], "--config is for a --model that is a single file"),
        (["a star", "--strength", "0.5"], "give one with --image"),
        (["a star", "--out", "missing/sheet.png"], "no folder missing"),
        (["a star", "--out", "sheet.txt"], "must name an image file"),
        (["a star", "--device", "toaster"], "cannot use the device 'toaster'"),
        (["a star", "--backend", "fused"], "float16 or bfloat16"),
        (["a star", "--model", str(demo.FOLDER), "--frames", "9"], "SanaPipeline does not take --frames"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(arguments, text, capsys, tmp_path):
    assert main(["compare", *arguments]) == 1
    out, err = capsys.readouterr()
    assert err.splitlines()[-1].startswith("cfgcache: error: ") and text in err.splitlines()[-1]
    assert not out and not list(tmp_path.iterdir())


def test_the_demo_draws_what_it_is_told():
    """Each image is nearer to training scenes of its own prompt than to those of any other."""
    wanted = [("red", "house", "snow", "night"), ("blue", "house", "snow", "night"), ("red", "star", "snow", "night")]
    wanted += [("red", "house", "grass", "noon")]
    prompts = ["a {} {} on the {} at {}".format(*words) for words in wanted]
    pipe = demo.load()
    images = pipe(prompts, **demo.SETTINGS, generator=torch.Generator().manual_seed(0), output_type="np").images
    examples = np.array([[scenes.draw(seed, *words) for seed in range(30)] for words in wanted]) / 255
    distances = np.array([np.abs(examples - image).mean((2, 3, 4)).min(1) for image in images])
    assert distances.argmin(1).tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_the_demo_is_small_and_its_script_makes_the_same_shape(monkeypatch):
    assert sum(path.stat().st_size for path in demo.FOLDER.rglob("*")) < 10e6
    monkeypatch.setattr(sys, "argv", ["train", "trained", "--seconds", "1", "--images", "8", "--batch", "3"])
    train.main()
    bundled, trained = demo.load(), type(demo.load()).from_pretrained("trained")
    assert trained.tokenizer.get_vocab() == bundled.tokenizer.get_vocab()
    for name in ("text_encoder", "transformer", "vae"):
        shapes = [
            {key: value.shape for key, value in getattr(pipe, name).state_dict().items()} for pipe in (bundled, trained)
        ]
        assert shapes[0] == shapes[1]


def test_a_language_model(capsys):
    words = Tokenizer(WordLevel({f"w{index}": index for index in range(language.VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("my model")
    language.build().save_pretrained("my model")
    flags = ["w5 w6 w7", "--model", "my model", "--tokens", "6"]
    result = compare(capsys, *flags, "--negative-prompt", "w9 w8")
    assert result["same_tokens"] == result["report"]["forwards"] == 6 and result["max_difference"] < 1e-4
    assert result["stock_text"] == result["cfgcache_text"] and result["report"]["condition_tokens"] == 5
    assert main(["compare", *flags]) == 0 and "all 6" in capsys.readouterr().out
    for extra, message in ((["--size", "8"], "does not take --size"), (["--negative-prompt", ""], "has no tokens")):
        assert main(["compare", *flags, *extra]) == 1 and message in capsys.readouterr().err


def test_the_function_shows_the_worst_of_several_prompts_and_seeds():
    case = build("sana")
    handle = cfgcache.enable(case.pipe, kv_bits=8)
    prompts = [{"guidance_scale": 2.0}, {"guidance_scale": 9.0}]
    call = case.inputs | {"num_inference_steps": 12}
    comparison = cfgcache.compare(case.pipe, prompts, budget=0.9, seed=[3, 4], rounds=1, **call)
    assert not handle.report().passes and comparison.to_dict()["exact"]["report"]["exact"]
    handle.disable()
    changes = {"num_inference_steps": 12, "output_type": "np"}
    scores = [psnr_of(case, {"budget": 0.9}, seed, **changes, **each)[0] for each in prompts for seed in (3, 4)]
    (result,) = comparison.to_dict()["budgets"]
    assert (result["psnr"], result["worst_psnr"]) == pytest.approx((np.mean(scores), min(scores)), abs=0.01)
    assert f"worst: sample {np.argmin(scores) + 1}, seed" in str(comparison) and "over 40 dB" in str(comparison)
    assert comparison.save("a.png") == [Path("a.png")] and Image.open("a.png").width > 5 * 256


def test_latents_are_compared_but_not_drawn():
    case = build("sana")
    comparison = cfgcache.compare(case.pipe, case.inputs, num_inference_steps=2, output_type="latent", rounds=1)
    assert comparison.to_dict()["exact"]["max_difference"] < 0.05
    with pytest.raises(ValueError, match="only images, video and sound"):
        comparison.save("a.png")


@pytest.mark.parametrize(
    ("name", "scale", "expected", "note"),
    [
        ("qwen-image", 3.0, {"true_cfg_scale": 3.0, "negative_prompt": " "}, "used a blank one"),
        ("qwen-image", None, {}, "ran with no guidance"),
        ("flux", 3.0, {"guidance_scale": 3.0}, ""),
        ("sana", 3.0, {"guidance_scale": 3.0}, ""),
    ],
)
def test_a_scale_with_no_negative_prompt_guides(name, scale, expected, note):
    unset = dict.fromkeys(("negative_prompt", "frames", "seconds", "strength"))
    options = argparse.Namespace(model=name, scale=scale, **unset)
    arguments, notes = flags.call_arguments(build(name).pipe, options, [], None, None)
    assert arguments == expected and note in "".join(notes)


@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
def test_a_profile_that_was_guided_by_a_negative_prompt_brings_a_blank_one():
    case = prompted.qwen_image()
    profile = calibrated(case, num_inference_steps=4, true_cfg_scale=3.0)
    taken = cfgcache.compare(case.pipe, "w1", profile=profile, rounds=1).notes[0]
    assert all(text in taken for text in ("negative_prompt=' '", "true_cfg_scale=3", "num_inference_steps=4"))
    given = cfgcache.compare(case.pipe, "w1", profile=profile, rounds=1, negative_prompt_embeds=None)
    assert "negative_prompt" not in given.notes[0]


@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
@pytest.mark.parametrize(("steps", "label"), [(4, "profile: "), (2, "spent 1.00: "), (16, "default rule: ")])
def test_the_sheet_names_what_ran(steps, label):
    case = build("sana")
    profile = calibrated(case, num_inference_steps=4, budget=0.75)
    call = case.inputs | {"num_inference_steps": steps}
    comparison = cfgcache.compare(case.pipe, {}, profile=profile, rounds=1, **call)
    exact, lossy = (columns[1].label for _, columns in comparison.sections())
    assert lossy[0].startswith(label) and exact[0].startswith("exact mode: ") and exact[1] == "the same as stock"


def demo_comparison(**settings):
    """Its times are set to each run's share of stock's passes, so that the advice does not depend on the machine."""
    call = demo.SETTINGS | {"height": 32, "width": 32, "rounds": 1}
    comparison = cfgcache.compare(demo.load(), "a red star", **call, **settings)
    comparison.stock.seconds = 1.0
    for row in comparison.rows:
        for take in filter(None, [row.ours, row.fewer]):
            take.seconds = row.report.spent
    return comparison


@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
def test_a_budget_that_predicts_nothing_gets_no_advice():
    comparison = demo_comparison(budget=0.9, num_inference_steps=2)
    assert comparison.to_dict()["budgets"][0]["fewer_steps"]["steps"] == 2 and not comparison.next_steps()
    assert "nothing was predicted" in str(comparison) and "num_inference_steps" not in str(comparison)
    assert [len(columns) for _, columns in comparison.sections()] == [3, 3]


@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
@pytest.mark.slow
def test_the_advice_is_the_fastest_run_that_looks_the_same():
    comparison = demo_comparison(budget=[0.9, 0.7, 0.2], num_inference_steps=20, backend="sdpa")
    exact, slow, fast, fastest = comparison.rows
    assert fastest.ours.psnr < 40 < min(slow.ours.psnr, fast.ours.psnr)
    assert "cfgcache.enable(pipe, budget=0.7, backend='sdpa') was the fastest that looks the same" in str(comparison)
    fast.fewer.errors = [fast.ours.errors[0] / 2]
    assert comparison.next_steps()[0].startswith("num_inference_steps=14, with no budget")
    exact.ours.seconds = 0.7
    assert comparison.next_steps() == ["cfgcache.enable(pipe, backend='sdpa') gives the speed of exact mode"]
    comparison.rows[1:] = [fastest]
    assert "try a higher budget" in comparison.next_steps()[1]
    fastest.report.profile = "mine.json"
    assert comparison.next_steps()[1].endswith("calibrate at a higher budget")


def test_a_quantised_cache_is_not_called_exact():
    comparison = demo_comparison(kv_bits=4, num_inference_steps=2)
    assert "kv_bits 4" in str(comparison) and "up to rounding" not in str(comparison)
    assert comparison.sections()[0][1][1].label[1].endswith(" dB)")
