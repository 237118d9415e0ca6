"""Measures how far a call's predictions miss, so that a profile can tell whether it still suits the model.

A gap is a computed step and the predicted ones after it. The computed step that ends it makes the velocity jump, by
what they missed. That jump, over the usual one for such a gap, is the gap's roughness.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .schedule import Loop, Step

POINTS = 2**14  # of each sample
TREND_MEMORY = 0.25  # in noise levels: how long a gap counts
TREND_DOUBT = 0.5  # and what the start counts for


class UsualJump(NamedTuple):
    """A mean square, as a power law of a gap. Stored profiles hold their roughness in this unit."""

    log_scale: float
    span: float  # the exponents: of the noise levels that it covers,
    steps: float  # of its steps,
    level: float  # of the noise level in its middle,
    elapsed: float  # and of the levels gone by


SMOOTH = UsualJump(-5.54, 1.99, 0.95, -3.72, -4.11)
NOISY = UsualJump(1.41, 0.71, 0, -0.1, -0.65)


class Gap(NamedTuple):
    start: int
    stop: int
    is_mended: bool  # and its jump tells its roughness. Not at the end, nor before a restart.


@dataclass(frozen=True)
class Reading:
    """What one scheduler's loop has shown so far."""

    loop: Loop
    gaps: tuple[Gap, ...]
    jumps: np.ndarray  # [samples, gaps], a mean square for each

    @functools.cached_property
    def roughness(self) -> np.ndarray:
        """Returns [samples, gaps], in dB. A gap that was not mended has the trend before it."""
        usual = np.array([self._usual_jump(gap) for gap in self.gaps])
        found = 10 * np.log10(np.nan_to_num(self.jumps, nan=1e20).clip(1e-20, 1e20) / usual)
        for place, gap in enumerate(self.gaps):
            if not gap.is_mended:
                found[:, place] = self.average(found[:, :place])
        return found

    def average(self, by_gap: np.ndarray, memory: float = TREND_MEMORY) -> np.ndarray:
        """Returns each sample's mean over the first gaps, of which the wide and the late count most."""
        gaps = self.gaps[: by_gap.shape[1]]
        elapsed = self._elapsed
        spans = [TREND_DOUBT, *(elapsed[gap.stop] - elapsed[gap.start] if gap.is_mended else 0 for gap in gaps)]
        weights = spans * np.exp(elapsed[[0, *(gap.stop for gap in gaps)]] / memory)
        return by_gap @ weights[1:] / weights.sum()

    @functools.cached_property
    def _elapsed(self) -> np.ndarray:
        """Returns the noise levels gone by before each step, and after the last."""
        return np.cumsum([0, *(step.size for step in self.loop.steps)])

    def _usual_jump(self, gap: Gap) -> float:
        log_scale, *exponents = NOISY if self.loop.noisy else SMOOTH
        levels = self.loop.levels
        span = max(self._elapsed[gap.stop] - self._elapsed[gap.start], 0)
        middle = (levels[gap.start] + levels[gap.stop]) / 2
        logs = np.log([span + 1e-4, gap.stop - gap.start, middle + 0.05, levels[0] - middle + 0.02])
        return float(np.exp(log_scale + logs @ exponents))


class Gauge:
    """Watches what one scheduler is given, so any guidance will do. Only `read` waits for the device."""

    def __init__(self, loop: Loop, samples: int) -> None:
        self._loop = loop
        self._samples = samples
        self._gaps: list[Gap] = []
        self._jumps: list[Tensor] = []  # of the gaps that were mended
        self._start = 0  # of the open gap
        self._last: tuple[Step, Tensor] | None = None  # with its velocity

    def observe(self, index: int, is_computed: bool, is_restart: bool, latents: Tensor, output: Tensor) -> None:
        if latents.shape != output.shape or latents.numel() % self._samples:  # the batch has changed
            return
        step = self._loop.steps[index]
        of_latents, of_velocity = self._loop.output_mix(step)
        velocity = self._points(output) / of_velocity
        if of_latents:
            scale = self._loop.latent_scale(step.noise_level)
            velocity.add_(self._points(latents), alpha=-scale * of_latents / of_velocity)
        if is_computed and self._last:
            is_mended = not is_restart and self._last[1].shape == velocity.shape
            self._gaps.append(Gap(self._start, index, is_mended))
            if is_mended:
                self._jumps.append(torch.linalg.vector_norm(velocity - self._last[1], dim=1))
        if is_computed:
            self._start = index
        self._last = step, velocity

    def read(self) -> Reading:
        """Returns the reading so far. A gap that is still open counts as far as it has come."""
        assert self._last
        step, velocity = self._last
        gaps = list(self._gaps)
        if step.place > self._start:
            gaps.append(Gap(self._start, step.place + 1, False))
        jumps = np.ones((self._samples, len(gaps)))
        if self._jumps:
            squares = np.square(torch.stack(self._jumps, 1).tolist())
            jumps[:, [gap.is_mended for gap in gaps]] = squares / velocity.shape[1]
        return Reading(self._loop, tuple(gaps), jumps)

    def _points(self, tensor: Tensor) -> Tensor:
        rows = tensor.detach().reshape(self._samples, -1)
        return rows[:, :: rows.shape[1] // POINTS | 1].float()  # an odd stride visits every channel
