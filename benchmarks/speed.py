"""Whole pipeline calls, stock against cfgcache: `python -m benchmarks.speed [--real] [NAME ...]`."""

import argparse
import gc
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import cfgcache

from .measure import STEPS, flops_of_a_full_call, interleaved, peak_bytes
from .pipelines import Case
from .workloads import NARROW, REAL

COLUMNS = [
    "Workload",
    "Stock s",
    "cfgcache s",
    "Time ratio (range)",
    "FLOP ratio",
    "Cache MB",
    "Peak MB denoising",
    "Peak MB decoding",
]


def measure(case: Case, rounds: int, timed_output: str) -> list[str]:
    reports = []

    def ours(**changes: Any) -> Any:
        with cfgcache.enable(case.pipe, strict=True) as handle:
            output = case(**changes)
        reports.append(handle.report())
        return output

    def short_runs(call: Callable[..., Any]) -> tuple[int, tuple[int, int]]:
        return flops_of_a_full_call(call), peak_bytes(partial(call, num_inference_steps=3), case.pipe.vae)

    (stock_flops, stock_peaks), (our_flops, our_peaks) = short_runs(case), short_runs(ours)  # these warm up too
    timed = {"num_inference_steps": STEPS, "output_type": timed_output}
    stock_time, our_time, ratios = interleaved(partial(case, **timed), partial(ours, **timed), rounds)
    return [
        f"{stock_time:.2f}",
        f"{our_time:.2f}",
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{stock_flops / our_flops:.2f}x",
        f"{reports[-1].cache_bytes / 1e6:.1f}",
        *(f"{before / 1e6:.1f} / {after / 1e6:.1f}" for before, after in zip(stock_peaks, our_peaks, strict=True)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run the workloads whose names hold one of these")
    parser.add_argument("--real", action="store_true", help="real-size denoisers in bf16, on a GPU with 40 GB")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if options.real and not torch.cuda.is_available():
        parser.error("--real needs a CUDA GPU")
    table = REAL if options.real else NARROW
    names = [name for name in table if any(part.lower() in name.lower() for part in options.names or [""])]
    if not names:
        parser.error(f"no such workload; there are: {'; '.join(table)}")

    machine = torch.cuda.get_device_name() if options.real else f"CPU, {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}, {STEPS} steps, median of {options.rounds} rounds\n")
    print("|", " | ".join(COLUMNS), "|\n|" + "---|" * len(COLUMNS))
    for name in names:
        torch.manual_seed(0)
        # Beside a real denoiser, the time of a toy autoencoder would mean nothing.
        cells = measure(build(table[name], options.real), options.rounds, "latent" if options.real else "np")
        print("|", " | ".join([name, *cells]), "|", flush=True)
        gc.collect()


def build(workload: Callable[[], Case], real: bool) -> Case:
    if not real:
        return workload()
    torch.set_default_dtype(torch.bfloat16)  # the largest would not fit in fp32
    try:
        with torch.device("cuda"):
            case = workload()
    finally:
        torch.set_default_dtype(torch.float32)
    case.pipe.scheduler = case.pipe.scheduler.from_config(case.pipe.scheduler.config)  # in fp32, on the host
    return case.to("cuda", torch.bfloat16)


if __name__ == "__main__":
    main()
