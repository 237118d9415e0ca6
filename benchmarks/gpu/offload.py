"""Precomputed modulation and block-by-block batching, under each way to offload."""

from functools import partial

import cfgcache
from tests.fixtures.weights import offload

from .. import speed
from ..measure import STEPS
from .bench import Bench, Plan, Rows
from .models import MODELS, build, difference

# A tenth of the blocks, which are all alike: with every one, a single offloaded call of stock takes many minutes.
DEPTHS = {"Flux": {"num_layers": 2, "num_single_layers": 4}, "Qwen-Image": {"num_layers": 6}}


def plan(bench: Bench, name: str) -> Plan:
    ways = ("block",) if bench.tiny else ("streamed", "sequential", "block")
    return {way: partial(_measure, bench, name, way) for way in ways}


def _measure(bench: Bench, name: str, way: str) -> Rows:
    case = build(bench, name, DEPTHS[name])
    case.denoiser.cpu()
    expected = offload(case, way, bench.device)()
    with cfgcache.enable(case.pipe, strict=True):
        error = difference(case(), expected)
    row = speed.measure(case, partial(bench.time, rounds=3), real=True, steps=2 if bench.tiny else STEPS)
    yield {"Workload": MODELS[name].workload, "Offload": way, **row, "Error at 3 steps": error}
