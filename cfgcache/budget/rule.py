"""The default policy. Its weights come from the schedule alone, so no sample of a batch affects another."""

import bisect

from .curve import Curve
from .policy import History, Policy, Values
from .schedule import Loop, Step, segments

GOALS = 2  # computed steps ahead. To aim at the next alone can set a multistep solver swinging.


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
        self.loop, self._goals = loop, [segment.stop for segment in segments(passes)]
        if loop.noisy:
            self.memory = self.needs

    def predict(self, history: History, step: Step) -> Values:
        if self.loop.noisy:
            return super().predict(history, step)
        history.notes = history.notes or Curve(self.loop, [each for each, _ in history.computed])
        return self._along(history.notes, step, history.computed)

    def correct(self, history: History, step: Step, values: Values) -> Values:
        if history.notes is None:
            return values
        history.notes.observe(step)
        return self._along(history.notes, step, [*history.computed, (step, values)])

    def _along(self, curve: Curve, step: Step, computed: list[tuple[Step, Values]]) -> Values:
        steps, (first, *others) = zip(*computed, strict=True)
        ahead = bisect.bisect(self._goals, step.place)
        weight, *weights = curve.advance(step, steps, self._goals[ahead : ahead + GOALS])
        totals = [value * weight for value in first]
        for weight, values in zip(weights, others, strict=True):
            for total, value in zip(totals, values, strict=True):
                total.add_(value, alpha=weight)
        return totals
