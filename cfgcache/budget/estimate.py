"""A call's estimate of its own error, from what its predictions missed.

A gap is a computed step and the predicted ones after it. The computed step that ends it makes the velocity jump, by
what they missed. That jump, over the usual one for such a gap, is the gap's roughness. A sample's squared error is
then the sum, over its gaps, of the usual error times the roughness. Gaps that are yet to come take the trend.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .psnr import MAX_PSNR
from .schedule import Loop


class PowerLaw(NamedTuple):
    """A mean square, as a function of a gap."""

    log_scale: float
    span: float  # the exponents: of the noise levels that it covers,
    steps: float  # of its steps,
    level: float  # of the noise level in its middle,
    elapsed: float  # and of the levels gone by


class Usual(NamedTuple):
    jump: PowerLaw  # of the velocity
    error: PowerLaw  # of the final latents
    power: float  # of the roughness, in the error
    first: float  # dB more in the first gap, which has no slope to follow
    unmended: float  # and where no later output corrects the gap


SMOOTH = Usual(PowerLaw(-5.54, 1.99, 0.95, -3.72, -4.11), PowerLaw(-7.23, 4.91, 0.07, -2.81, -4.45), 1, 4.9, 8.5)
NOISY = Usual(PowerLaw(1.41, 0.71, 0, -0.1, -0.65), PowerLaw(1.28, 2.7, 0, 2.42, -1.3), 1.5, 0, 0)
SECOND_ORDER = 6.2  # dB more error, where a solver takes two steps at each noise level
MULTISTEP = 3.0  # and where its step reads earlier outputs
SOLVER_MARGIN = 4.0  # dB more against a target's aim with either, since more images then stray
LOOP_ROUNDING, DECODER_ROUNDING = 0.3, 0.06  # squared errors, over the dtype's squared epsilon
ROUNDING_WEIGHT = 0.3  # against an aim: rounding varies little among images, so it needs 5 dB less margin
CAUTION = 6.0  # dB of roughness to expect at the start, since no later step makes up for a gap that was too wide
TREND_MEMORY, TREND_DOUBT = 0.25, 0.5  # in noise levels: how long a gap counts, and what the start counts for


class Gap(NamedTuple):
    start: int
    stop: int
    is_mended: bool  # and its jump tells its roughness. Not at the end, nor before a restart.


@dataclass(frozen=True)
class Reading:
    """What one scheduler's loop has shown so far. Arrays have a row for each sample."""

    loop: Loop
    gaps: tuple[Gap, ...]
    jumps: np.ndarray  # a mean square for each gap
    gain: np.ndarray  # from the latents' squared error to the output's, over its squared peak
    is_decoded: bool
    dtype: torch.dtype  # the narrowest in the loop

    @functools.cached_property
    def roughness(self) -> np.ndarray:
        """In dB, for each gap. One that was not mended has the trend before it."""
        usual = _usual(self.loop).jumps[[gap.start for gap in self.gaps], [gap.stop for gap in self.gaps]]
        found = 10 * np.log10(np.nan_to_num(self.jumps, nan=1e20).clip(1e-20, 1e20) / usual)
        for place in (place for place, gap in enumerate(self.gaps) if not gap.is_mended):
            found[:, place] = self.average(found[:, :place])
        return found

    def average(self, by_gap: np.ndarray, memory: float = TREND_MEMORY, before: float = 0) -> np.ndarray:
        """Over the first gaps, of which the wide and the late count most, and over a value from before the loop."""
        gaps, elapsed = self.gaps[: by_gap.shape[1]], _usual(self.loop).elapsed
        spans = [TREND_DOUBT, *((elapsed[gap.stop] - elapsed[gap.start]) * gap.is_mended for gap in gaps)]
        weights = spans * np.exp(elapsed[[0, *(gap.stop for gap in gaps)]] / memory)
        return (before * weights[0] + by_gap @ weights[1:]) / weights.sum()

    @property
    def rounding(self) -> np.ndarray:
        """The output's squared error once any step is predicted, since all later roundings then differ."""
        return (LOOP_ROUNDING * self.gain + DECODER_ROUNDING * self.is_decoded) * torch.finfo(self.dtype).eps ** 2

    @property
    def has_predicted(self) -> bool:
        return any(gap.stop > gap.start + 1 for gap in self.gaps)

    @property
    def error(self) -> np.ndarray:
        """The squared error of the final output that the gaps so far will leave."""
        return self.missed + self.rounding * self.has_predicted

    @functools.cached_property
    def missed(self) -> np.ndarray:
        """The part of `error` that is not rounding."""
        law, usual, length = _law(self.loop), _usual(self.loop).errors, len(self.loop.steps)
        before_restart = [not gap.is_mended and gap.stop < length for gap in self.gaps]
        decibels = law.power * self.roughness + law.unmended * np.array(before_restart)
        total = 10 ** (decibels / 10) @ np.array([usual[gap.start, gap.stop] for gap in self.gaps])
        return self._gain_of_misses * total

    @property
    def committed(self) -> np.ndarray:
        """What counts against a target's aim, if any step is or will be predicted."""
        return self._margin * self.missed + ROUNDING_WEIGHT * self.rounding

    @property
    def outlook(self) -> np.ndarray:
        """What will count against a target's aim, for each unit of `usual_errors` that is yet to come."""
        trend = _law(self.loop).power * self.average(self.roughness, before=CAUTION)
        return self._margin * self._gain_of_misses * 10 ** (trend / 10)

    @property
    def _gain_of_misses(self) -> np.ndarray:
        return self.gain * 10 ** (MULTISTEP * (self.loop.response is not None and not self.loop.is_second_order) / 10)

    @property
    def _margin(self) -> float:
        return 10 ** (SOLVER_MARGIN * (self.loop.response is not None) / 10)

    def psnr(self) -> np.ndarray:
        if not self.has_predicted:
            return np.full(len(self.gain), MAX_PSNR)
        return np.nan_to_num(-10 * np.log10(self.error.clip(1e-30)), nan=0).clip(0, MAX_PSNR)


def usual_errors(loop: Loop) -> np.ndarray:
    """[i, k] is the final latents' squared error from computing step i and predicting all before k."""
    return _usual(loop).errors


class _Tables(NamedTuple):
    elapsed: np.ndarray  # noise levels, before each step and after the last
    jumps: np.ndarray
    errors: np.ndarray


def _law(loop: Loop) -> Usual:
    return NOISY if loop.noisy else SMOOTH


@functools.lru_cache(maxsize=8)
def _usual(loop: Loop) -> _Tables:
    law, levels = _law(loop), np.array(loop.levels)
    elapsed, places = np.cumsum([0, *(step.size for step in loop.steps)]), np.arange(len(levels))
    span, steps, middle = elapsed - elapsed[:, None], places - places[:, None], (levels + levels[:, None]) / 2
    logs = np.log([span.clip(0) + 1e-4, steps.clip(1), middle + 0.05, levels[0] - middle + 0.02])
    jumps, errors = (np.exp(scale + np.tensordot(exponents, logs, 1)) for scale, *exponents in (law.jump, law.error))
    errors *= (steps > 1) * 10 ** ((SECOND_ORDER * loop.is_second_order + law.unmended * (places == places[-1])) / 10)
    errors[0] *= 10 ** (law.first / 10)
    return _Tables(elapsed, jumps, errors)
