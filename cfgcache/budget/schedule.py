"""Places a run's computed steps where prediction is hardest, from its noise levels alone."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

MIN_COMPUTED_STEPS = 10  # with fewer, prediction often loses to a shorter run

# A loop's passes are a string, with one of these for each step.
FULL, CONDITIONAL, SKIPPED = "F", "c", "."


class Step(NamedTuple):
    noise_level: float  # noise / (noise + signal), which falls from 1 to 0
    size: float  # how far the step's output carries the latents, in noise levels
    progress: float  # a clock on which outputs are about equally hard to predict everywhere


def steps_between(levels: Sequence[float]) -> tuple[Step, ...]:
    """One step for each noise level but the last. A second-order solver repeats some, which then share a size."""
    repeats = Counter(levels[:-1])
    drops = {level: level - lower for level, lower in pairwise(levels)}  # the last repeat wins
    return tuple(Step(level, drops[level] / repeats[level], _progress(levels[0], level)) for level in levels[:-1])


def segments(passes: str) -> list[range]:
    """Each computed step, with the skipped ones that follow it."""
    computed = [step for step, kind in enumerate(passes) if kind != SKIPPED]
    return [range(start, stop) for start, stop in pairwise([*computed, len(passes)])]


def as_passes(computed: Collection[int], length: int, others: str = SKIPPED) -> str:
    return "".join(FULL if step in computed else others for step in range(length))


def computed_count(affordable: float, length: int, least: int = MIN_COMPUTED_STEPS) -> int:
    """The steps that the rule computes in full, where a budget pays for so many."""
    return min(max(math.floor(affordable + 1e-6), least), length)


def _progress(start: float, level: float) -> float:
    """Fastest at the start, while the layout is settled, and quick again at the end, for the finest detail."""
    return (start - level) ** 0.3 + 0.25 * (start**0.5 - level**0.5)


@functools.lru_cache(maxsize=64)
def computed_steps(steps: tuple[Step, ...], count: int) -> frozenset[int]:
    """The `count` steps to run: the first two, the last, and those that leave the least to predict."""
    import numpy as np  # `import cfgcache` needs only torch
    from numpy.lib.stride_tricks import sliding_window_view

    length = len(steps)
    if count >= length:
        return frozenset(range(length))
    progress, places = np.array([step.progress for step in steps]), np.arange(length)
    # cost[i, k] is that of running i, predicting all between, and running k.
    lag = np.triu(progress[None, :] - progress[:, None]) ** 2 * np.gradient(progress)
    cost = lag.cumsum(1) - lag
    by_gap = cost[places[:, None] + places - length, places[:, None]]  # [k, -gap] is cost[k - gap, k]

    best = np.where(places == 1, 0, np.inf)  # of the cheapest way to run each step last
    gaps, widest = [], length
    for _ in range(count - 2):
        before = sliding_window_view(np.concatenate([np.full(widest, np.inf), best[:-1]]), widest)
        totals = before + by_gap[:, -widest:]
        choice = totals.argmin(1)
        gaps.append(widest - choice)
        best = totals[places, choice]
        widest = gaps[-1][np.isfinite(best)].max()  # one more computed step never widens the last gap
    chosen = [length - 1]
    for gap in reversed(gaps):
        chosen.append(chosen[-1] - int(gap[chosen[-1]]))
    return frozenset([0, *chosen])
