"""The default policy. Its weights come from the schedule alone, so no sample of a batch affects another."""

import functools
from itertools import islice
from typing import Any

from .curve import Curve
from .policy import History, Policy, Values
from .schedule import SKIPPED, Loop, Step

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
        if not history.notes:
            computed = [each for each, _ in history.computed]
            history.notes = [self._course(loop, computed) for loop in (self.loop, self.loop.second) if loop]
        return self._follow(history.notes, step, history.computed)

    def correct(self, history: History, step: Step, values: Values) -> Values:
        return self._follow(history.notes, step, [*history.computed, (step, values)]) if history.notes else values

    def _follow(self, courses: list["_Course"], step: Step, computed: list[tuple[Step, Values]]) -> Values:
        kept, outputs = zip(*computed, strict=True)
        mixes, totals = [course.follow(step, kept, self.passes) for course in courses], []
        for stream, (first, *others) in enumerate(zip(*outputs, strict=True)):
            weight, *weights = mixes[-1 if stream == 1 else 0]
            totals.append(first * weight)
            for weight, value in zip(weights, others, strict=True):
                totals[-1].add_(value, alpha=weight)
        return totals

    def _course(self, loop: Loop, steps: list[Step]) -> "_Course":
        computed = tuple(loop.steps[step.place] for step in steps)
        response = None if loop.response is None else loop.response.tobytes()
        return _Course(loop, computed, _shared_weights(loop, self.passes, computed, response))


class _Course:
    """One stream's way along the curve. It works out only the weights that no other branch or call has."""

    def __init__(self, loop: Loop, computed: tuple[Step, ...], known: Known) -> None:
        self._loop, self._computed, self._known = loop, computed, known
        self._untold: list[tuple[Step, tuple[Step, ...], str]] = []  # to the curve

    def follow(self, step: Step, kept: tuple[Step, ...], passes: str) -> list[float]:
        """The weights of the kept outputs."""
        self._untold.append(key := (step, kept, passes))
        weights, self._known = self._known.get(key) or self._known.setdefault(key, (self._work_out(), {}))
        return weights

    @functools.cached_property
    def _curve(self) -> Curve:
        return Curve(self._loop, self._computed)

    def _work_out(self) -> list[float]:
        untold, self._untold = self._untold, []
        for given, others, passes in untold:
            step, *kept = (self._loop.steps[each.place] for each in (given, *others))  # on this stream's noise levels
            if kept[-1] == step:
                self._curve.observe(step)
            ahead = (place for place in range(step.place + 1, len(passes) + 1) if not passes.startswith(SKIPPED, place))
            weights = self._curve.advance(step, kept, list(islice(ahead, GOALS)))
        return weights


@functools.lru_cache(maxsize=64)
def _shared_weights(loop: Loop, passes: str, computed: tuple[Step, ...], response: bytes | None) -> Known:
    return {}
