"""Three papers' methods as policies. Each is our reading of its description, applied to the denoiser's output."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from cfgcache.budget import History, Loop, Policy, Step
from cfgcache.budget.placement import computed_steps
from cfgcache.budget.policy import Values
from cfgcache.budget.schedule import as_passes

OURS = "cfgcache's"
BAND_EDGES = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)  # of the highest frequency


def schedule(loop: Loop, count: int, warmup: int | str, ends_computed: bool) -> str:
    """Spectrum's and SpecKCast's: a warm-up, and then gaps that grow evenly. Either may borrow ours instead."""
    length = len(loop.steps)
    if isinstance(warmup, str):
        return as_passes(computed_steps(loop, count), length)
    growth = np.arange(1, count - warmup + 2 - ends_computed)
    gaps = 1 + growth * (length - count) / growth.sum()
    return as_passes({*range(warmup), *(warmup - 1 + gaps.cumsum().round().astype(int)).tolist()}, length)


class Spectrum(Policy):
    """A ridge fit of Chebyshev polynomials to every computed output, blended with a line (arXiv 2603.01623)."""

    def __init__(self, passes: str, degree: int, ridge: float, blend: float) -> None:
        super().__init__(passes)
        self.memory, self._ridge, self._blend = len(passes), ridge, blend
        self._basis = np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, len(passes)), degree)

    def predict(self, history: History, step: Step) -> Values:
        places = [each.place for each, _ in history.computed]
        if len(places) < 2:
            return super().predict(history, step)
        known, reach = self._basis[places], (step.place - places[-1]) / (places[-1] - places[-2])
        fit = np.linalg.solve(known.T @ known + self._ridge * np.eye(known.shape[1]), known.T)
        weights = self._blend * self._basis[step.place] @ fit
        weights[-2:] += (1 - self._blend) * np.array([-reach, 1 + reach])
        return [sum(weight * values[0] for weight, (_, values) in zip(weights.tolist(), history.computed, strict=True))]


class MeanCache(Policy):
    """Crosses each gap at an estimate of its average velocity, on a calibrated schedule (arXiv 2601.19961).

    The velocity's derivative along the path comes from the average over the last gap or two. The gaps, and that span
    for each, are the shortest path through the errors on stock's velocities, raised to a power to suppress peaks.
    `trust` is our addition: it damps the derivative, which otherwise feeds on its own errors across long gaps.
    """

    def __init__(self, loop: Loop, count: int, products: np.ndarray, power: float, trust: float) -> None:
        """`products` is the Gram matrix of stock's velocities."""
        self._steps, self._trust, length = loop.steps, trust, len(loop.steps)

        @functools.cache
        def error(start: int, stop: int, span: int) -> float:
            miss = self._average(range(start, stop)) - self._weights(start, stop, span)
            return max(miss @ products @ miss, 0) ** (power / 2)

        paths: dict[int, tuple[float, list[tuple[int, int, int]]]] = {0: (0, [])}  # each gap's start, stop and span
        for _ in range(count):
            paths = {
                stop: min(
                    (cost + error(start, stop, span), [*path, (start, stop, span)])
                    for start, (cost, path) in paths.items()
                    for span in (0, *(start - gap[0] for gap in path[-2:]))
                    if start < stop
                )
                for stop in range(min(paths) + 1, length + 1)
            }
        self._gaps = {start: (stop, span) for start, stop, span in paths[length][1]}
        super().__init__(as_passes(self._gaps, length))

    def correct(self, history: History, step: Step, values: Values) -> Values:
        given = history.notes = history.notes or {0: history.computed[0][1][0]} if history.computed else {}
        given[step.place] = values[0]
        stop, span = self._gaps[step.place]
        weights = self._weights(step.place, stop, span).tolist()
        average = sum(weights[place] * velocity for place, velocity in given.items() if weights[place])
        given |= dict.fromkeys(range(step.place, stop), average)
        return [average]

    def predict(self, history: History, step: Step) -> Values:
        history.notes = history.notes or dict.fromkeys(range(self._gaps[0][0]), history.computed[0][1][0])
        return [history.notes[step.place].clone()]

    def _average(self, places: range) -> np.ndarray:
        sizes = np.array([step.size if step.place in places else 0 for step in self._steps])
        return sizes / sizes.sum()

    def _weights(self, start: int, stop: int, span: int) -> np.ndarray:
        """Of each step's velocity, in the estimate."""
        now, levels = self._average(range(start, start + 1)), [step.noise_level for step in self._steps]
        if not span:
            return now
        past, ahead = self._average(range(start - span, start)), self._average(range(start, stop))
        return now + self._trust * (now - past) * ((ahead - now) @ levels) / ((now - past) @ levels)


class SpecKCast(Policy):
    """A Kalman filter with a damped trend for each DCT band of the output, on its own clock (arXiv 2610.26837).

    Its steps are fixed beforehand, where the paper can also place them by a running risk.
    """

    def __init__(
        self, loop: Loop, passes: str, clean: Tensor, grids: Sequence[Callable[[Tensor], Tensor]], fading: float
    ) -> None:
        """`clean` has finished latents as grids, for the bands' powers. `grids` turn an output into one, and back."""
        super().__init__(passes)
        side, self._grids, self._fading = clean.shape[-1], grids, fading
        places = torch.arange(side)
        self._dct = torch.cos(math.pi * places[:, None] * (places + 0.5) / side)
        self._dct /= self._dct.norm(dim=1, keepdim=True)
        bands = torch.bucketize(torch.hypot(places[:, None] / side, places / side) / 2**0.5, torch.tensor(BAND_EDGES))
        energy = (self._dct @ clean @ self._dct.T).square().mean((0, 1))
        power = (bands.flatten().bincount(energy.flatten()) / bands.flatten().bincount())[bands]
        levels = torch.tensor([step.noise_level for step in loop.steps]).clamp(1e-4, 1 - 1e-4)
        clock = torch.sigmoid(power.log() / 2 - levels.logit()[:, None, None])
        self._ticks = 2 * clock.diff(dim=0) / (clock[-1] - clock[0])  # [steps - 1, side, side]

    def predict(self, history: History, step: Step) -> Values:
        return [self._grids[1](self._dct.T @ self._advance(history, step)[0] @ self._dct)]

    def correct(self, history: History, step: Step, values: Values) -> Values:
        value, trend, (of_value, of_both, of_trend) = self._advance(history, step)
        seen, gain = self._spectrum(values), of_both / of_value.clamp(min=1e-30)
        history.notes = seen, trend + gain * (seen - value), (0, 0, of_trend - gain * of_both)
        return values

    def _advance(self, history: History, step: Step) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        value, trend, (of_value, of_both, of_trend) = history.notes or (
            self._spectrum(history.computed[0][1]),
            0,
            (0, 0, 100),
        )
        tick = self._ticks[step.place - 1]
        kept = torch.exp(-tick / self._fading)
        variances = (
            of_value + 2 * tick * of_both + tick**2 * of_trend + tick**3 / 3,
            kept * (of_both + tick * of_trend) + tick**2 / 2,
            kept**2 * of_trend + tick,
        )
        history.notes = value + tick * trend, kept * trend, variances
        return history.notes

    def _spectrum(self, values: Values) -> Tensor:
        return self._dct @ self._grids[0](values[0]) @ self._dct.T
