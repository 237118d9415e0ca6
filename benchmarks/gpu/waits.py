"""Counts the waits for the GPU in a steady step. Each one drains the GPU's queue."""

import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch

import cfgcache
from tests.fixtures.counting import Counts, count_ops, steady_step

from ..building import build_on
from ..measure import Call
from .bench import Bench, Plan, Rows, goal
from .models import MODELS

EXACT = ({}, {"pack": False})
BUDGETS = ({"budget": 0.5}, {"budget": 0.75, "predict": "guidance"})


def plan(bench: Bench) -> Plan:
    return {name: partial(_measure, bench, name) for name in (["Sana"] if bench.tiny else MODELS)}


def count_gpu_waits(call: Call) -> Counts:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
    return Counts(by_wait=Counter(f"{Path(*Path(wait.filename).parts[-2:])}:{wait.lineno}" for wait in waits))


def _measure(bench: Bench, name: str) -> Rows:
    count = count_ops if bench.tiny else count_gpu_waits
    if not count(torch.ones(1, device=bench.device).item).waits:
        raise RuntimeError("a known wait was not counted")
    case = build_on(bench.device, MODELS[name].tiny)  # small enough to be packed, which `pack=False` then undoes
    steps = (3, 4) if bench.tiny else (24, 48)  # enough for a budget to predict
    stock = steady_step(case, steps, count)
    for options in EXACT + BUDGETS:
        with cfgcache.enable(case.pipe, **options) as handle:
            ours = steady_step(case, steps, count)
        yield {
            "Model": name,
            "Options": ", ".join(f"`{key}={value!r}`" for key, value in options.items()) or "none",
            "Stock's waits a step": f"{stock.waits:.3g}",
            "cfgcache's": f"{ours.waits:.3g}",
            "Goal": goal("none added", ours.waits <= stock.waits),
            "Added at": ", ".join(+ours.by_wait - +stock.by_wait),
            "Fallbacks": "; ".join(handle.report().fallbacks),
        }
