"""Forecasts a call's PSNR from audits at other step counts and nearby settings, by Gaussian-process regression.

    PSNR = level + slope * fineness + trends along the setting + a smooth remainder + the image's own luck

    fineness = -log10(1 / computed - 1 / steps)      that is, of how much longer a stride is than stock's

Only the audits set the level. The prior holds the usual slopes and scatter, with wide doubts, and audits overrule it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..budget.entry import GUIDANCE
from .record import Call

SLACK = 1.0  # dB under its target that an image may be, and still count as having reached it
# Nine in ten lie above -1.28 standard deviations. The rest covers the luck of the few images that were audited.
MARGIN = 1.4

# The figures are in dB. They come from two small models that are in no test or benchmark of this project.
SCATTER, SCATTER_WEIGHT = 6.5, 4  # among images, and how many audited images that guess counts for
SLOPE, SLOPE_DOUBT = 25.0, 8.0
NOISY_SLOPE, NOISY_SLOPE_DOUBT = 11.0, 4.0
GUIDANCE_TREND, TREND_DOUBT = -4.5, 2.5  # for each unit of `Call.coordinates`
REMAINDER = 2.5  # the size of the smooth remainder
REMAINDER_LENGTH = 0.5  # the change of fineness over which it stays alike
LEVEL_DOUBT = 300.0


class Trial(NamedTuple):
    call: Call
    computed: int


class Forecast(NamedTuple):
    """Each array has a figure for each trial."""

    mean: np.ndarray
    doubt: np.ndarray  # the standard error of the mean
    scatter: float  # the standard deviation among images

    @property
    def reached(self) -> np.ndarray:
        """Returns the highest target that nine images in ten will reach."""
        return self.mean - MARGIN * np.hypot(self.doubt, self.scatter) + SLACK

    @property
    def conceivable(self) -> np.ndarray:
        """Returns what `reached` could rise to, if further audits turn out well."""
        return self.mean + self.doubt - MARGIN * self.scatter + SLACK


def forecast(measured: Sequence[tuple[Trial, float]], call: Call, counts: Sequence[int]) -> Forecast:
    """Returns the forecast for this call at each count of computed steps. `measured` has at least one image's PSNR."""
    known = len(measured)
    prior, covariance = _prior([*(trial for trial, _ in measured), *(Trial(call, count) for count in counts)])
    surprises = np.array([psnr for _, psnr in measured]) - prior[:known]
    among_known = covariance[:known, :known] + SCATTER**2 * np.eye(known)
    cross = covariance[:known, known:]
    weights = np.linalg.solve(among_known, surprises)
    variance = covariance.diagonal()[known:] - (cross * np.linalg.solve(among_known, cross)).sum(0)
    # One factor scales all the variances. It grows or shrinks with how well the audits agree.
    factor = (SCATTER_WEIGHT + surprises @ weights) / (SCATTER_WEIGHT + known - 1)
    return Forecast(prior[known:] + weights @ cross, np.sqrt(factor * variance.clip(0)), SCATTER * math.sqrt(factor))


def reached_by(psnr: Sequence[float]) -> float:
    """Returns the highest target that nine images in ten will reach, if these few were drawn in the same way."""
    values = np.array(psnr)
    count = len(psnr)
    variance = (SCATTER_WEIGHT * SCATTER**2 + count * values.var()) / (SCATTER_WEIGHT + count - 1)
    return float(Forecast(values.mean(), np.sqrt(variance / count), math.sqrt(variance)).reached)


def _prior(trials: Sequence[Trial]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean and the covariance of the trials' typical PSNR, before any audit."""
    fineness = np.array([-math.log10(1 / computed - 1 / call.steps) for call, computed in trials])
    places = [call.coordinates() for call, _ in trials]
    names = sorted(set().union(*places))
    settings = np.array([[place.get(name, 0) for name in names] for place in places])
    fineness = fineness - fineness[0]
    settings = settings - settings[0]

    slope, slope_doubt = (NOISY_SLOPE, NOISY_SLOPE_DOUBT) if trials[0].call.noisy else (SLOPE, SLOPE_DOUBT)
    trends = np.array([GUIDANCE_TREND if GUIDANCE.fullmatch(name) else 0 for name in names])
    linear = np.column_stack([np.full(len(trials), LEVEL_DOUBT), slope_doubt * fineness, TREND_DOUBT * settings])
    points = np.column_stack([fineness / REMAINDER_LENGTH, settings])
    lengths = np.square(points).sum(1)
    distances = lengths[:, None] + lengths - 2 * points @ points.T  # squared
    return slope * fineness + settings @ trends, linear @ linear.T + REMAINDER**2 * np.exp(-distances / 2)
