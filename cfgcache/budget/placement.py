"""Places the default rule's computed steps where prediction is hardest, from the noise levels alone."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .schedule import Loop


class Spacing(NamedTuple):
    """A clock on which outputs are about equally hard to predict everywhere, and what the outer gaps count for."""

    power: float  # it runs fastest at the start, while the layout is settled
    delay: float
    detail: float  # and quick again at the end
    first: float  # this gap has no slope to follow
    last: float  # and no later step mends this one


CONDITIONED = Spacing(power=0.17, delay=0.012, detail=0.17, first=0.5, last=2)
UNCONDITIONED = Spacing(power=0.44, delay=0.007, detail=0.11, first=4.8, last=2.4)
NOISY = Spacing(power=0.3, delay=0, detail=0.25, first=1e6, last=1e6)


def gap_costs(loop: Loop) -> np.ndarray:
    """[i, k] is the cost of computing step i and predicting all before k."""
    spacing = NOISY if loop.noisy else CONDITIONED if loop.conditioned else UNCONDITIONED
    levels = np.array(
        [*(step.noise_level for step in loop.steps), max(loop.steps[-1].noise_level - loop.steps[-1].size, 0)]
    )
    clock = (levels[0] - levels + spacing.delay) ** spacing.power - spacing.detail * levels**0.47
    _, level_of, repeats = np.unique(levels[:-1], return_inverse=True, return_counts=True)
    shares = (np.bincount(level_of, np.diff(clock)) / repeats)[level_of]  # of the clock; repeats share theirs
    lag = np.triu(clock[:-1] - clock[:-1, None]) ** 2 * shares
    costs = np.pad(lag.cumsum(1), ((0, 0), (1, 0)))
    costs[0] *= spacing.first
    costs[:, -1] *= spacing.last
    return costs


@functools.lru_cache(maxsize=64)
def computed_steps(loop: Loop, count: int) -> frozenset[int]:
    """The `count` steps to run: the first, and those that leave the least to predict."""
    length = len(loop.steps)
    if count >= length:
        return frozenset(range(length))
    costs, places = gap_costs(loop), np.arange(length)
    by_gap = costs[places[:, None] + places - length, places[:, None]]  # [k, -gap] is costs[k - gap, k]
    best = np.where(places == 0, 0, np.inf)  # of the cheapest way to run each step last
    gaps, widest = [], length
    for _ in range(count - 1):
        before = sliding_window_view(np.concatenate([np.full(widest, np.inf), best[:-1]]), widest)
        totals = before + by_gap[:, -widest:]
        choice = totals.argmin(1)
        gaps.append(widest - choice)
        best = totals[places, choice]
        widest = gaps[-1][np.isfinite(best)].max()  # one more computed step never widens the last gap
    chosen = [int((best + costs[:, -1]).argmin())]
    for gap in reversed(gaps):
        chosen.append(chosen[-1] - int(gap[chosen[-1]]))
    return frozenset(chosen)
