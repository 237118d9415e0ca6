"""The policy of a profile's entry."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from .entry import Entry
from .gauge import Reading
from .policy import History, MissesDiffer, OffCourse, Read, Values
from .rule import Rule
from .schedule import SKIPPED, Loop, Step, segments
from .solver import Solver, moved

HORIZON = 0.17  # the time on `_clock` after which a line's slope counts by half
CHECKS = (0.4, 0.67, 0.9)  # of the computed steps, after which the misses are read
MAX_DRIFT, SAMPLE_DRIFT = 3.5, 3.0  # dB by which misses may differ from the calibrated ones, and one sample's more


class Calibrated(Rule):
    """The entry's passes. Its fitted solver, if it has one, moves the latents before each computed step."""

    saving, needs = "steps predicted by a profile", 1

    def __init__(self, loop: Loop, entry: Entry) -> None:
        super().__init__(loop if entry.predictor == "curves" else replace(loop, second=None), entry.passes)
        self.restarts, self._weights = entry.restarts, entry.weights
        self._solvers = [Solver(loop.noisy) for _ in entry.weights]
        self._is_linear = entry.predictor == "line"
        if self._is_linear:
            self.memory = 2
        self._misses = entry.misses
        starts = [segment.start for segment in segments(entry.passes)]
        self._checks = {starts[int(share * (len(starts) - 1))] for share in CHECKS}
        self._departure: OffCourse | None = None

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

    def review(self, index: int, read: Read) -> None:
        if not self._misses or SKIPPED not in self.passes or index not in self._checks:
            return
        for reading, calibrated in zip(read(), self._misses, strict=False):
            if _drift(reading, calibrated.roughness) > MAX_DRIFT + SAMPLE_DRIFT / len(reading.jumps) ** 0.5:
                self._departure = MissesDiffer(
                    "its predictions miss otherwise than the calibrated ones did, as they may after a LoRA, a "
                    "fine-tune or quantising, or with prompts of another kind"
                )

    def begin(self, index: int) -> None:
        # A segment's move takes back what the rule's correction counted twice, so none is left half done.
        if self._departure and self.passes[index] != SKIPPED:
            raise self._departure

    def check(self, index: int, restart: str | None) -> None:
        if restart and index not in self.restarts:
            raise OffCourse(f"at step {index} {restart}, unlike in the calibrated runs")
        if not restart and index in self.restarts:
            raise OffCourse(f"the model or the branches did not change at step {index}, as in the calibrated runs")

    def _clock(self, step: Step) -> float:
        return (self.loop.steps[0].noise_level - step.noise_level) ** 0.3 - 0.25 * step.noise_level**0.5


def _drift(reading: Reading, calibrated: tuple[float, ...]) -> float:
    """In dB: the root mean square, over the gaps so far, of how the batch's median differs."""
    count = min(len(reading.gaps), len(calibrated))
    difference = np.median(reading.roughness[:, :count] - calibrated[:count], 0, keepdims=True)
    return float(reading.average(difference**2, memory=np.inf)[0] ** 0.5)
