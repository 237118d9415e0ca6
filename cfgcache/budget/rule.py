"""The default rule. Its weights come from the schedule alone, so no sample of a batch affects another."""

import functools
from itertools import islice
from typing import Any

from .constants import Prior, smooth_constants
from .curve import Curve
from .policy import History, Policy, Values
from .schedule import CONDITIONAL, SKIPPED, Loop, Step
from .windows import Windows

GOALS = 2  # computed steps ahead. To aim at the next alone can set a multistep solver swinging.

Known = dict[Any, Any]  # a tree, in which each step so far leads to the next one's weights


def default_rule(loop: Loop, passes: str) -> Policy:
    """Returns the policy for these passes. With added noise and no way to ask about a window, it holds."""
    if not loop.noisy:
        return Rule(loop, passes)
    policy = Windows(loop, passes) if loop.queryable and CONDITIONAL not in passes else Policy(passes)
    policy.needs = policy.memory = 2  # the first estimate after a restart is too unsettled to hold
    return policy


class Rule(Policy):
    """Each step returns the mix of the last computed outputs that keeps the latents nearest to stock's.

    computed:   a       b               c
    predicted:              .   .   .       along the curve through a and b
    c bends the curve, and its step carries what that changes in the steps before it
    """

    needs = 2
    memory = 4

    def __init__(self, loop: Loop, passes: str, prior: Prior | None = None) -> None:
        super().__init__(passes)
        self.loop = loop
        self._prior = prior or smooth_constants(loop).prior

    def predict(self, history: History, step: Step) -> Values:
        if not history.notes:
            computed = [each for each, _ in history.computed]
            history.notes = [self._course(loop, computed) for loop in (self.loop, self.loop.second) if loop]
        return self._follow(history.notes, step, history.computed)

    def correct(self, history: History, step: Step, values: Values) -> Values:
        return self._follow(history.notes, step, [*history.computed, (step, values)]) if history.notes else values

    def _follow(self, courses: list["_Course"], step: Step, computed: list[tuple[Step, Values]]) -> Values:
        kept, outputs = zip(*computed, strict=True)
        mixes = [course.follow(step, kept, self.passes) for course in courses]
        totals = []
        for stream, (first, *others) in enumerate(zip(*outputs, strict=True)):
            weight, *weights = mixes[-1 if stream == 1 else 0]
            totals.append(first * weight)
            for weight, value in zip(weights, others, strict=True):
                totals[-1].add_(value, alpha=weight)
        return totals

    def _course(self, loop: Loop, steps: list[Step]) -> "_Course":
        computed = tuple(loop.steps[step.place] for step in steps)
        response = None if loop.response is None else loop.response.tobytes()
        known = _shared_weights(loop, self._prior, self.passes, computed, response)
        return _Course(loop, self._prior, computed, known)


class _Course:
    """One stream's way along the curve. It works out only the weights that no other branch or call has."""

    def __init__(self, loop: Loop, prior: Prior, computed: tuple[Step, ...], known: Known) -> None:
        self._loop = loop
        self._prior = prior
        self._computed = computed
        self._known = known
        self._untold: list[tuple[Step, tuple[Step, ...], str]] = []  # to the curve

    def follow(self, step: Step, kept: tuple[Step, ...], passes: str) -> list[float]:
        """Returns the weights of the kept outputs."""
        key = step, kept, passes
        self._untold.append(key)
        weights, self._known = self._known.get(key) or self._known.setdefault(key, (self._work_out(), {}))
        return weights

    @functools.cached_property
    def _curve(self) -> Curve:
        return Curve(self._loop, self._prior, self._computed)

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
def _shared_weights(loop: Loop, prior: Prior, passes: str, computed: tuple[Step, ...], response: bytes | None) -> Known:
    return {}
