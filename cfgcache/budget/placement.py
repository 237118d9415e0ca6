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
    levels = np.array(loop.levels)
    clock = (levels[0] - levels + spacing.delay) ** spacing.power - spacing.detail * levels**0.47
    _, level_of, repeats = np.unique(levels[:-1], return_inverse=True, return_counts=True)
    shares = (np.bincount(level_of, np.diff(clock)) / repeats)[level_of]  # of the clock; repeats share theirs
    lag = np.triu(clock[:-1] - clock[:-1, None]) ** 2 * shares
    costs = np.pad(lag.cumsum(1), ((0, 0), (1, 0)))
    costs[0] *= spacing.first
    costs[:, -1] *= spacing.last
    return costs if loop.second is None else costs + gap_costs(loop.second)


@functools.lru_cache(maxsize=64)
def computed_steps(loop: Loop, count: int) -> frozenset[int]:
    """The `count` steps to run: the first, and those that leave the least to predict."""
    if count >= len(loop.steps):
        return frozenset(range(len(loop.steps)))
    steps = [0]
    for nexts in reversed(_next_steps(loop, count - 1)):
        steps.append(int(nexts[steps[-1]]))
    return frozenset(steps)


def _next_steps(loop: Loop, most: int) -> list[np.ndarray]:
    """[n][i] is the step to compute after step i, where n more are to follow that one."""
    length, places = len(loop.steps), np.arange(len(loop.steps))
    costs = gap_costs(loop)
    by_gap = costs[places[:, None], (places[:, None] + 1 + places).clip(max=length)]  # [i, gap - 1]
    best, nexts, widest = costs[:, -1], [], length  # `best` is the least cost from each step on
    for _ in range(most):
        totals = by_gap[:, :widest] + sliding_window_view(np.append(best[1:], np.full(widest, np.inf)), widest)
        choice = totals.argmin(1)
        best = totals[places, choice]
        nexts.append(places + 1 + choice)
        widest = choice.max() + 1  # one more computed step never widens the first gap
    return nexts
