"""The counted figures in docs/measurements.md, against the commands that give them."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_documented_flop_ratio_is_what_the_benchmark_counts():
    command = [sys.executable, "-m", "benchmarks.flops", "SD 1.5"]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    ratio = output.splitlines()[-1].split("|")[4].strip()
    assert f"| SDXL; SD 1.5 | 1.05x; {ratio} |" in (ROOT / "docs" / "measurements.md").read_text()
