"""The policy of a profile's entry."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from .constants import NOISY, Prior, smooth_constants
from .entry import Entry, Setting
from .gauge import Reading
from .policy import History, MissesDiffer, OffCourse, Policy, Query, Read, Values
from .rule import Rule
from .schedule import SKIPPED, Loop, Step, segments
from .solver import Solver, moved
from .windows import Windows

HORIZON = 0.17  # the time on `_clock` after which a line's slope counts by half
CHECKS = (0.4, 0.67, 0.9)  # of the computed steps, after which the misses are read
MAX_DRIFT = 3.5  # dB by which misses may differ from the calibrated ones
SAMPLE_DRIFT = 3.0  # and by which one sample's may differ more

# The rule's constants before version 4, whose files do not record them
FIRST_CONDITIONED_PRIOR = Prior(1.9, 0.045, 0.82, 0.2, 0.014, 0.28, 1.9, 0.64, 4.1)
FIRST_UNCONDITIONED_PRIOR = Prior(1.27, 0.0034, 0.82, 0.2, 0.007, -0.14, -0.62, 0.29, 1.9)


class Line(Policy):
    """Follows a line through the last two outputs, as profiles of version 1 were fitted to."""

    memory = 2

    def __init__(self, loop: Loop, passes: str) -> None:
        super().__init__(passes)
        self._first_level = loop.steps[0].noise_level

    def predict(self, history: History, step: Step) -> Values:
        if len(history.computed) < 2:
            return super().predict(history, step)
        (older, first), (newer, second) = history.computed
        trust = 1 / (1 + ((self._clock(step) - self._clock(older)) / HORIZON) ** 2)
        reach = trust * (newer.noise_level - step.noise_level) / (older.noise_level - newer.noise_level)
        return [a.lerp(b, 1 + reach) for a, b in zip(first, second, strict=True)]

    def _clock(self, step: Step) -> float:
        return (self._first_level - step.noise_level) ** 0.3 - 0.25 * step.noise_level**0.5


def unfitted_entry(loop: Loop, setting: Setting, passes: str, restarts: tuple[int, ...]) -> Entry:
    """Returns an entry that predicts as the default rule does today, and that will go on doing so."""
    if loop.queryable:
        return Entry(setting, passes, restarts, predictor="windows", constants=(NOISY.lead,))
    return Entry(setting, passes, restarts, constants=() if loop.noisy else tuple(smooth_constants(loop).prior))


def _predictor(loop: Loop, entry: Entry) -> Policy:
    if loop.noisy:
        has_windows = entry.predictor == "windows" and loop.queryable
        return Windows(loop, entry.passes, *entry.constants) if has_windows else Policy(entry.passes)
    if entry.predictor == "line":
        return Line(loop, entry.passes)
    if entry.predictor == "curve":
        loop = replace(loop, second=None)
    first_prior = FIRST_CONDITIONED_PRIOR if loop.conditioned else FIRST_UNCONDITIONED_PRIOR
    return Rule(loop, entry.passes, Prior(*entry.constants) if entry.constants else first_prior)


class Calibrated(Policy):
    """Runs the entry's passes. Its fitted solver, if it has one, moves the latents before each computed step."""

    saving = "steps predicted by a profile"

    def __init__(self, loop: Loop, entry: Entry) -> None:
        super().__init__(entry.passes)
        self._predictor = _predictor(loop, entry)
        self._lacks_windows = entry.predictor == "windows" and not loop.queryable
        self.memory = self._predictor.memory
        self.restarts = entry.restarts
        self._weights = entry.weights
        self._solvers = [Solver(loop.noisy) for _ in entry.weights]
        self._misses = entry.misses
        starts = [segment.start for segment in segments(entry.passes)]
        self._checks = {starts[int(share * (len(starts) - 1))] for share in CHECKS}
        self._departure: OffCourse | None = None

    def predict(self, history: History, step: Step) -> Values:
        return self._predictor.predict(history, step)

    def observe(self, history: History, step: Step, latents: Tensor) -> None:
        self._predictor.observe(history, step, latents)

    def query(self, history: History, step: Step, latents: Tensor) -> Query | None:
        return self._predictor.query(history, step, latents)

    def correct(self, history: History, step: Step, values: Values) -> Values:
        return self._predictor.correct(history, step, values)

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
        if self._lacks_windows:
            raise OffCourse("its denoiser takes further inputs at each step, such as a ControlNet's")
        # The predictor's correction and the solver's move both mend a gap, and the move was fitted to allow for the
        # other. So the profile gives way only between two segments.
        if self._departure and self.passes[index] != SKIPPED:
            raise self._departure

    def check(self, index: int, restart: str | None) -> None:
        if restart and index not in self.restarts:
            raise OffCourse(f"at step {index} {restart}, unlike in the calibrated runs")
        if not restart and index in self.restarts:
            raise OffCourse(f"the model or the branches did not change at step {index}, as in the calibrated runs")


def _drift(reading: Reading, calibrated: tuple[float, ...]) -> float:
    """Returns in dB the root mean square, over the gaps so far, of how the batch's median differs."""
    count = min(len(reading.gaps), len(calibrated))
    difference = np.median(reading.roughness[:, :count] - calibrated[:count], 0, keepdims=True)
    return float(reading.average(difference**2, memory=np.inf)[0] ** 0.5)
