"""Places a run's real steps where prediction is hardest, from its noise levels alone."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

MIN_REAL_STEPS = 10  # with fewer, prediction often loses to a shorter run


class Step(NamedTuple):
    level: float  # noise / (noise + signal), which falls from 1 to 0
    size: float  # how far the step's output carries the latents, in levels
    progress: float  # a clock on which outputs are about equally hard to predict everywhere


def steps_between(levels: Sequence[float]) -> list[Step]:
    """One step for each level but the last. A second-order solver repeats levels, and the repeats share a size."""
    repeats = Counter(levels[:-1])
    drops = {level: level - lower for level, lower in pairwise(levels)}  # the last repeat wins
    return [Step(level, drops[level] / repeats[level], _progress(levels[0], level)) for level in levels[:-1]]


def _progress(start: float, level: float) -> float:
    """Fastest at the start, while the layout is settled, and quick again at the end, for the finest detail."""
    return (start - level) ** 0.3 + 0.25 * (start**0.5 - level**0.5)


def real_steps(steps: Sequence[Step], count: int) -> frozenset[int]:
    """The `count` steps to run: the first two, the last, and those that leave the least to predict."""
    if count >= len(steps):
        return frozenset(range(len(steps)))
    progress = np.array([step.progress for step in steps])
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
