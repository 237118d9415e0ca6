"""A budget's time against its share of the passes, beside other caches that run as many."""

import functools
import itertools
import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
from diffusers.hooks import FirstBlockCacheConfig

import cfgcache
from tests.fixtures import peers
from tests.fixtures.pipelines import Case

from ..building import another
from ..measure import Ratio
from .bench import Bench, Plan, Rows, goal
from .models import MODELS, build, finite

BUDGETS = (0.5, 0.33)
STEPS = 40
ROUNDS = 5
SLACK = 1.03
WARM_UP_STEPS = 3


class _Schedule:
    """In place of FirstBlockCache's threshold, which it asks `change > threshold` at every pass after the first."""

    def __init__(self, full: int, steps: int) -> None:
        self._runs = itertools.cycle([step < full for step in range(1, steps)])

    def __lt__(self, change: float) -> bool:
        return next(self._runs)


# Each runs `full` of the steps. On random weights a real threshold would skip all of them, or none.
PEERS: dict[str, Callable[[Any, int, int], None]] = {
    "cache-dit DBCache": lambda pipe, full, steps: peers.dbcache(pipe, threshold=math.inf, warmup=full),
    "TaylorSeer lite": lambda pipe, full, steps: peers.taylorseer(pipe, steps, full - 1, order=1, lite=True),
    "FirstBlockCache": lambda pipe, full, steps: pipe.transformer.enable_cache(
        FirstBlockCacheConfig(_Schedule(full, steps))
    ),
}


class _Blocks:
    """Readies a denoiser for a peer's hooks. Beneath them, it compiles the blocks and counts the passes run in full."""

    def __init__(self, case: Case, compiler: dict[str, Any] | None) -> None:
        model = case.denoiser
        self.passes = 0
        blocks = [module for module in model.modules() if type(module).__name__ in model._repeated_blocks]
        for block in blocks if compiler else ():
            block.forward = torch.compile(block.forward, **compiler)
        forward = blocks[-1].forward

        @functools.wraps(forward)
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.passes += 1
            return forward(*args, **kwargs)

        blocks[-1].forward = counted


def plan(bench: Bench, name: str, compiled: bool, with_peers: bool = False) -> Plan:
    return {name: partial(_measure, bench, name, bench.compiler("default") if compiled else None, with_peers)}


def _measure(bench: Bench, name: str, compiler: dict[str, Any] | None, with_peers: bool) -> Rows:
    original = build(bench, name, **{"true_cfg_scale": 1.0} if name == "Flux" else {})  # as Flux dev is used
    steps, budgets = (7, (0.9,)) if bench.tiny else (STEPS, BUDGETS)
    cases = {"stock": _warm(another(original), compiler)}
    handles = {}
    counters = {}
    for budget in budgets:
        case = another(original)
        handle = handles[f"cfgcache, {budget}"] = cfgcache.enable(case.pipe, budget=budget)
        cases[f"cfgcache, {budget}"] = _warm(case, compiler)
        finite(case(num_inference_steps=steps))  # a short call predicts nothing
        for peer in _usable_peers(bench) if with_peers else ():
            with bench.recording_errors(label := f"{peer}, {budget}"):
                case = another(original)
                counters[label] = _Blocks(case, compiler)
                PEERS[peer](case.pipe, round(handle.report().spent * steps), steps)
                cases[label] = _warm(case)
                counters[label].passes = 0

    times = bench.time({label: partial(case, num_inference_steps=steps) for label, case in cases.items()}, ROUNDS)
    reports = {label: handle.report() for label, handle in handles.items()}
    stock_passes = max(report.passes + report.passes_predicted for report in reports.values())
    for label in list(times)[1:]:
        share = Ratio(times[label], times["stock"])
        report = reports.get(label)
        spent = report.spent if report else counters[label].passes / len(share.rounds) / stock_passes
        yield {
            "Workload": MODELS[name].workload,
            "Blocks": "compiled" if compiler else "eager",
            "Method, budget": label,
            "Stock s": f"{median(times['stock']):.2f}",
            "Share of passes": f"{spent:.3f}",
            "Share of time (95% interval)": share.with_interval(),
            "Rounds": len(share.rounds),
            "Goal": goal(f"at most {SLACK * spent:.3f}", share.median <= SLACK * spent) if report else "",
            "Fallbacks": "; ".join(report.fallbacks) if report else "",
        }


def _warm(case: Case, compiler: dict[str, Any] | None = None) -> Case:
    if compiler:
        case.denoiser.compile_repeated_blocks(**compiler)
    finite(case(num_inference_steps=WARM_UP_STEPS))
    return case


def _usable_peers(bench: Bench) -> list[str]:
    if find_spec("cache_dit"):
        return list(PEERS)
    bench.skip("cache-dit", "it is not installed")
    return [peer for peer in PEERS if not peer.startswith("cache-dit")]
