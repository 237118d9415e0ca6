"""A policy says which steps of a loop are computed, what the others return, and how their error is made up for.

Every coefficient comes from the schedule or from a profile, so no sample of a batch affects another.
"""

from dataclasses import dataclass, field

from torch import Tensor

from .entry import Entry
from .schedule import Step
from .solver import Solver, moved

HORIZON = 0.17  # the progress after which a slope counts by half
GAIN = 0.85  # the denoiser undoes part of an error by itself
MAX_LEVERAGE = 200  # some schedules end on a step of size 0, or nearly

Values = list[Tensor]  # of one denoiser call's output, in fp32 or wider


class OffCourse(Exception):
    """The loop has gone a way that a policy was not made for. The text says how."""


@dataclass
class History:
    """One denoiser call over the steps."""

    computed: list[tuple[Step, Values]] = field(default_factory=list)  # oldest first
    predicted: list[Step] = field(default_factory=list)  # since the last of those

    def record(self, step: Step, values: Values, memory: int) -> None:
        """A second-order solver repeats a noise level, and the later output stands for both."""
        others = (each for each in self.computed if each[0].noise_level != step.noise_level)
        self.computed, self.predicted = [*others, (step, values)][-memory:], []


class Policy:
    """For one loop. This base holds each output until the next is computed."""

    saving = "steps predicted"  # in the report's words
    needs, memory = 1, 1  # computed outputs: the fewest to predict from, and the most to keep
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

    def check(self, index: int, restart: str | None) -> None:
        """Called as each step ends, with the reason if its history was lost. It may raise `OffCourse`."""


class Rule(Policy):
    """The default. It needs no calibration.

        computed:   a       b               c
        predicted:              .   .   .       extrapolated from a and b
        at c, the line from b to c shows what those missed, and c's output carries the difference

    Fresh noise cannot be extrapolated, so for a `noisy` sampler it holds the estimate of the clean image.
    """

    needs, memory = 2, 2

    def __init__(self, passes: str, noisy: bool = False) -> None:
        super().__init__(passes)
        self._noisy = noisy

    def predict(self, history: History, step: Step) -> Values:
        if self._noisy or len(history.computed) < 2:
            return super().predict(history, step)
        history.predicted.append(step)
        (_, older), (_, newer) = history.computed[-2:]
        return [a.lerp(b, 1 + _reach(history, step)) for a, b in zip(older, newer, strict=True)]

    def correct(self, history: History, step: Step, values: Values) -> Values:
        gap = history.predicted
        distance = sum(each.size for each in gap)
        if not distance or step.noise_level == (start := history.computed[-1][0].noise_level):
            return values
        (_, older), (_, newer) = history.computed[-2:]
        scale = GAIN / max(step.size, distance / MAX_LEVERAGE)
        due = scale * sum(each.size * (start - each.noise_level) / (start - step.noise_level) for each in gap)
        given = scale * sum(each.size * _reach(history, each) for each in gap)
        return [c + due * (c - b) - given * (b - a) for a, b, c in zip(older, newer, values, strict=True)]


class Calibrated(Rule):
    """A profile's entry. Its fitted solver, if it has one, takes the place of the rule's correction."""

    saving, needs = "steps predicted by a profile", 1

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry.passes, entry.fitted_for.noisy)
        self.restarts, self._weights = entry.restarts, entry.weights
        self._solvers = [Solver(self._noisy) for _ in entry.weights]

    def correct(self, history: History, step: Step, values: Values) -> Values:
        return values if self._weights else super().correct(history, step, values)

    def move(self, index: int, stream: int, latents: Tensor, output: Tensor, result: Tensor) -> Tensor:
        if stream >= len(self._solvers):
            if self._solvers and not index:  # one that steps only later belongs to another stage
                raise OffCourse("the loop steps more schedulers than in the calibrated runs")
            return result
        if (found := self._solvers[stream].step(self.passes, index, latents, output, result)) is None:
            return result
        segment, terms = found
        return moved(terms, self._weights[stream][segment])

    def check(self, index: int, restart: str | None) -> None:
        if restart and index not in self.restarts:
            raise OffCourse(f"at step {index} {restart}, unlike in the calibrated runs")
        if not restart and index in self.restarts:
            raise OffCourse(f"the model or the branches did not change at step {index}, as in the calibrated runs")


def _reach(history: History, step: Step) -> float:
    """How much of the last change to repeat. It fades, since an old slope says little about a far step."""
    (older, _), (newer, _) = history.computed[-2:]
    trust = 1 / (1 + ((step.progress - older.progress) / HORIZON) ** 2)
    return trust * (newer.noise_level - step.noise_level) / (older.noise_level - newer.noise_level)
