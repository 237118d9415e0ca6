"""One layer's attention on ragged shapes: each backend, and SDPA on a padded, masked batch."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from statistics import median

import torch

from cfgcache.check.baselines import padded_sdpa
from cfgcache.check.cases import WORKLOADS, Case, Inputs
from cfgcache.check.command import TOLERANCE, backend_calls, error_cells
from tests.fixtures import flash_stand_in

from ..measure import Ratio, seconds
from .bench import Bench, Plan, Rows, goal

PADDED = "padded SDPA"
BACKENDS = ("sdpa", "fused", "triton", "auto")  # sdpa makes a call for each branch
ROUNDS = 15
ROUND_SECONDS = 0.03
NOISE = 0.98
LEAD = 1.2

_OMNIGEN = partial(Case, heads=32, kv_heads=32, head_dim=96)
_COSMOS3 = partial(Case, heads=32, kv_heads=8, head_dim=128)
_QWEN = partial(Case, heads=24, kv_heads=24, head_dim=128)
_PIXART = partial(Case, heads=16, kv_heads=16, head_dim=72)
SHAPES = WORKLOADS | {
    "OmniGen edit, 256 px": _OMNIGEN((257,) * 3, (257,) * 3, (320, 20, 290)),
    "OmniGen edit, 512 px": _OMNIGEN((1025,) * 3, (1025,) * 3, (1088, 20, 1058)),
    "Cosmos3, prompt of 375": _COSMOS3((1024,) * 2, (1024,) * 2, (375, 15)),
    "Cosmos3, prompt of 1,500": _COSMOS3((1024,) * 2, (1024,) * 2, (1500, 15)),
    "Qwen-Image joint, 512 px": _QWEN((1144, 1030), (1144, 1030)),
    "PixArt cross-attention": _PIXART((4096,) * 2, None, (30, 1)),
    "PixArt cross-attention, 4 prompts": _PIXART((4096,) * 8, None, (30, 12, 121, 45, 1, 1, 1, 1)),
}


def plan(bench: Bench) -> Plan:
    return {name: partial(_measure, bench, name, case) for name, case in SHAPES.items()}


def _measure(bench: Bench, name: str, case: Case) -> Rows:
    with torch.no_grad(), flash_stand_in.installed() if bench.tiny else nullcontext():
        yield from _compare(bench, name, case)


def _compare(bench: Bench, name: str, case: Case) -> Rows:
    inputs = Inputs(case.shrunk(512 if bench.tiny else 1), torch.empty(0, device=bench.device).device, torch.bfloat16)
    padded, unpad = padded_sdpa(inputs)
    served = backend_calls(list(BACKENDS), inputs)
    faults = []
    # Both sides round here. This is the warm-up too.
    cells = error_cells(name, served, unpad(padded()).float(), 2 * TOLERANCE[torch.bfloat16], faults)
    calls = {PADDED: padded} | {key: call for key, call in served.items() if cells[key] not in ("WRONG", "FAILED")}
    repeats = {key: 1 if bench.tiny else max(1, int(ROUND_SECONDS / seconds(call))) for key, call in calls.items()}
    times = bench.time({key: partial(_repeat, call, repeats[key]) for key, call in calls.items()}, ROUNDS)
    for key, rounds in times.items():
        rounds[:] = [total / repeats[key] for total in rounds]  # in place, so that the record has them too

    cells |= {key: f"{1e3 * median(rounds):.3f}" for key, rounds in times.items()}
    row = {"Shape": name} | {f"{key}, ms": cells.get(key, "-") for key in (PADDED, *BACKENDS)}
    row["Fastest"] = min(times.keys() - {"auto"}, key=lambda key: median(times[key]))
    for other, least in (("sdpa", NOISE), (PADDED, LEAD)):
        lead = Ratio(times[other], times["auto"]).median if {other, "auto"} <= times.keys() else torch.nan
        row[f"{other} over auto"] = f"{lead:.2f}x ({goal(f'at least {least}x', lead >= least)})"
    yield row
    if faults:
        raise RuntimeError("; ".join(faults))


def _repeat(call: Callable[[], object], count: int) -> None:
    for _ in range(count):
        call()
