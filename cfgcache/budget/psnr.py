"""Closeness to stock, in dB."""

import math
import statistics
from collections.abc import Iterable

MAX_PSNR = 150.0  # past the rounding of fp32. It stands for "identical".


def decibels(relative_error: float) -> float:
    """Returns the PSNR of a mean squared error over the squared peak."""
    return min(-10 * math.log10(relative_error), MAX_PSNR) if relative_error > 0 else MAX_PSNR


def mean_psnr(each: Iterable[float]) -> float:
    """Returns the mean without samples that equal stock's, as blanked ones do, which say nothing of the others."""
    return statistics.fmean([psnr for psnr in each if psnr < MAX_PSNR] or [MAX_PSNR])
