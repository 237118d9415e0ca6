"""Stand in the place of a profile's follower, to see what the scheduler is given and what it returns."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from cfgcache.budget import Step
from cfgcache.budget.entry import Entry, Setting
from cfgcache.budget.fitting import gram, points
from cfgcache.budget.schedule import FULL
from cfgcache.context import Context

from ...common.trees import tensors
from ...diffusers.batching import Arguments, crop
from ...diffusers.layers.budget.follower import Follower
from ...diffusers.layers.budget.mix import ConditionalBranch


class CannotCalibrate(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"this call cannot be calibrated: {reason}")


class Stop(BaseException):
    """Ends a call that has shown what was wanted. No pipeline catches it."""


@dataclass
class Trajectory:
    """Stock's first loop on one sample. The tensors are `points`, with one for each step."""

    setting: Setting
    steps: tuple[Step, ...]
    restarts: dict[int, str] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)  # that the denoiser computed in each step
    latents: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    results: dict[int, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # by scheduler
    gaps: dict[int, Tensor] = field(default_factory=dict)  # between the branches, in the steps that have several


class Recorder(Follower):
    """Runs every step, and keeps the tensors of the first `kept`. With `stop`, it ends the call after those."""

    def __init__(self, context: Context, rows_run: Callable[[], int], kept: int, stop: bool) -> None:
        super().__init__(context)
        self._rows_run, self._rows_before, self._kept, self._stops = rows_run, rows_run(), kept, stop
        self._loops = 0
        self.trajectory: Trajectory

    @property
    def needs_conditional(self) -> bool:
        return self._kept > 1

    def restart(self, step: int, reason: str) -> bool:
        self.trajectory.restarts.setdefault(step, reason)
        return True

    def end_step(self, step: int, conditional: ConditionalBranch | None) -> None:
        super().end_step(step, conditional)
        if self._loops == 1:
            self.trajectory.rows.append(self._rows_run() - self._rows_before - sum(self.trajectory.rows))
            if conditional and step < self._kept:
                self.trajectory.gaps[step] = points(conditional.gap())

    def after_step(self, arguments: Arguments, output: Any) -> Any:
        trajectory, scheduler = self.trajectory if self._loops == 1 else None, self._scheduler
        self._scheduler += 1
        if trajectory is None or self._step >= self._kept or (self._step and scheduler not in trajectory.results):
            return output
        sample, result = arguments["sample"], tensors(output)[0]
        if result.shape != sample.shape or (not scheduler and sample.shape[1:] != trajectory.setting.latents):
            raise CannotCalibrate("its latents change their shape within the loop")
        trajectory.results[scheduler].append(points(result))
        if not trajectory.results[scheduler][-1].isfinite().all():
            raise CannotCalibrate("stock's latents are not finite; try a wider dtype")
        if not scheduler:
            trajectory.latents.append(points(sample))
            trajectory.outputs.append(points(crop(arguments["model_output"], sample.shape)))
        if self._stops:
            raise Stop
        return output

    def _find(self, setting: Setting, steps: tuple[Step, ...]) -> Entry:
        self._loops += 1
        if self._loops == 1:
            self.trajectory = Trajectory(setting, steps)
        elif difference := self.trajectory.setting.difference(setting):
            raise CannotCalibrate(f"it has several denoising loops, and in a later one {difference}")
        return Entry(setting, FULL * len(steps))


class Fitter(Follower):
    """Follows an entry as far as it has weights, and stops with the Gram matrices that the next ones are fitted to."""

    def __init__(self, context: Context, stock: Trajectory) -> None:
        super().__init__(context)
        self._stock = stock
        self.grams: list[np.ndarray] = []  # by scheduler

    def _move(self, terms: list[Tensor], weights: tuple[tuple[float, ...], ...], segment: int) -> Tensor:
        if segment < len(weights):
            return super()._move(terms, weights, segment)
        sampled = [points(term) for term in terms]
        self.grams.append(gram([*sampled, self._stock.results[len(self.grams)][self._step] - sampled[0]]))
        if not np.isfinite(self.grams[-1]).all():
            raise CannotCalibrate("its latents are not finite under this budget; try a wider dtype")
        if len(self.grams) == len(self._stock.results):
            raise Stop
        return terms[0]
