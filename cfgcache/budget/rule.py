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

    def __init__(self, loop: Loop, passes: str, is_fixed: bool = True) -> None:
        """Calls share their weights if the passes are fixed. Steered ones would fill that store without end."""
        super().__init__(passes)
        self.loop, self._own_weights = loop, None if is_fixed else dict[Any, Known]()
        if loop.noisy:
            self.memory = self.needs

    def predict(self, history: History, step: Step) -> Values:
        if self.loop.noisy:
            return super().predict(history, step)
        if not history.notes:
            computed = tuple(each for each, _ in history.computed)
            history.notes = _Course(self.loop, computed, self._known(computed))
        return history.notes.follow(step, history.computed, self.passes)

    def correct(self, history: History, step: Step, values: Values) -> Values:
        return history.notes.follow(step, [*history.computed, (step, values)], self.passes) if history.notes else values

    def _known(self, computed: tuple[Step, ...]) -> Known:
        if self._own_weights is not None:
            return self._own_weights.setdefault(computed, {})
        response = None if self.loop.response is None else self.loop.response.tobytes()
        return _shared_weights(self.loop, self.passes, computed, response)


class _Course:
    """One branch's way along the curve. It works out only the weights that no other branch or call has."""

    def __init__(self, loop: Loop, computed: tuple[Step, ...], known: Known) -> None:
        self._loop, self._computed, self._known = loop, computed, known
        self._untold: list[tuple[Step, tuple[Step, ...], str]] = []  # to the curve

    def follow(self, step: Step, computed: list[tuple[Step, Values]], passes: str) -> Values:
        kept, (first, *others) = zip(*computed, strict=True)
        self._untold.append(key := (step, kept, passes))
        (weight, *weights), self._known = self._known.get(key) or self._known.setdefault(key, (self._work_out(), {}))
        totals = [value * weight for value in first]
        for weight, values in zip(weights, others, strict=True):
            for total, value in zip(totals, values, strict=True):
                total.add_(value, alpha=weight)
        return totals

    @functools.cached_property
    def _curve(self) -> Curve:
        return Curve(self._loop, self._computed)

    def _work_out(self) -> list[float]:
        untold, self._untold = self._untold, []
        for step, kept, passes in untold:
            if kept[-1] == step:
                self._curve.observe(step)
            ahead = (place for place in range(step.place + 1, len(passes) + 1) if not passes.startswith(SKIPPED, place))
            weights = self._curve.advance(step, kept, list(islice(ahead, GOALS)))
        return weights


@functools.lru_cache(maxsize=64)
def _shared_weights(loop: Loop, passes: str, computed: tuple[Step, ...], response: bytes | None) -> Known:
    return {}
