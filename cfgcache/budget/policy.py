"""A policy says which steps of a loop are computed, what the others return, and how their error is made up for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .schedule import Step

if TYPE_CHECKING:
    from .gauge import Reading

Values = list[Tensor]  # of one denoiser call's output, in fp32 or wider
Read = Callable[[], list["Reading"]]  # one for each stream. It waits for the device.


class OffCourse(Exception):
    """The loop has gone a way that a policy was not made for. The text says how."""


class MissesDiffer(OffCourse):
    """The call's own misses are unlike the calibrated ones, which one hard image can cause."""


class Replan(OffCourse):
    """The call has changed in a way that gives it another number of steps to compute."""


@dataclass
class History:
    """One denoiser call over the steps."""

    computed: list[tuple[Step, Values]] = field(default_factory=list)  # oldest first
    notes: Any = None  # the policy's own

    def record(self, step: Step, values: Values, memory: int) -> None:
        """A second-order solver repeats a noise level, and the later output stands for both."""
        others = (each for each in self.computed if each[0].noise_level != step.noise_level)
        self.computed = [*others, (step, values)][-memory:]

    def forget(self) -> None:
        self.computed, self.notes = [], None


class Policy:
    """For one loop. This base holds each output until the next is computed."""

    saving = "steps predicted"  # in the report's words
    needs, memory = 1, 1  # computed outputs: the fewest to predict from after a restart, and the most to keep
    restarts: tuple[int, ...] = ()  # the steps at which it expects the history to be lost

    def __init__(self, passes: str) -> None:
        self.passes = passes

    def predict(self, history: History, step: Step) -> Values:
        return [value.clone() for value in history.computed[-1][1]]

    def correct(self, history: History, step: Step, values: Values) -> Values:
        """A computed output, plus what the predictions before it missed. The same list if nothing."""
        return values

    def move(self, index: int, stream: int, latents: Tensor, output: Tensor, result: Tensor) -> Tensor:
        """What a scheduler's step is to return in place of its `result`. Video and sound are a stream each."""
        return result

    def review(self, index: int, read: Read) -> None:
        """Called between a computed step and the next, for a policy that checks what its predictions missed."""

    def begin(self, index: int) -> None:
        """Called after that, as each step but the first begins. It may raise `OffCourse`."""

    def check(self, index: int, restart: str | None) -> None:
        """Called as each step ends, with the reason if its history was lost. It may raise `OffCourse`."""
