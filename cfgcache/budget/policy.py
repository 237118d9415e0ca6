"""A policy says which steps of a loop are computed, what the others return, and how their error is made up for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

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


class Query(NamedTuple):
    """What to ask the denoiser: these latents, at this step's noise level."""

    step: Step
    latents: Tensor


@dataclass
class History:
    """One denoiser call over the steps. For a sampler that adds noise, its first values are clean estimates."""

    computed: list[tuple[Step, Values]] = field(default_factory=list)  # oldest first
    notes: Any = None  # the policy's own

    def record(self, step: Step, values: Values, memory: int) -> None:
        """Keeps a computed output. A second-order solver repeats a noise level, and the later one stands for both."""
        others = (each for each in self.computed if each[0].noise_level != step.noise_level)
        self.computed = [*others, (step, values)][-memory:]


class Policy:
    """This base holds each output until the next is computed. An `Engine` calls the methods, for one loop."""

    saving = "steps predicted"  # in the report's words
    needs = 1  # the fewest computed outputs to predict from after a restart
    memory = 1  # the most computed outputs to keep
    restarts: tuple[int, ...] = ()  # the steps at which it expects the history to be lost

    def __init__(self, passes: str) -> None:
        self.passes = passes

    def predict(self, history: History, step: Step) -> Values:
        """Returns new tensors for a step that is not computed."""
        return [value.clone() for value in history.computed[-1][1]]

    def observe(self, history: History, step: Step, latents: Tensor) -> None:
        """Is shown the denoiser's input in each predicted step of a sampler that adds noise."""

    def query(self, history: History, step: Step, latents: Tensor) -> Query | None:
        """Returns what a computed step of such a sampler is to ask in place of its own latents, if anything."""
        return None

    def correct(self, history: History, step: Step, values: Values) -> Values:
        """Returns a computed output plus what the predictions before it missed, or `values` itself if nothing."""
        return values

    def move(self, index: int, stream: int, latents: Tensor, output: Tensor, result: Tensor) -> Tensor:
        """Returns what a scheduler's step is to give in place of its `result`. Video and sound are a stream each."""
        return result

    def review(self, index: int, read: Read) -> None:
        """Is called between a computed step and the next, so that it can check what its predictions missed."""

    def begin(self, index: int) -> None:
        """Is called after that, as a step begins. It may raise `OffCourse`."""

    def check(self, index: int, restart: str | None) -> None:
        """Is called as each step ends, with the reason if its history was lost. It may raise `OffCourse`."""
