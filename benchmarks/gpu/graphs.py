"""Whole denoisers under `torch.compile(mode="reduce-overhead")`, which replays CUDA graphs, against eager stock."""

from contextlib import nullcontext
from functools import partial
from statistics import median

from torch import Tensor
from torch._dynamo.utils import counters

import cfgcache

from ..building import another
from ..measure import STEPS, Ratio
from .bench import Bench, Plan, Rows, goal
from .models import MODELS, build, difference

ROUNDS = 9
LEAST = 1.3


def plan(bench: Bench, name: str, *enabled: bool) -> Plan:
    return {"cfgcache" if on else "stock": partial(_measure, bench, name, on) for on in enabled}


def _measure(bench: Bench, name: str, enabled: bool) -> Rows:
    original = build(bench, name, num_inference_steps=2 if bench.tiny else STEPS)
    stock, compiled = another(original), another(original)
    compiled.denoiser.compile(**bench.compiler("reduce-overhead"))
    methods = {"cfgcache": {}, "cfgcache, `budget=0.5`": {"budget": 0.5}} if enabled else {"stock": {}}
    handle = cfgcache.enable(compiled.pipe) if enabled else None

    def call(options: dict[str, float]) -> Tensor:
        with handle.options(**options) if handle else nullcontext():
            return compiled()

    checks = {}
    for label, options in methods.items():
        # An output that a later replay overwrote shows against the same options, run eagerly.
        with cfgcache.enable(original.pipe, **options) if enabled else nullcontext():
            expected = original()
        counters.clear()
        call(options)
        checks[label] = {
            "Error against eager": difference(call(options), expected),
            "Graphs built": counters["stats"]["unique_graphs"],
            "CUDA graphs skipped": counters["inductor"]["cudagraph_skips"],
            "Fallbacks": "; ".join(handle.report().fallbacks) if handle else "",
        }
    stock()
    times = bench.time({"eager": stock} | {label: partial(call, methods[label]) for label in methods}, ROUNDS)
    for label in methods:
        ratio = Ratio(times["eager"], times[label])
        yield {
            "Workload": MODELS[name].workload,
            "Compiled": label,
            "Eager stock s": f"{median(times['eager']):.2f}",
            "Compiled s": f"{median(times[label]):.2f}",
            "Time ratio (range)": ratio,
            "Goal": goal(f"at least {LEAST}x", ratio.median >= LEAST) if label == "cfgcache" else "",
            **checks[label],
        }
