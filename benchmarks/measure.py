"""Time, FLOPs and memory of a call."""

import logging
import math
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import diffusers
import torch
import transformers

from tests.fixtures.counting import LiveBytes, count_flops

STEPS = 20

Call = Callable[..., Any]


class Ratio:
    """Of two things timed in the same rounds. It prints as the median of the rounds' ratios, with their range."""

    def __init__(self, above: Sequence[float], below: Sequence[float]) -> None:
        self.rounds = sorted(a / b for a, b in zip(above, below, strict=True))
        self.median = statistics.median(self.rounds)

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.rounds[0]:.2f} to {self.rounds[-1]:.2f})"

    @property
    def interval(self) -> tuple[float, float]:
        """Holds the true median with 95% confidence, by the sign test. Up to 8 rounds, it is their range."""
        count = len(self.rounds)
        tails = accumulate(math.comb(count, below) for below in range(count))
        outside = max(0, sum(40 * tail <= 2**count for tail in tails) - 1)
        return self.rounds[outside], self.rounds[-1 - outside]

    def with_interval(self) -> str:
        return "{:.3f}x ({:.3f} to {:.3f})".format(self.median, *self.interval)


def seconds(call: Call, clock: Callable[[], float] = time.perf_counter) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = clock()
    call()
    synchronize()
    return clock() - start


def interleaved(
    calls: Mapping[str, Call], rounds: int, deadline: float = math.inf, clock: Callable[[], float] = time.perf_counter
) -> dict[str, list[float]]:
    """Each call's seconds in every round. The order is reversed from round to round.

    No round after the first starts unless it should end by `deadline`, which is on `time.monotonic`.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for index in range(rounds):
        start = time.monotonic()
        for name in list(calls)[:: -1 if index % 2 else 1]:
            times[name].append(seconds(calls[name], clock))
        if 2 * time.monotonic() - start > deadline:
            break
    return times


def flops_of_a_full_call(call: Call) -> int:
    """Every step after the first does the same work, so two short calls give the count for `STEPS` steps."""
    two, three = (count_flops(partial(call, num_inference_steps=steps)) for steps in (2, 3))
    return two + (STEPS - 2) * (three - two)


def added_peak_bytes(call: Call, device: torch.device) -> int:
    """The most that the call adds to what torch has allocated."""
    if device.type != "cuda":
        with LiveBytes() as live:
            call()
        return live.peak
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def silence() -> None:
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    logging.getLogger("cfgcache").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", UserWarning)  # the tables give what was spent, and who won
