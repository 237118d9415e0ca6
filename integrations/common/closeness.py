"""Measures one sample against stock's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfgcache.budget.psnr import decibels

CHUNK = 2**22  # values that are widened at once, so that a video needs no second copy


def peak_of(low: float, high: float) -> float:
    """Returns the peak for a PSNR: 1 for pixels, which run from 0 to 1, and for any other values their range."""
    return 1.0 if (low >= 0 and high <= 1) or low == high else high - low


@dataclass
class _Sums:
    count: int = 0
    error: float = 0
    power: float = 0
    low: float = math.inf
    high: float = -math.inf


def sample_psnr(ours: Any, stock: Any, is_sound: bool = False) -> float | None:
    """Returns the PSNR, or for sound the SNR, or None if stock's sample is blank or not finite."""
    sums = _Sums()
    for own, expected in zip(_chunks(ours), _chunks(stock), strict=True):
        sums.count += len(expected)
        sums.error += (own - expected).square().sum().item()
        sums.power += expected.square().sum().item()
        sums.low = min(sums.low, expected.min().item())
        sums.high = max(sums.high, expected.max().item())
    if not (math.isfinite(sums.power) and sums.low < sums.high):
        return None
    if not math.isfinite(sums.error):
        return 0.0
    squared_peak = sums.power / sums.count if is_sound else peak_of(sums.low, sums.high) ** 2
    return decibels(sums.error / sums.count / squared_peak)


def _chunks(value: Any) -> Iterator[Tensor]:
    """Yields its values on the host, in fp64."""
    if isinstance(value, (list, tuple)):
        for part in value:
            yield from _chunks(part)
        return
    values = (
        value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.require(value, requirements=["C", "W"]))
    )
    for chunk in values.flatten().split(CHUNK) if values.numel() else ():
        yield chunk.cpu().double() / (255 if values.dtype == torch.uint8 else 1)
