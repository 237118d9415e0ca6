"""`cfgcache calibrate`, and `cfgcache compare` on what it saves."""

import json
from pathlib import Path

import pytest
from safetensors.torch import save_file

import cfgcache
from cfgcache.cli import main
from cfgcache.integrations.diffusers import demo
from cfgcache.integrations.tools.calibrate.prompts import MAX_BYTES, read_prompts
from tests.fixtures import composed_pipelines as composed
from tests.fixtures.pipelines import Case
from tests.fixtures.setups import lora_weights

PROMPTS = ["a red boat", "a blue house at night", "a star", "a tree on the snow"]
TEXT = "\n".join(PROMPTS)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compare(capsys, *arguments):
    capsys.readouterr()
    assert main(["compare", *arguments, "--rounds", "1", "--device", "cpu", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_profile_from_a_file_of_prompts_is_what_compare_measures(capsys):
    Path("my prompts.txt").write_text(TEXT)
    save_file(lora_weights(Case(demo.load(), {}), 0), "style.safetensors")
    set_up = ["--lora", "style.safetensors", "--offload", "--scheduler", "unipc", "--device", "cpu"]
    flags = ["--steps", "4", "--scale", "3", "--budget", "0.75", "--runs", "24", "--out", "a.json"]
    assert main(["calibrate", "my prompts.txt", *flags, *set_up]) == 0
    assert "4 steps of UniPCMultistepScheduler" in capsys.readouterr().out
    profile = cfgcache.Profile.load("a.json")
    (result,) = compare(capsys, PROMPTS[1], "--seed", "1", "--profile", "a.json", *set_up)["budgets"]
    assert result["psnr"] == pytest.approx(profile.entries[0].score.each[0], abs=0.02)
    assert result["report"]["expected_psnr"] == profile.psnr and result["spent"] <= 0.75
    (plain,) = compare(capsys, PROMPTS[1], "--seed", "1", "--profile", "a.json", *set_up[2:])["budgets"]
    assert abs(plain["psnr"] - result["psnr"]) > 0.1  # the LoRA was loaded


@pytest.mark.slow
def test_an_unconditional_pipeline_at_two_step_counts(capsys, monkeypatch):
    monkeypatch.setattr("cfgcache.integrations.tools.calibrate.command.SAMPLES", 4)
    composed.ddpm().pipe.save_pretrained("model")
    model = ["--model", "model", "--scheduler", "DDIM"]
    assert main(["calibrate", *model, "--steps", "4", "--steps", "6", "--budget", "0.5"]) == 0
    entries = cfgcache.Profile.load("profile.json").entries
    (result,) = compare(capsys, *model, "--steps", "6", "--profile", "profile.json", "--seeds", "2")["budgets"]
    assert result["report"]["expected_psnr"] == entries[1].score.psnr and result["fewer_steps"]["steps"] == 3
    assert main(["compare", "a cat", *model]) == 1 and "does not take a prompt" in capsys.readouterr().err


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \t\r\n\r\n \n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_prompts_as_people_save_them(ending, encoding):
    prompts = [*PROMPTS, "灯台 #1,\u2028«là»"]
    Path("a.txt").write_bytes((ending.join(prompts) + ending).encode(encoding))
    assert read_prompts(Path("a.txt")) == prompts


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (None, [], "cannot read the prompts in a.txt: No such file"),
        (b"\xef\xbb\xbf \r\n", [], "a.txt is empty"),
        *((TEXT.encode(encoding), [], "not UTF-8") for encoding in ("utf-16", "utf-16-le", "utf-32")),
        ("café\n".encode("cp1252") * 4, [], "not UTF-8 text (byte 4)"),
        (b"a star\n" * 3, [], "4 to 256 prompts, got 3"),
        (b"a star\n" * 257, [], "4 to 256 prompts, got 257"),
        (b"a" * (MAX_BYTES + 1), [], "over the limit"),
        (b"a giraffe\n" * 4, [], "does not know 'giraffe'. It"),
        (TEXT.encode(), ["--psnr", "nan"], "psnr must be above 0 and finite"),
        (TEXT.encode(), ["--runs", "3"], "takes 8 runs or more"),
        (TEXT.encode(), ["--out", "missing/a.json"], "no folder missing"),
        (TEXT.encode(), ["--out", "a.txt"], "--out must name a file for the profile"),
        (TEXT.encode(), ["--steps", "4"], "fewer than 2 of 4 steps"),
        (TEXT.encode(), ["--scheduler", "nope"], "'nope' is not one of diffusers' schedulers"),
        (TEXT.encode(), ["--scheduler", "ddim"], "cannot follow the noise schedule"),
        (TEXT.encode(), ["--lora", "a.txt"], "cannot load the LoRA a.txt"),
        (TEXT.encode(), ["--lora", "a.safetensors"], "a.safetensors: there is no such file"),
        (TEXT.encode(), ["--offload", "sequential", "--device", "cpu"], "needs an accelerator"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_line_and_writes_nothing(content, flags, cause, capsys, tmp_path):
    if content is not None:
        Path("a.txt").write_bytes(content)
    assert main(["calibrate", "a.txt", *flags]) == 1
    out, err = capsys.readouterr()
    assert "cfgcache: error: " in err.splitlines()[-1] and cause in err.splitlines()[-1]
    assert not out and {path.name for path in tmp_path.iterdir()} <= {"a.txt"}
