"""Places a run's real steps where prediction is hardest, from its noise levels alone."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

MIN_REAL_STEPS = 8  # with fewer, prediction no longer beats a shorter run
# Difficulty grows as this power of the noise removed so far: outputs turn fastest while the layout is settled.
WARP = 0.4


class Step(NamedTuple):
    level: float  # noise / (noise + signal), which falls from 1 to 0
    size: float  # how far the step's output carries the latents, in levels


def steps_between(levels: Sequence[float]) -> list[Step]:
    """One step for each level but the last. A second-order solver repeats levels, and the repeats share a size."""
    repeats = Counter(levels[:-1])
    drops = {level: level - lower for level, lower in pairwise(levels)}  # the last repeat wins
    return [Step(level, drops[level] / repeats[level]) for level in levels[:-1]]


def real_steps(steps: Sequence[Step], count: int) -> frozenset[int]:
    """The `count` steps to run: the first two, the last, and those that leave the least to predict."""
    if count >= len(steps):
        return frozenset(range(len(steps)))
    levels = np.array([step.level for step in steps])
    progress = (levels[0] - levels) ** WARP
    # cost[i, k] is that of running i, predicting all between, and running k.
    lag = np.triu(progress[None, :] - progress[:, None]) ** 2 * np.gradient(progress)
    cost = np.where(np.tri(len(steps), dtype=bool), np.inf, lag.cumsum(1) - lag)

    best = np.where(np.arange(len(steps)) == 1, 0, np.inf)  # of the cheapest way to run each step last
    choices = []
    for _ in range(count - 2):
        totals = best[:, None] + cost
        choices.append(totals.argmin(0))
        best = totals.min(0)
    chosen = [len(steps) - 1]
    for before in reversed(choices):
        chosen.append(int(before[chosen[-1]]))
    return frozenset([0, *chosen])
