"""The default rule's arithmetic: one Gaussian-process curve through a branch's computed outputs.

Stock's velocities (noise - clean) are taken for a draw from the process. An output, the latents and their error are
then each a weighted sum of independent unit normals, and are held here as vectors of those weights. So a dot product
is a covariance, and the best estimate is a least-squares fit. All of it is a few numbers on the host.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from .constants import Prior
from .schedule import MAX_LEVERAGE, Loop, Step

OFFSET = 4.5  # of the velocities, which leaves their mean to the data


class Curve:
    """It is told of each step from the first predicted one on, and gives the weights of the kept outputs."""

    def __init__(self, loop: Loop, prior: Prior, computed: Sequence[Step]) -> None:
        """Every step so far has been computed."""
        self._loop = loop
        self._prior = prior
        self._response = _euler(loop.steps) if loop.response is None else loop.response
        self._velocities = _velocities(loop.steps, self._prior)
        self._misses = np.zeros_like(self._velocities)  # the velocities that the scheduler was given, less stock's
        self._outputs: dict[int, np.ndarray] = {}
        for step in computed:
            self.observe(step)

    def observe(self, step: Step) -> None:
        """Takes note that the denoiser has run, on latents that have strayed."""
        level = step.noise_level
        prior = self._prior
        pull = prior.clean_pull + level * (prior.noisy_pull - prior.clean_pull)
        scatter = prior.clean_scatter * (prior.noisy_scatter / prior.clean_scatter) ** level
        error = self._error(step.place)
        change = pull / max(level, 0.02) * error
        change[-1 - step.place] += scatter * math.sqrt(error @ error)
        self._outputs[step.place] = self._output(step, change)

    def advance(self, step: Step, kept: Sequence[Step], goals: list[int]) -> list[float]:
        """Returns the weights of this step's output, which sum to 1. They aim at stock's latents before the goals."""
        self._outputs = {each.place: self._outputs[each.place] for each in kept}
        effects = self._response[goals, step.place]
        earlier = self._response[goals, : step.place]
        damping = np.square(earlier[:, -4:] / MAX_LEVERAGE).sum() + 1e-18
        mend = -(effects @ earlier) @ self._misses[: step.place] / max(effects @ effects, damping)
        outputs = np.array([*self._outputs.values()])
        wanted = self._output(step, mend) - outputs[-1]
        changes = outputs[:-1] - outputs[-1]
        weights = np.linalg.solve(changes @ changes.T, changes @ wanted)
        of_velocity = self._loop.output_mix(step)[1]
        self._misses[step.place] = mend + (weights @ changes - wanted) / of_velocity
        return [*weights.tolist(), 1 - float(weights.sum())]

    def _error(self, place: int) -> np.ndarray:
        """Returns the error of the latents before this step."""
        return self._response[place, :place] @ self._misses[:place]

    def _output(self, step: Step, change: np.ndarray) -> np.ndarray:
        """Returns the output that gives stock's velocity, plus a change, at our latents."""
        of_latents, of_velocity = self._loop.output_mix(step)
        place = step.place
        output = of_velocity * (self._velocities[place] + change)
        if of_latents:
            output += self._response[place, :place] @ self._velocities[:place] * of_latents
            output += self._error(place) * of_latents
            output[len(self._misses)] += of_latents
        return output


def _euler(steps: tuple[Step, ...]) -> np.ndarray:
    return -np.tri(len(steps) + 1, len(steps), -1) * [step.size for step in steps]


@functools.lru_cache(maxsize=4)
def _velocities(steps: tuple[Step, ...], prior: Prior) -> np.ndarray:
    """Returns stock's velocities. The normals are the curve's, the first latents' one, and each output's scatter."""
    levels = np.array([step.noise_level for step in steps])
    length = len(steps)
    middles = (levels[1:] + levels[:-1]) / 2
    ticks = -np.diff(levels) / (middles + 0.037) / (levels[0] - middles + prior.delay) ** prior.haste
    clock = prior.rate * (ticks.cumsum() - ticks / 2)
    distance = np.abs(clock[:, None] - clock)
    changes = (1 + (1 - prior.roughness) * distance) * np.exp(-distance) * ticks[:, None] * ticks  # Matern 3/2 and 1/2
    covariance = np.pad(changes.cumsum(0).cumsum(1), (1, 0)) + OFFSET**2 + prior.jitter**2 * np.eye(length)
    return np.pad(np.linalg.cholesky(covariance), ((0, 0), (0, 1 + length)))
