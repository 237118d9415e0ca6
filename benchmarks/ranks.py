"""Two ranks of one thread each against one rank: `torchrun --nproc-per-node 2 -m benchmarks.ranks`."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

import cfgcache

from .measure import STEPS, seconds
from .pipelines import Case
from .speed import NARROW


def at_size(name: str, size: int) -> Callable[[], Case]:
    workload: Any = NARROW[name]
    return partial(workload.func, size, *workload.args[1:], **workload.keywords)


# With 1,024 image tokens these wait for arithmetic. With 256, Python's cost for each call does not halve with the batch.
WORKLOADS = {
    "Flux, 512 px": at_size("Flux", 512),
    "SD3, 512 px": at_size("SD3 without T5", 512),
    "Flux, 256 px": NARROW["Flux"],
    "SDXL, 256 px": NARROW["SDXL"],
}


def measure(stock: Case, rounds: int) -> str:
    """While rank 0 works alone, the others wait."""
    alone, spread = (type(stock)(copy.copy(stock.pipe), stock.inputs) for _ in range(2))  # they share the weights
    cfgcache.enable(alone.pipe, strict=True)
    handle = cfgcache.enable(spread.pipe, strict=True, group=dist.group.WORLD)
    cases = {"stock": stock, "alone": alone, "spread": spread}

    def timed(name: str, steps: int) -> float:
        dist.barrier()
        call = partial(cases[name], num_inference_steps=steps, output_type="latent")
        return seconds(call) if name == "spread" or not dist.get_rank() else 0.0

    for name in cases:
        timed(name, 2)
    times = [{name: timed(name, STEPS) for name in list(cases)[:: -1 if n % 2 else 1]} for n in range(rounds)]
    cells = [f"{median(taken[name] for taken in times):.2f}" for name in cases]
    ratios = [taken["alone"] / taken["spread"] for taken in times]
    cells += [f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"]
    return " | ".join([*cells, f"{handle.report().bytes_sent / STEPS / 1e3:.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    show = partial(print, flush=True) if not dist.get_rank() else lambda _: None
    show("| Workload | Stock s | 1 rank s | All ranks s | Speed-up over 1 rank | kB that rank 0 sends a step |")
    for name, workload in WORKLOADS.items():
        torch.manual_seed(0)
        show(f"| {name} | {measure(workload(), options.rounds)} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
