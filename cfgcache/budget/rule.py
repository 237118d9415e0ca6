"""The default policy. Its weights come from the schedule alone, so no sample of a batch affects another."""

import bisect
import functools
from typing import Any

from .curve import Curve
from .policy import History, Policy, Values
from .schedule import Loop, Step, segments

GOALS = 2  # computed steps ahead. To aim at the next alone can set a multistep solver swinging.

Known = dict[Any, Any]  # a tree, in which each step so far leads to the next one's weights


class Rule(Policy):
    """Each step returns the mix of the last computed outputs that keeps the latents nearest to stock's.

        computed:   a       b               c
        predicted:              .   .   .       along the curve through a and b
        c bends the curve, and its step carries what that changes in the steps before it

    Fresh noise cannot be extrapolated, so for a noisy sampler it holds the estimate of the clean image.
    """

    needs, memory = 2, 4

    def __init__(self, loop: Loop, passes: str) -> None:
        super().__init__(passes)
        self.loop = loop
        if loop.noisy:
            self.memory = self.needs

    def predict(self, history: History, step: Step) -> Values:
        if self.loop.noisy:
            return super().predict(history, step)
        history.notes = history.notes or _Course(self.loop, self.passes, tuple(each for each, _ in history.computed))
        return history.notes.follow(step, history.computed)

    def correct(self, history: History, step: Step, values: Values) -> Values:
        return history.notes.follow(step, [*history.computed, (step, values)]) if history.notes else values


class _Course:
    """One branch's way along the curve. It works out only the weights that no other branch or call has."""

    def __init__(self, loop: Loop, passes: str, computed: tuple[Step, ...]) -> None:
        self._loop, self._passes, self._computed = loop, passes, computed
        self._known = _known(loop, passes, computed, None if loop.response is None else loop.response.tobytes())
        self._untold: list[tuple[Step, tuple[Step, ...]]] = []  # to the curve

    def follow(self, step: Step, computed: list[tuple[Step, Values]]) -> Values:
        kept, (first, *others) = zip(*computed, strict=True)
        self._untold.append(key := (step, kept))
        (weight, *weights), self._known = self._known.get(key) or self._known.setdefault(key, (self._work_out(), {}))
        totals = [value * weight for value in first]
        for weight, values in zip(weights, others, strict=True):
            for total, value in zip(totals, values, strict=True):
                total.add_(value, alpha=weight)
        return totals

    @functools.cached_property
    def _curve(self) -> tuple[Curve, list[int]]:
        return Curve(self._loop, self._computed), [segment.stop for segment in segments(self._passes)]

    def _work_out(self) -> list[float]:
        (curve, goals), untold, self._untold = self._curve, self._untold, []
        for step, kept in untold:
            if kept[-1] == step:
                curve.observe(step)
            ahead = bisect.bisect(goals, step.place)
            weights = curve.advance(step, kept, goals[ahead : ahead + GOALS])
        return weights


@functools.lru_cache(maxsize=64)
def _known(loop: Loop, passes: str, computed: tuple[Step, ...], response: bytes | None) -> Known:
    return {}
