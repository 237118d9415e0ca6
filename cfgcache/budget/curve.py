"""The default rule's arithmetic: one Gaussian-process curve through a branch's computed outputs.

Stock's velocities (noise - clean) are taken for a draw from the process. An output, the latents and their error are
then each a weighted sum of independent unit normals, and are held here as vectors of those weights. So a dot product
is a covariance, and the best estimate is a least-squares fit. All of it is a few numbers on the host.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .schedule import Loop, Step

OFFSET = 4.5  # of the velocities, which leaves their mean to the data
RATE, ROUGHNESS = 0.82, 0.2  # of the slope on the clock: how soon it forgets, and its share that has corners
MAX_LEVERAGE = 200  # some schedules end on a step of size 0, or nearly


class Prior(NamedTuple):
    """What is expected of a model. Each pair holds at noise levels 0 and 1."""

    haste: float  # the clock runs at `(the levels gone by + delay) ** -haste`, while the layout is settled
    delay: float
    jitter: float  # of one step's output about the curve
    pull: tuple[float, float]  # an output answers an error in its latents with this, over the noise level
    scatter: tuple[float, float]  # and with this much that cannot be foreseen


# Guidance pulls stray latents back hard. With no condition, they drift further apart.
CONDITIONED = Prior(haste=1.9, delay=0.045, jitter=0.014, pull=(0.28, 1.9), scatter=(0.64, 4.1))
UNCONDITIONED = Prior(haste=1.27, delay=0.0034, jitter=0.007, pull=(-0.14, -0.62), scatter=(0.29, 1.9))


class Curve:
    """From the first predicted step on. It is told of each step, and gives the weights of the kept outputs."""

    def __init__(self, loop: Loop, computed: Sequence[Step]) -> None:
        """Until now, every step was computed."""
        self._prediction, self._prior = loop.prediction, CONDITIONED if loop.conditioned else UNCONDITIONED
        self._response = _euler(loop.steps) if loop.response is None else loop.response
        self._velocities = _velocities(loop.steps, self._prior)
        self._misses = np.zeros_like(self._velocities)  # the velocities that the scheduler was given, less stock's
        self._outputs: dict[int, np.ndarray] = {}
        for step in computed:
            self.observe(step)

    def observe(self, step: Step) -> None:
        """The denoiser has run, on latents that have strayed."""
        level, (pull, last_pull), (scatter, last_scatter) = step.noise_level, self._prior.pull, self._prior.scatter
        error = self._error(step.place)
        change = (pull + level * (last_pull - pull)) / max(level, 0.02) * error
        change[-1 - step.place] += scatter * (last_scatter / scatter) ** level * math.sqrt(error @ error)
        self._outputs[step.place] = self._output(step, change)

    def advance(self, step: Step, kept: Sequence[Step], goals: list[int]) -> list[float]:
        """The weights, which sum to 1, of this step's output. It aims at stock's latents before those later steps."""
        self._outputs = {each.place: self._outputs[each.place] for each in kept}
        effects, earlier = self._response[goals, step.place], self._response[goals, : step.place]
        damping = np.square(earlier[:, -4:] / MAX_LEVERAGE).sum() + 1e-18
        mend = -(effects @ earlier) @ self._misses[: step.place] / max(effects @ effects, damping)
        outputs = np.array([*self._outputs.values()])
        wanted, changes = self._output(step, mend) - outputs[-1], outputs[:-1] - outputs[-1]
        weights = np.linalg.solve(changes @ changes.T, changes @ wanted)
        self._misses[step.place] = (
            mend + (weights @ changes - wanted) / output_mix(self._prediction, step.noise_level)[1]
        )
        return [*weights.tolist(), 1 - float(weights.sum())]

    def _error(self, place: int) -> np.ndarray:
        """Of the latents before this step."""
        return self._response[place, :place] @ self._misses[:place]

    def _output(self, step: Step, change: np.ndarray) -> np.ndarray:
        """That gives stock's velocity, plus a change, at our latents."""
        (of_latents, of_velocity), place = output_mix(self._prediction, step.noise_level), step.place
        output = of_velocity * (self._velocities[place] + change)
        if of_latents:
            output += self._response[place, :place] @ self._velocities[:place] * of_latents
            output += self._error(place) * of_latents
            output[len(self._misses)] += of_latents
        return output


def output_mix(prediction: str | None, level: float) -> tuple[float, float]:
    """An output's share of the velocity is second. First is that of the latents, as (1 - level) clean + level noise."""
    if prediction == "epsilon":
        return 1, max(1 - level, 1e-3)
    if prediction == "sample":
        return 1, -max(level, 1e-3)
    norm = math.hypot(level, 1 - level)
    return ((1 - 2 * level) / norm, norm) if prediction == "v_prediction" else (0, 1)


def _euler(steps: tuple[Step, ...]) -> np.ndarray:
    return -np.tri(len(steps) + 1, len(steps), -1) * [step.size for step in steps]


@functools.lru_cache(maxsize=4)
def _velocities(steps: tuple[Step, ...], prior: Prior) -> np.ndarray:
    """Stock's. The normals are the curve's, then one for the first latents, then one for each output's scatter."""
    levels = np.array([step.noise_level for step in steps])
    length, middles = len(steps), (levels[1:] + levels[:-1]) / 2
    ticks = -np.diff(levels) / (middles + 0.037) / (levels[0] - middles + prior.delay) ** prior.haste
    clock = RATE * (ticks.cumsum() - ticks / 2)
    distance = np.abs(clock[:, None] - clock)
    changes = (1 + (1 - ROUGHNESS) * distance) * np.exp(-distance) * ticks[:, None] * ticks  # Matern 3/2 and 1/2
    covariance = np.pad(changes.cumsum(0).cumsum(1), (1, 0)) + OFFSET**2 + prior.jitter**2 * np.eye(length)
    return np.pad(np.linalg.cholesky(covariance), ((0, 0), (0, 1 + length)))
