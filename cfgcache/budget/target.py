"""The policy of `psnr`: the default rule, at a density that follows the call's own estimate."""

import functools
from collections.abc import Sequence

import numpy as np

from .estimate import Reading, usual_errors
from .placement import following, next_steps
from .policy import Read
from .rule import Rule
from .schedule import FULL, Loop, as_passes

MARGIN = 8.0  # dB above the target, since the truth scatters about the estimate
PROFILE_MARGIN = 10.0  # and a profile's offset was measured on few samples
# Where the error so far has used up what is allowed, a whole loop may add this share of it. To add none costs far more.
LEEWAY = 0.2
LEAST_STEPS = 6  # computed, or half of a short loop; the estimate was not fitted on fewer


class Target(Rule):
    """After each computed step, it places the fewest steps that the estimate of the worst sample allows."""

    saving = "steps predicted to a target"
    aim: float

    def __init__(self, loop: Loop, aim: float, most: int, start: int = 0) -> None:
        """`most` steps may be computed after step `start`."""
        super().__init__(loop, FULL * len(loop.steps), is_fixed=False)
        self.aim, self._most, self._start = aim, most, start
        self._least = min(LEAST_STEPS, len(loop.steps) // 2 + 1) - 1 - start

    def steer(self, index: int, read: Read) -> None:
        if index > self._start and self.passes[index] == FULL:  # a restart's steps come on top, as under a budget
            self._most, self._least = self._most - 1, self._least - 1
        most = max(min(self._most, len(self.passes) - 1 - index), 0)
        count = min(max(steps_needed(self.loop, index, read(), self.aim), self._least), most)
        computed = following(next_steps(self.loop, len(self.passes) - 1), index, count)
        self.passes = self.passes[:index] + as_passes({index, *computed}, len(self.passes))[index:]


def steps_needed(loop: Loop, index: int, readings: Sequence[Reading], aim: float) -> int:
    """The fewest to compute after this one, for every sample of every stream to end at `aim`."""
    counts = []
    for reading in readings:
        ahead = _errors_ahead(loop, reading.loop)[: len(loop.steps) - index, index]
        leeway = LEEWAY * (1 - index / len(loop.steps)) * reading.has_predicted
        allowed = np.maximum(10 ** (-aim / 10) - reading.committed, leeway * reading.committed)
        is_enough = ahead <= np.min(allowed / reading.outlook)
        counts.append(int(is_enough.argmax()) if is_enough.any() else len(ahead) - 1)
    return max(counts, default=len(loop.steps) - 1 - index)


@functools.lru_cache(maxsize=8)
def _errors_ahead(placed: Loop, stream: Loop) -> np.ndarray:
    """[n, i] is the stream's usual error after step i, if n more are computed."""
    usual, places = usual_errors(stream), np.arange(len(placed.steps))
    totals = [np.zeros(len(places) + 1)]
    for nexts in next_steps(placed, len(places) - 1):
        totals.append(np.append(usual[places, nexts] + totals[-1][nexts], 0))
    return np.array(totals[1:])
