"""The policy of a profile's entry."""

from torch import Tensor

from .entry import Entry
from .policy import History, OffCourse, Values
from .rule import Rule
from .schedule import Loop, Step
from .solver import Solver, moved

HORIZON = 0.17  # the time on `_clock` after which a line's slope counts by half


class Calibrated(Rule):
    """The entry's passes. Its fitted solver, if it has one, moves the latents before each computed step."""

    saving, needs = "steps predicted by a profile", 1

    def __init__(self, loop: Loop, entry: Entry) -> None:
        super().__init__(loop, entry.passes)
        self.restarts, self._weights = entry.restarts, entry.weights
        self._solvers = [Solver(loop.noisy) for _ in entry.weights]
        self._is_linear = entry.predictor == "line"
        if self._is_linear:
            self.memory = 2

    def predict(self, history: History, step: Step) -> Values:
        if not self._is_linear or self.loop.noisy:
            return super().predict(history, step)
        if len(history.computed) < 2:
            return [value.clone() for value in history.computed[-1][1]]
        (older, first), (newer, second) = history.computed
        trust = 1 / (1 + ((self._clock(step) - self._clock(older)) / HORIZON) ** 2)
        reach = trust * (newer.noise_level - step.noise_level) / (older.noise_level - newer.noise_level)
        return [a.lerp(b, 1 + reach) for a, b in zip(first, second, strict=True)]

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

    def _clock(self, step: Step) -> float:
        return (self.loop.steps[0].noise_level - step.noise_level) ** 0.3 - 0.25 * step.noise_level**0.5
