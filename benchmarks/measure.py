"""Time, FLOPs and memory of a call."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tests.fixtures.counting import count_flops

STEPS = 20


def seconds(call: Callable[[], Any]) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def interleaved(stock: Callable[[], Any], ours: Callable[[], Any], rounds: int) -> tuple[float, float, list[float]]:
    """The median seconds of each, and every round's ratio. They take turns to go first."""
    pairs = []
    for index in range(rounds):
        taken = {call: seconds(call) for call in ((ours, stock) if index % 2 else (stock, ours))}
        pairs.append((taken[stock], taken[ours]))
    return statistics.median(a for a, _ in pairs), statistics.median(b for _, b in pairs), [a / b for a, b in pairs]


def flops_of_a_full_call(call: Callable[..., Any]) -> int:
    """Every step after the first does the same work, so two short calls give the count for `STEPS` steps."""
    two, three = (count_flops(partial(call, num_inference_steps=steps)) for steps in (2, 3))
    return two + (STEPS - 2) * (three - two)


def gpu_peak_bytes(call: Callable[[], Any]) -> int:
    """The most that the call adds to what torch has allocated on the GPU."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
