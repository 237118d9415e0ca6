import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cfgcache import NaiveCache
from tests.fixtures import bounce
from tests.fixtures.harness import build
from tests.fixtures.pipelines import noise_image

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= {*globals(), "test_server"}  # a file


@pytest.mark.hub
def test_guided_text(run):
    assert "both branches in one forward" in run("guided_text.py")


def test_text_to_image(run):
    assert "19 reused a cache" in run("text_to_image.py")
    assert Image.open("lighthouse.png").size == (128, 128)


def test_omnigen_edit(run):
    build("omnigen").pipe.save_pretrained("model")
    noise_image(48).save("photo.png")
    assert "2 reused a cache" in run("omnigen_edit.py", "photo.png", "w1 w2", "--model", "model", "--steps", "3")
    assert Image.open("edited.png").size == (48, 48)


@pytest.mark.slow
def test_modular_sound(run, capsys):
    pipe, call = bounce.modular(torch.tensor([0]))
    runpy.run_path(str(EXAMPLES / "modular_sound.py"))["main"](pipe, **call, num_inference_steps=16)
    printed = capsys.readouterr().out
    assert "sound: SNR " in printed and "video: about" in printed and Path("compare.2.cfgcache.wav").exists()


def test_own_model(run):
    printed = run("own_model.py")
    for text in (
        "prompt-only layers run once",
        "image-only layers shared",
        "guidance run in one pass",
        "agrees with stock: True",
    ):
        assert text in printed


def test_bagel_style(run):
    printed = run("bagel_style.py")
    assert "branch lengths [23, 0, 7]" in printed and "12 run; 12 predicted" in printed


def test_flow_loop(run):
    assert "13 run; 27 predicted" in run("flow_loop.py")
    stock, ours = np.split(np.array(Image.open("flow_loop.png"), float), 2, axis=1)
    assert 0 < np.abs(ours - stock).mean() < 2 < stock.std()


@torch.no_grad()
def test_one_merged_forward_equals_three_serial_ones():
    example = runpy.run_path(str(EXAMPLES / "bagel_style.py"))
    model, (image, text, latents) = example["Model"](), torch.randn(28, example["WIDTH"]).split([16, 7, 5])
    caches = example["branches"](model, image, text)
    serial = torch.cat([model(latents, 0.5, cache) for cache in caches])
    torch.testing.assert_close(model(latents, 0.5, NaiveCache.merge(caches)), serial, atol=1e-5, rtol=1e-5)
    assert torch.pdist(serial.flatten(1)).min() > 0.1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_ranks(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launch, "--nproc-per-node", "2", EXAMPLES / "two_ranks.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "branches spread over 2 ranks" in done.stdout, done.stderr
    assert Image.open(tmp_path / "boat.png").size == (128, 128)
