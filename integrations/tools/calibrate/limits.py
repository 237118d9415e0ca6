"""Checks what `calibrate` is given. The command does so before it imports diffusers."""

import math
import reprlib
from numbers import Integral, Real
from typing import Any

from cfgcache.options import MAX_COUNT, is_finite

MIN_SAMPLES, MAX_SAMPLES = 4, 256
RUNS_AT_BUDGET, RUNS_AT_PSNR = 8, 24  # of stock: what calibrating may cost by default, and at the least


class CalibrationWarning(UserWarning):
    """A baseline wins, or the target is out of reach."""


def check_goal(budget: Any, psnr: Any) -> None:
    if (budget is None) == (psnr is None):
        raise ValueError("give either budget, the cost to keep to, or psnr, the quality to reach")
    name, value, limit = ("budget", budget, 1) if psnr is None else ("psnr", psnr, math.inf)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (is_finite(value) and 0 < float(value) < limit):
        bound = "below 1" if psnr is None else "finite"
        raise ValueError(f"{name} must be above 0 and {bound}, got {reprlib.repr(value)}")


def checked_runs(runs: Any, budget: float | None) -> float:
    least = RUNS_AT_PSNR if budget is None else RUNS_AT_BUDGET
    if runs is not None and (isinstance(runs, bool) or not isinstance(runs, Integral)):
        raise TypeError(f"runs must be a whole number, got {runs!r}")
    if runs is not None and int(runs) < least:
        raise ValueError(
            f"calibrating for a {'psnr' if budget is None else 'budget'} takes {least} runs or more, got {runs}"
        )
    if runs is not None and int(runs) > MAX_COUNT:
        raise ValueError(f"runs must be at most {MAX_COUNT}, got {reprlib.repr(runs)}")
    return least if runs is None else int(runs)


def check_count(count: int) -> None:
    if not MIN_SAMPLES <= count <= MAX_SAMPLES:
        raise ValueError(f"calibrating takes {MIN_SAMPLES} to {MAX_SAMPLES} prompts, got {count}")
