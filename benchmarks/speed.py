"""Whole pipeline calls, stock against cfgcache: `python -m benchmarks.speed [--real] [NAME ...]`."""

import argparse
import copy
import gc
import statistics
from collections.abc import Callable
from functools import partial

import torch

import cfgcache
from tests.fixtures.counting import peak_bytes
from tests.fixtures.pipelines import Case

from . import joint_workloads, workloads
from .measure import STEPS, flops_of_a_full_call, gpu_peak_bytes, interleaved

NARROW = workloads.NARROW | joint_workloads.NARROW
REAL = workloads.REAL | joint_workloads.REAL


def measure(stock: Case, rounds: int, real: bool) -> dict[str, str]:
    ours = type(stock)(copy.copy(stock.pipe), stock.inputs)  # shares the weights
    handle = cfgcache.enable(ours.pipe, strict=True)
    # Beside a real denoiser, the time of a toy autoencoder would mean nothing.
    calls = [
        partial(case, output_type="latent" if real else stock.inputs.get("output_type", "np")) for case in (stock, ours)
    ]
    short = [partial(call, num_inference_steps=3) for call in calls]
    for call in short:
        call()
    stock_time, our_time, ratios = interleaved(
        *(partial(call, num_inference_steps=STEPS) for call in calls), rounds=rounds
    )
    row = {
        "Stock s": f"{stock_time:.2f}",
        "cfgcache s": f"{our_time:.2f}",
        "Time ratio (range)": f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
    }
    if real:  # `benchmarks.flops` counts these models' FLOPs without a GPU
        peaks = {"Peak MB": [gpu_peak_bytes(call) for call in short]}
    else:
        row["FLOP ratio"] = f"{flops_of_a_full_call(stock) / flops_of_a_full_call(ours):.2f}x"
        denoising, decoding = zip(*(peak_bytes(call, stock.pipe.vae) for call in short), strict=True)
        peaks = {"Peak MB denoising": list(denoising), "Peak MB decoding": list(decoding)}
    row["Cache MB"] = f"{handle.report().cache_bytes / 1e6:.1f}"
    return row | {label: f"{before / 1e6:.1f} / {after / 1e6:.1f}" for label, (before, after) in peaks.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run the workloads whose names hold one of these")
    parser.add_argument("--real", action="store_true", help="real-size denoisers in bf16, on a GPU with 80 GB")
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
    for name in names:
        torch.manual_seed(0)
        row = {"Workload": name} | measure(build(table[name], options.real), options.rounds, options.real)
        if name == names[0]:
            print("|", " | ".join(row), "|\n|" + "---|" * len(row))
        print("|", " | ".join(row.values()), "|", flush=True)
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
