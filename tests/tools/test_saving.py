"""What the commands write, and what they refuse before they load a model."""

import os
import wave
from pathlib import Path

import pytest
import torch
from PIL import Image

import cfgcache
from cfgcache.cli import main
from cfgcache.integrations.tools.compare.comparison import Comparison, Row, Take
from cfgcache.integrations.tools.outputs import Sound, Video
from cfgcache.report import Report
from tests.engine.disks import full_disk
from tests.fixtures.harness import build

COMMANDS = [["compare", "a star"], ["calibrate"]]
each_command = pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])


@pytest.fixture(autouse=True)
def nothing_is_loaded(tmp_path, monkeypatch):
    def load(*_, **__):
        pytest.fail("a model was looked for")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("diffusers.DiffusionPipeline.from_pretrained", load)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", load)


def video_with_sound():
    """The sound is the largest file."""
    outputs = {"video": Video(torch.rand(1, 2, 2, 2, 3)), "sound": Sound(torch.zeros(1, 1, 100_000), 48_000)}
    stock, ours = Take("stock"), Take("cfgcache", reports=[Report("Pipeline")])
    for take in (stock, ours):
        take.add(1.0, outputs, outputs)
    return Comparison(stock, [Row(ours, outputs={stock: outputs, ours: outputs})], [])


@pytest.mark.parametrize(("name", "room"), [("s.png", 200), ("s.jpg", 200), ("s.gif", 200), ("s.png", 150_000)])
def test_a_failed_save_leaves_the_last_files(name, room, tmp_path):
    files = video_with_sound().save(name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with Image.open(files[0]) as sheet, wave.open(str(files[-1])) as clip:
        assert sheet.format == Image.registered_extensions()[Path(name).suffix] and clip.getnframes() == 100_000
    with pytest.raises(OSError) as caught, full_disk(room):
        video_with_sound().save(name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before and len(before) == len(files)
    assert Path(caught.value.filename) in files


def refusal(capsys, arguments):
    """The last line of a command that fails, and prints nothing else."""
    try:
        status = main(arguments)
    except SystemExit as error:
        status = error.code
    out, err = capsys.readouterr()
    assert status in (1, 2) and not out
    return err.splitlines()[-1]


@each_command
@pytest.mark.parametrize("out", ["locked/a.png", "link.png"])
def test_a_read_only_folder_is_found_before_the_run(command, out, capsys, monkeypatch):
    Path("locked").mkdir()
    Path("link.png").symlink_to("locked/a.png")
    monkeypatch.setattr(os, "access", lambda path, *_, **__: Path(path).name != "locked")  # root may write anywhere
    assert "locked is read-only" in refusal(capsys, [*command, "--out", out])


@each_command
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((["--scale=" + text], "--scale: expected a finite number") for text in ("nan", "inf", "-inf", "1e999", "x")),
        *(([flag, ""], f"{flag}: expected a name") for flag in ("--model", "--lora", "--scheduler", "--device")),
        *(([flag, ""], f"{flag}: expected a name") for flag in ("--image", "--out")),
        *(([flag, "9" * 400], f"{flag}: expected a whole number") for flag in ("--size", "--frames")),
        (["--steps", "9" * 400], "expected a whole number from 1 to"),
        (["--seed", str(2**64)], "--seed: expected a whole number"),
        *((["--strength", text], "--strength: expected a") for text in ("0", "1.1", "nan")),
        *((["--lora", f"x.safetensors:{text}"], "expected a name and a weight") for text in ("", "0,7", "inf")),
        (["--seconds", "nan"], "--seconds: expected a finite number"),
        (["--model", "./missing"], "cannot load ./missing: there is no such"),
        (["--lora", "./missing"], "cannot load ./missing: there is no such"),
        (["--out", "a" * 300 + ".png"], "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_flag_is_refused_at_once_and_by_name(command, flags, cause, capsys, tmp_path):
    assert cause in refusal(capsys, [*command, *flags]) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--profile", ""], "--profile: expected a name"),
        (["--seeds", "9" * 30], "--seeds: expected a whole number"),
        (["--out", "a.xbm"], "cannot hold a colour image"),
        (["--model", ".", "--image", "in.png", "--out", "in.png"], "--out must name a file for the sheet"),
    ],
)
def test_so_is_one_of_compares_own(flags, cause, capsys):
    Image.new("RGB", (2, 2)).save("in.png")
    assert cause in refusal(capsys, ["compare", "a star", *flags])


@pytest.mark.parametrize(
    ("tool", "keywords"),
    [
        (cfgcache.calibrate, {"psnr": 10**400}),
        (cfgcache.calibrate, {"budget": 10**400}),
        (cfgcache.calibrate, {"runs": 10**400, "budget": 0.5}),
        (cfgcache.compare, {"psnr": 10**400}),
        (cfgcache.compare, {"profile": ""}),
        (cfgcache.compare, {"perceptual": ""}),
    ],
)
def test_so_is_a_bad_keyword(tool, keywords):
    with pytest.raises(ValueError, match=f"{next(iter(keywords))}.* must") as caught:
        tool(build("sana", num_layers=1).pipe, [{}] * 4, **keywords)
    assert len(str(caught.value)) < 200
