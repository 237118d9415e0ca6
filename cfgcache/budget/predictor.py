"""Predicts a skipped step from the last two real ones, and makes up for the error at the next.

    real:       a       b               c
    predicted:              .   .   .       extrapolated from a and b
    at c, the line from b to c shows what those missed, and c's output carries the difference

Every coefficient comes from the schedule, so no sample of a batch affects another.
"""

from torch import Tensor

from .schedule import Step

HORIZON = 0.17  # the progress after which a slope counts by half
GAIN = 0.85  # the denoiser undoes part of an error by itself
MAX_LEVERAGE = 200  # some schedules end on a step of size 0, or nearly


class History:
    """The outputs of one denoiser call over the steps, as lists of tensors in fp32 or wider."""

    def __init__(self) -> None:
        self._real: list[tuple[Step, list[Tensor]]] = []  # the last two
        self._skipped: list[Step] = []  # since then

    @property
    def empty(self) -> bool:
        return not self._real

    @property
    def ready(self) -> bool:
        return len(self._real) == 2

    def clear(self) -> None:
        self._real, self._skipped = [], []

    def record(self, step: Step, values: list[Tensor]) -> None:
        self._real = [*[real for real in self._real if real[0].level != step.level][-1:], (step, values)]
        self._skipped = []

    def latest(self) -> list[Tensor]:
        return self._real[-1][1]

    def predict(self, step: Step) -> list[Tensor]:
        if not self.ready:
            return [value.clone() for value in self.latest()]
        self._skipped.append(step)
        (_, older), (_, newer) = self._real
        return [a.lerp(b, 1 + self._reach(step)) for a, b in zip(older, newer, strict=True)]

    def correct(self, step: Step, values: list[Tensor]) -> list[Tensor]:
        """A real step's values plus what the predictions since the last one missed. The same list if nothing."""
        distance = sum(skipped.size for skipped in self._skipped)
        if not distance or step.level == self._real[-1][0].level:
            return values
        (_, older), ((level, _, _), newer) = self._real
        scale = GAIN / max(step.size, distance / MAX_LEVERAGE)
        due = scale * sum(skipped.size * (level - skipped.level) / (level - step.level) for skipped in self._skipped)
        given = scale * sum(skipped.size * self._reach(skipped) for skipped in self._skipped)
        return [c + due * (c - b) - given * (b - a) for a, b, c in zip(older, newer, values, strict=True)]

    def _reach(self, step: Step) -> float:
        """How much of the last change to repeat. It fades, since an old slope says little about a far step."""
        (older, _), (newer, _) = self._real
        trust = 1 / (1 + ((step.progress - older.progress) / HORIZON) ** 2)
        return trust * (newer.level - step.level) / (older.level - newer.level)
