"""How a tool watches a call's denoising loops."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cfgcache.budget.estimate import Reading

from ...branches import DenoiserCall, Forward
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

    def on_readings(self, readings: dict[str, Reading]) -> None:
        """Of the first loop, as the call ends."""

    def on_overspend(self, reason: str) -> None:
        """The budget cannot be kept."""
