"""Measures the jumps that `estimate` needs from what a scheduler is given, so any guidance and any policy will do."""

import numpy as np
import torch
from torch import Tensor

from .curve import output_mix
from .estimate import Gap, Reading
from .schedule import Loop, Step

POINTS = 2**14  # of each sample
OPEN_ENDED = 8.0  # dB more error, where no prompt pins the image down
MOST_MEASURED = 4096  # values in a sample's latents. A larger image is taken to be open-ended too.


class Gauge:
    """For one scheduler's loop. Only `read` waits for the device."""

    def __init__(self, loop: Loop, samples: int, gain: float | None, dtype: torch.dtype) -> None:
        """`gain` is the decoder's, in dB, or None if the output is the latents. `dtype` is the loop's narrowest."""
        self._loop, self._samples, self._gain, self._dtype = loop, samples, gain, dtype
        self._gaps: list[Gap] = []
        self._jumps: list[Tensor] = []  # of the gaps that were mended
        self._start = 0  # of the open gap
        self._last: tuple[Step, Tensor, Tensor | None] | None = None  # with its velocity and latents
        self.is_open_ended = not loop.conditioned

    def observe(self, index: int, is_computed: bool, is_restart: bool, latents: Tensor, output: Tensor) -> None:
        if latents.shape != output.shape or latents.numel() % self._samples:  # the batch has changed
            return
        step = self._loop.steps[index]
        of_latents, of_velocity = output_mix(self._loop.prediction, step.noise_level)
        velocity, kept = self._points(output) / of_velocity, None
        if of_latents or self._gain is None:
            kept = self._points(latents) * self._loop.latent_scale(step)
            velocity = velocity.add_(kept, alpha=-of_latents / of_velocity) if of_latents else velocity
        if is_computed and self._last:
            is_mended = not is_restart and self._last[1].shape == velocity.shape
            self._gaps.append(Gap(self._start, index, is_mended))
            self._jumps += [torch.linalg.vector_norm(velocity - self._last[1], dim=1)] if is_mended else []
        self._start = index if is_computed else self._start
        self._last = step, velocity, kept
        self.is_open_ended |= latents.numel() > MOST_MEASURED * self._samples

    def read(self, offset: float = 0) -> Reading:
        """With `offset` dB added to the estimate. A gap that is still open counts as far as it has come."""
        assert self._last
        (step, velocity, latents), gaps = self._last, self._gaps
        columns = self._jumps or [velocity[:, 0]]
        if latents is not None and self._gain is None:  # their peak is their range
            clean = latents - step.noise_level * velocity if self._loop.prediction else latents
            columns = [*columns, clean.amax(1) - clean.amin(1)]
        squares = np.square(torch.stack(columns, 1).tolist())
        gaps = gaps + [Gap(self._start, step.place + 1, False)] * (step.place > self._start)
        jumps = np.ones((self._samples, len(gaps)))
        jumps[:, [gap.is_mended for gap in gaps]] = squares[:, : len(self._jumps)] / velocity.shape[1]
        gain = 1 / squares[:, -1].clip(1e-12) if self._gain is None else np.full(self._samples, 10 ** (self._gain / 10))
        gain = gain * 10 ** ((OPEN_ENDED * self.is_open_ended - offset) / 10)
        return Reading(self._loop, tuple(gaps), jumps, gain, self._gain is not None, self._dtype)

    def _points(self, tensor: Tensor) -> Tensor:
        rows = tensor.detach().reshape(self._samples, -1)
        return rows[:, :: rows.shape[1] // POINTS | 1].float()  # an odd stride visits every channel
