"""How a tool watches a call's denoising loops."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cfgcache.budget.gauge import Reading

from ...passes.branches import DenoiserCall, Forward
from ..layer import Layer


@dataclass(frozen=True)
class SchedulerStep:
    index: int
    stream: int  # counts a step's schedulers, as for video and sound
    restart: str | None  # why the history was lost in this step, if it was
    latents: Tensor
    output: Tensor  # of the denoiser, as the pipeline mixed it
    result: Tensor  # before the policy moves it


class Observer(Layer):
    """As a layer it lies beneath the budget, so it sees each pass that is to be computed, and may answer it."""

    wants_exact_mode = True

    def __init__(self) -> None:
        """It writes no report."""

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        return forward(call)

    def on_step(self, step: SchedulerStep) -> None:
        """A scheduler has stepped."""

    def on_readings(self, readings: list[Reading]) -> None:
        """The call has ended, and its first loop had these misses in each stream."""

    def on_overspend(self, reason: str) -> None:
        """The budget cannot be kept."""
