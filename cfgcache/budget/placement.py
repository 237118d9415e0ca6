"""Places the default rule's computed steps where prediction is hardest, from the noise levels alone."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .constants import NOISY, Spacing, smooth_constants
from .schedule import Loop


def gap_costs(loop: Loop, spacing: Spacing | None = None) -> np.ndarray:
    """Returns an array in which [i, k] is the cost of computing step i and predicting all others before k."""
    spacing = spacing or (NOISY if loop.noisy else smooth_constants(loop)).spacing
    levels = np.array(loop.levels)
    clock = (levels[0] - levels + spacing.delay) ** spacing.power - spacing.detail * levels**0.47
    _, level_of, repeats = np.unique(levels[:-1], return_inverse=True, return_counts=True)
    shares = (np.bincount(level_of, np.diff(clock)) / repeats)[level_of]  # of the clock; repeats share theirs
    lag = np.triu(clock[:-1] - clock[:-1, None]) ** 2 * shares
    costs = np.pad(lag.cumsum(1), ((0, 0), (1, 0)))
    costs[0] *= spacing.first
    costs[:, -1] *= spacing.last
    return costs if loop.second is None else costs + gap_costs(loop.second, spacing)


@functools.lru_cache(maxsize=64)
def computed_steps(loop: Loop, count: int, spacing: Spacing | None = None) -> frozenset[int]:
    """Returns the `count` steps to run: the first, and those that leave the least to predict."""
    if count >= len(loop.steps):
        return frozenset(range(len(loop.steps)))
    steps = [0]
    for nexts in reversed(_next_steps(gap_costs(loop, spacing), count - 1)):
        steps.append(int(nexts[steps[-1]]))
    return frozenset(steps)


def _next_steps(costs: np.ndarray, most: int) -> list[np.ndarray]:
    """Returns a table in which [n][i] is the step to compute after step i, where n more are to follow that one."""
    length = len(costs)
    places = np.arange(length)
    by_gap = costs[places[:, None], (places[:, None] + 1 + places).clip(max=length)]  # [i, gap - 1]
    best = costs[:, -1]  # the least cost from each step on
    widest = length
    nexts = []
    for _ in range(most):
        totals = by_gap[:, :widest] + sliding_window_view(np.append(best[1:], np.full(widest, np.inf)), widest)
        choice = totals.argmin(1)
        best = totals[places, choice]
        nexts.append(places + 1 + choice)
        widest = choice.max() + 1  # one more computed step never widens the first gap
    return nexts
