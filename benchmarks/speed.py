"""Whole pipeline calls, stock against cfgcache: `python -m benchmarks.speed [--real] [NAME ...]`."""

import argparse
import copy
import gc
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median
from typing import Any

import torch

import cfgcache
from tests.fixtures.counting import peak_bytes
from tests.fixtures.pipelines import Case
from tests.fixtures.weights import denoisers

from . import joint_workloads, workloads
from .building import another, build_on, matching
from .measure import STEPS, Call, Ratio, added_peak_bytes, flops_of_a_full_call, interleaved
from .tables import show

NARROW = workloads.NARROW | joint_workloads.NARROW
REAL = workloads.REAL | joint_workloads.REAL
TIME_RATIO = "Time ratio (range)"

Timer = Callable[[Mapping[str, Call]], Mapping[str, list[float]]]


def measure(stock: Case, timer: Timer, real: bool, steps: int = STEPS) -> dict[str, Any]:
    ours = type(stock)(copy.copy(stock.pipe), stock.inputs)  # shares the weights
    handle = cfgcache.enable(ours.pipe, strict=True)
    # Beside a real denoiser, the time of a toy autoencoder would mean nothing.
    output = "latent" if real else stock.inputs.get("output_type", "np")
    calls = {"Stock": partial(stock, output_type=output), "cfgcache": partial(ours, output_type=output)}
    short = [partial(call, num_inference_steps=3) for call in calls.values()]
    for call in short:
        call()
    times = timer({name: partial(call, num_inference_steps=steps) for name, call in calls.items()})
    row: dict[str, Any] = {f"{name} s": f"{median(taken):.2f}" for name, taken in times.items()}
    row[TIME_RATIO] = Ratio(times["Stock"], times["cfgcache"])
    if real:  # `benchmarks.flops` counts these models' FLOPs without a GPU
        peaks = {"Peak MB": [added_peak_bytes(call, stock.denoiser.device) for call in short]}
    else:
        row["FLOP ratio"] = f"{flops_of_a_full_call(stock) / flops_of_a_full_call(ours):.2f}x"
        denoising, decoding = zip(*(peak_bytes(call, stock.pipe.vae) for call in short), strict=True)
        peaks = {"Peak MB denoising": list(denoising), "Peak MB decoding": list(decoding)}
    row["Cache MB"] = f"{handle.report().cache_bytes / 1e6:.1f}"
    return row | {label: f"{before / 1e6:.1f} / {after / 1e6:.1f}" for label, (before, after) in peaks.items()}


def measure_compiled(eager: Case, timer: Timer, how: str) -> dict[str, Any]:
    """Beside compiled stock, and in the same rounds as the eager pair."""
    torch.compiler.reset()
    cases = {(side, mode): another(eager) for mode in ("eager", "compiled") for side in ("stock", "ours")}
    for (side, mode), case in cases.items():
        if mode == "compiled":
            for model in denoisers(case):
                model.compile(fullgraph=True) if how == "whole" else model.compile_repeated_blocks(fullgraph=True)
        if side == "ours":
            cfgcache.enable(case.pipe, strict=True)
        case(num_inference_steps=3, output_type="latent")
    calls = {
        " ".join(key): partial(case, num_inference_steps=STEPS, output_type="latent") for key, case in cases.items()
    }
    times = timer(calls)
    ratios = {mode: Ratio(times[f"stock {mode}"], times[f"ours {mode}"]) for mode in ("eager", "compiled")}
    return {"Eager": ratios["eager"], "Compiled": ratios["compiled"]}


def rows(names: list[str], rounds: int, real: bool, compiled: str | None = None) -> Iterator[dict[str, Any]]:
    timer = partial(interleaved, rounds=rounds)
    for name in names:
        torch.manual_seed(0)
        case = build_on("cuda", REAL[name]) if real else NARROW[name]()
        yield {"Workload": name} | (measure_compiled(case, timer, compiled) if compiled else measure(case, timer, real))
        del case
        gc.collect()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run the workloads whose names hold one of these")
    parser.add_argument("--real", action="store_true", help="real-size denoisers in bf16, on a GPU with 80 GB")
    parser.add_argument("--compile", choices=("blocks", "whole"), help="against compiled stock, with Inductor")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if options.real and not torch.cuda.is_available():
        parser.error("--real needs a CUDA GPU")
    table = REAL if options.real else NARROW
    if not (names := matching(table, options.names)):
        parser.error(f"no such workload; there are: {'; '.join(table)}")

    machine = torch.cuda.get_device_name() if options.real else f"CPU, {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}, {STEPS} steps, median of {options.rounds} rounds")
    show(rows(names, options.rounds, options.real, options.compile))


if __name__ == "__main__":
    main()
