"""Precomputed modulation and block-by-block batching, under each way to offload."""

from functools import partial

import cfgcache
from tests.fixtures.weights import offload

from .. import speed
from .bench import Bench, Plan, Rows
from .models import MODELS, build, difference


def plan(bench: Bench, name: str) -> Plan:
    ways = ("block",) if bench.tiny else ("block", "streamed", "sequential")
    return {way: partial(_measure, bench, name, way) for way in ways}


def _measure(bench: Bench, name: str, way: str) -> Rows:
    case = build(bench, name)
    case.denoiser.cpu()
    expected = offload(case, way, bench.device)()
    with cfgcache.enable(case.pipe, strict=True):
        error = difference(case(), expected)
    row = speed.measure(case, partial(bench.time, rounds=3), real=True, steps=2 if bench.tiny else 8)
    yield {"Workload": MODELS[name].workload, "Offload": way, **row, "Error at 3 steps": error}
