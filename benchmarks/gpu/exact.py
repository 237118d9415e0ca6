"""The exact mode against stock, with enough rounds to tell 2%."""

from functools import partial

import cfgcache

from .. import speed
from ..measure import STEPS, Ratio
from .bench import Bench, Plan, Rows, goal
from .models import MODELS, build, difference

LEAST = 0.98


def plan(bench: Bench, rounds: int, *names: str) -> Plan:
    return {name: partial(_measure, bench, name, rounds) for name in names}


def _measure(bench: Bench, name: str, rounds: int) -> Rows:
    case = build(bench, name)
    expected = case()
    with cfgcache.enable(case.pipe, strict=True):
        error = difference(case(), expected)
    row = speed.measure(case, partial(bench.time, rounds=rounds), real=True, steps=2 if bench.tiny else STEPS)
    ratio: Ratio = row[speed.TIME_RATIO]
    low, high = ratio.interval
    is_clear = len(ratio.rounds) > 2 and not low < LEAST <= high
    yield {
        "Workload": MODELS[name].workload,
        **row,
        "Error at 3 steps": error,
        "Rounds": len(ratio.rounds),
        "Median (95% interval)": ratio.with_interval(),
        "Goal": goal(f"at least {LEAST}x", low >= LEAST) if is_clear else f"at least {LEAST}x: needs more rounds",
    }
