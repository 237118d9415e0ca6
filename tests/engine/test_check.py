"""The `check` command."""

import subprocess
import sys

import pytest
import torch

from cfgcache import FallbackWarning
from cfgcache.attention import fused, sdpa, triton
from cfgcache.check import command
from cfgcache.cli import main


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(command, "CPU_SHRINK", 64)
    monkeypatch.setattr(command, "ROUND_SECONDS", 0)
    monkeypatch.setattr(triton, "absence", lambda _: "left out")


def test_it_checks_and_times_each_backend(fused_device, capsys):
    assert main(["check", "--device", fused_device]) == 0
    out = capsys.readouterr().out
    rows = {line[:38].strip(): line[38:].split() for line in out.splitlines()}
    assert rows["masks, bfloat16"][1] == "-" and all(0 < float(cell) < 0.03 for cell in rows["ragged, bfloat16"])
    assert out.count("fastest:") == 4 and "TFLOP/s" in rows["guided decode"] and "triton is not available" in out


@pytest.mark.parametrize("spoil", [lambda out: out * 1.1, lambda out: out * torch.nan, lambda out: 1 / 0])
def test_a_wrong_result_fails_it(spoil, monkeypatch, capsys):
    stock = sdpa.attend
    monkeypatch.setattr(sdpa, "attend", lambda *args: spoil(stock(*args)))
    monkeypatch.setattr(fused, "absence", lambda _: "left out")
    monkeypatch.setattr(command, "CHECKS", command.PLAIN)
    assert main(["check", "--device", "cpu", "--no-timing"]) == 1
    assert "sdpa, ragged, float32:" in capsys.readouterr().out


def test_a_kernel_that_fails_its_self_check_fails_it(stand_in, capsys):
    stand_in.error = 0.1
    with pytest.warns(FallbackWarning, match="sdpa in place of the fused kernel"):
        assert main(["check", "--device", "cpu", "--no-timing"]) == 1
    assert "fused, ragged, bfloat16:" in capsys.readouterr().out


def test_it_needs_torch_alone():
    hidden = "diffusers", "transformers", "accelerate", "PIL", "numpy", "tqdm", "triton", "msgspec", "cachetools"
    program = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import cfgcache.__main__"
    done = subprocess.run([sys.executable, "-c", program, "check", "--no-timing"], capture_output=True, text=True)
    assert done.returncode == 0 and "Triton is not installed" in done.stdout, done.stderr
