"""What `calibrate` takes. The command checks it before it imports diffusers."""

import math
from numbers import Real
from typing import Any

MIN_SAMPLES, MAX_SAMPLES = 4, 256


class CalibrationWarning(UserWarning):
    """A baseline wins, or the target is out of reach."""


def check_goal(budget: Any, psnr: Any) -> None:
    if (budget is None) == (psnr is None):
        raise ValueError("give either budget, the cost to keep to, or psnr, the quality to reach")
    name, value, limit = ("budget", budget, 1) if psnr is None else ("psnr", psnr, math.inf)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 < float(value) < limit:
        raise ValueError(f"{name} must be above 0 and {'below 1' if psnr is None else 'finite'}, got {value!r}")


def check_count(count: int) -> None:
    if not MIN_SAMPLES <= count <= MAX_SAMPLES:
        raise ValueError(f"calibrating takes {MIN_SAMPLES} to {MAX_SAMPLES} prompts, got {count}; 32 is a good number")
