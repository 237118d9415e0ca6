"""CFG parallel on two ranks of one thread each, against one: `torchrun --nproc-per-node 2 -m benchmarks.ranks`."""

import argparse
import copy
import os
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

import cfgcache
from tests.fixtures.pipelines import Case

from .measure import STEPS, Ratio
from .speed import NARROW
from .tables import header, row


def at_size(name: str, size: int) -> Callable[[], Case]:
    workload: Any = NARROW[name]
    return partial(workload.func, size, *workload.args[1:], **workload.keywords)


# With 1,024 image tokens these wait for arithmetic. With 256, the fixed cost of each operation counts most.
WORKLOADS = {
    "Flux, 512 px": at_size("Flux", 512),
    "SD3, 512 px": at_size("SD3 without T5", 512),
    "SDXL, 256 px": NARROW["SDXL"],
}


def measure(case: Case, rounds: int) -> list[str]:
    parallel = type(case)(copy.copy(case.pipe), case.inputs)  # shares the weights
    cfgcache.enable(case.pipe, strict=True)
    cfgcache.enable(parallel.pipe, strict=True, group=dist.group.WORLD)
    # Each rank making a whole call of its own shows how much of a second core the machine really has.
    runs = {"alone": None if dist.get_rank() else case, "parallel": parallel, "side by side": case}

    def timed(name: str, steps: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        if run := runs[name]:
            run(num_inference_steps=steps, output_type="latent")
        dist.barrier()
        return time.perf_counter() - start

    for name in runs:
        timed(name, 2)
    times = [{name: timed(name, STEPS) for name in list(runs)[:: -1 if n % 2 else 1]} for n in range(rounds)]
    cells = [f"{median(taken[name] for taken in times):.2f}" for name in ("alone", "parallel")]
    for name, calls in (("parallel", 1), ("side by side", dist.get_world_size())):
        cells.append(str(Ratio([calls * taken["alone"] for taken in times], [taken[name] for taken in times])))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    if hasattr(os, "sched_setaffinity"):  # or a rank that wakes from an exchange may land on the other's core
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[dist.get_rank() % len(cores)]})
    if prints := dist.get_rank() == 0:
        header("Workload", "1 rank s", "All ranks s", "Speed-up", "The machine's limit")
    for name, workload in WORKLOADS.items():
        torch.manual_seed(0)
        cells = measure(workload(), options.rounds)
        if prints:
            row(name, *cells)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
