"""Reads what a call made as a set of named outputs, each with its own measure and its own picture."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..common.closeness import peak_of
from ..common.trees import map_tensors
from ..diffusers.passes.batching import Arguments
from ..diffusers.scope.results import read_result
from ..diffusers.scope.signature import (
    FIELDS,
    IMAGES,
    LATENT_FIELDS,
    SOUND,
    VALUES,
    VIDEO,
    call_defaults,
    result_fields,
    stream_names,
)
from . import sound

SPECTROGRAM = 256  # columns at most


@dataclass(eq=False)
class Output:
    """Holds latents, or other numbers. Their PSNR's peak is their range."""

    values: Tensor  # on the host, in fp32
    measure: ClassVar[str] = "PSNR"

    @property
    def peak(self) -> float:
        return peak_of(self.values.min().item(), self.values.max().item())

    @property
    def is_blank(self) -> bool:
        return bool(self.values.min() == self.values.max())

    def error(self, stock: "Output") -> float:
        """Returns the mean squared error over the squared peak, which `decibels` turns into the measure."""
        return (self.values - stock.values).square().mean(dtype=torch.float64).item() / stock.peak**2

    def frames(self, stock: "Output") -> np.ndarray | None:
        """Returns [frames, height, width, channels], from 0 to 1, or None if it cannot be drawn."""
        return None


class Images(Output):
    def frames(self, stock: Output) -> np.ndarray:
        return self.values.reshape(-1, *self.values.shape[-3:]).numpy()


class Video(Images):
    """Its frames are also played."""


@dataclass(eq=False)
class Sound(Output):
    """Its values are [clips, channels, samples]."""

    rate: int
    measure: ClassVar[str] = "SNR"

    @property
    def peak(self) -> float:
        """The peak is the signal's root mean square."""
        return self.values.square().mean().sqrt().item() or 1.0

    @functools.cached_property
    def log_mel(self) -> np.ndarray:
        return sound.log_mel(self.values.flatten(0, 1).numpy(), self.rate)

    def log_mel_distance(self, stock: "Sound") -> float:
        """Returns the mean difference in dB. Unlike the SNR it forgives a shift of phase, as the ear mostly does."""
        own, expected = (sound.audible(each.log_mel, stock.log_mel) for each in (self, stock))
        return float(sound.RANGE * np.abs(own - expected).mean())

    def frames(self, stock: Any) -> np.ndarray:
        """Returns the first channel's spectrogram."""
        bands = torch.from_numpy(sound.audible(self.log_mel, stock.log_mel)[:1]).flip(1)
        return torch.nn.functional.adaptive_avg_pool1d(bands, SPECTROGRAM).repeat_interleave(2, 1)[..., None].numpy()


Outputs = dict[str, Output]


def check_outputs(pipe: Any, arguments: Arguments) -> None:
    """Raises, before anything has run, if the call makes nothing that can be scored."""
    fields = result_fields(pipe, arguments)
    if fields is None:
        return
    if not (FIELDS | LATENT_FIELDS).keys() & fields:
        raise ValueError(_cannot_score(pipe, fields))
    given = call_defaults(pipe) | arguments
    is_decoded = any(FIELDS.get(field) == SOUND for field in fields) and SOUND in stream_names(pipe, given)
    if is_decoded and arguments.get("output_type") != "latent":
        sound.sampling_rate(pipe)


def read_outputs(result: Any, pipe: Any, arguments: Arguments) -> Outputs:
    outputs: Outputs = {}
    for name, (field, value, is_latent) in read_result(result, pipe, arguments).items():
        try:
            on_host = map_tensors(lambda tensor: tensor.detach().float().cpu().numpy(), value)
            values = torch.from_numpy(np.ascontiguousarray(on_host, dtype=np.float32))
        except (TypeError, ValueError):
            raise ValueError(f"cannot score the {field} of {type(pipe).__name__}: it is not one array") from None
        outputs[name] = Output(values) if is_latent else _decoded(values, field, pipe)
    if not outputs:
        fields = list(result) if isinstance(result, Mapping) else result_fields(pipe, arguments)
        raise ValueError(_cannot_score(pipe, fields or []))
    return outputs


def _decoded(values: Tensor, field: str, pipe: Any) -> Output:
    if (name := FIELDS[field]) == SOUND:  # Cosmos3's `sound` has no batch, and AudioLDM2's `audios` no channels
        channels = values.shape[-2] if values.ndim > 2 or (field == "sound" and values.ndim == 2) else 1
        return Sound(values.reshape(-1, channels, values.shape[-1]), sound.sampling_rate(pipe))
    if name == VALUES or values.ndim < 3 or values.shape[-1] not in (1, 3, 4):
        return Output(values)
    return Video(values) if name == VIDEO or (name == IMAGES and values.ndim > 4) else Images(values)


def _cannot_score(pipe: Any, fields: list[str]) -> str:
    made = ", ".join(fields[:8]) or "nothing"
    return f"cannot score what {type(pipe).__name__} returns ({made}): it must be images, video, sound or their latents"
