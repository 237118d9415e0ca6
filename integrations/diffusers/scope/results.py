"""Reads what a pipeline returned, and measures one result against another."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cfgcache.budget.psnr import decibels

from ..passes.batching import Arguments
from .signature import FIELDS, IMAGES, LATENT_FIELDS, SOUND, VIDEO, result_fields

CHUNK = 2**22  # values that are widened at once, so that a video needs no second copy


class Made(NamedTuple):
    """Holds one output of a call."""

    field: str
    value: Any
    is_latent: bool


def read_result(result: Any, pipe: Any, arguments: Arguments) -> dict[str, Made]:
    """Returns the outputs that can be judged, by name: images, video, sound or values."""
    fields = result_fields(pipe, arguments) or ["images"]
    if hasattr(result, "get_by_kwargs"):  # a modular pipeline's state
        result = {field: result.get(field) for field in fields}
    elif not isinstance(result, Mapping):
        result = dict(zip(fields, result if isinstance(result, tuple) else [result], strict=False))
    outputs: dict[str, Made] = {}
    for field, name in (FIELDS | LATENT_FIELDS).items():
        if result.get(field) is not None and name not in outputs:
            is_latent = field in LATENT_FIELDS or arguments.get("output_type") == "latent"
            outputs[name] = Made(field, result[field], is_latent)
    return outputs


def peak_of(low: float, high: float) -> float:
    """Returns the peak for a PSNR: 1 for pixels, which run from 0 to 1, and for any other values their range."""
    return 1.0 if (low >= 0 and high <= 1) or low == high else high - low


def can_measure(outputs: dict[str, Made]) -> bool:
    return bool(outputs) and all(_dimensions(made.value) for made in outputs.values())


def psnr_by_sample(ours: dict[str, Made], stock: dict[str, Made]) -> dict[str, list[float | None]]:
    """Returns each output's PSNR for each sample, or for sound its SNR.

    A sample that stock left blank or not finite has None, since it shows nothing.
    """
    found = {}
    for name, expected in stock.items():
        pairs = zip(_samples(ours[name]), _samples(expected), strict=True)
        found[name] = [_psnr(own, other, is_sound=name == SOUND and not expected.is_latent) for own, other in pairs]
    count = len(next(iter(found.values())))
    for name, each in found.items():
        if len(each) != count:  # it is not laid out by sample, so its worst part speaks for all
            found[name] = [min((psnr for psnr in each if psnr is not None), default=None)] * count
    return found


def _samples(made: Made) -> Any:
    """Returns the output as a batch. Cosmos3 returns its one video and its one sound with no batch around them."""
    of_one = {IMAGES: 3, VIDEO: 4, SOUND: 2 if made.field == "sound" else 1}.get(FIELDS.get(made.field, ""))
    return [made.value] if not made.is_latent and _dimensions(made.value) == of_one else made.value


def _dimensions(value: Any) -> int:
    """Returns 0 for what is not an array, a picture or a list of them."""
    if isinstance(value, (list, tuple)):
        inner = _dimensions(value[0]) if value else 0
        return inner + 1 if inner else 0
    if isinstance(value, Image.Image):
        return 3
    return value.ndim if isinstance(value, (Tensor, np.ndarray)) else 0


@dataclass
class _Sums:
    count: int = 0
    error: float = 0
    power: float = 0
    low: float = math.inf
    high: float = -math.inf


def _psnr(ours: Any, stock: Any, is_sound: bool) -> float | None:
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
