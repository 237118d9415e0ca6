"""Observes a call for calibrating: its passes, and what the scheduler is given and returns."""

import io
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfgcache.budget import Loop, Policy
from cfgcache.budget.entry import Entry, Setting
from cfgcache.budget.fitting import gram, points
from cfgcache.budget.gauge import Reading
from cfgcache.budget.schedule import FULL
from cfgcache.budget.solver import Solver

from ...common.trees import blank, copied, first_object
from ...diffusers.audits.identity import weights_of
from ...diffusers.layers.budget.observer import Observer, SchedulerStep
from ...diffusers.passes.branches import DenoiserCall, Forward


class CannotCalibrate(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"this call cannot be calibrated: {reason}")


class Stop(BaseException):
    """Ends a call that has shown what was wanted. No pipeline catches it."""


@dataclass
class Trajectory:
    """Holds stock's first loop on one sample. The tensors are `points`, with one for each step."""

    setting: Setting
    loop: Loop
    weights_digest: str
    restarts: dict[int, str] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)  # that the denoiser computed in each step
    latents: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    results: dict[int, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # by stream


class Meter(Observer):
    """Counts the rows that the denoiser computes."""

    def __init__(self, on_rows: Callable[[int], None]) -> None:
        self._on_rows = on_rows
        self.rows = 0
        self.readings: list[Reading] = []

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        output = forward(call)
        if not call.spec.is_controlnet:
            self.rows += call.rows
            self._on_rows(call.rows)
        return output

    def on_readings(self, readings: list[Reading]) -> None:
        self.readings = readings

    def on_overspend(self, reason: str) -> None:
        raise CannotCalibrate(reason)


class Recorder(Meter):
    """Runs stock, and keeps the tensors of the first `kept` steps. With `stop`, it ends the call after one."""

    wants_exact_mode = False

    def __init__(self, on_rows: Callable[[int], None], kept: int, stop: bool, pipe: Any) -> None:
        super().__init__(on_rows)
        self._pipe = pipe
        self._kept = kept
        self._stops = stop
        self._loops = 0
        self.trajectory: Trajectory

    def policy(self, loop: Loop, setting: Callable[[], Setting]) -> Policy:
        self._loops += 1
        if self._loops == 1:
            self.trajectory = Trajectory(setting(), loop, weights_of(self._pipe))
        elif difference := self.trajectory.setting.difference(setting()):
            raise CannotCalibrate(f"it has several denoising loops, and in a later one {difference}")
        policy = Policy(FULL * len(loop.steps))
        policy.restarts = tuple(range(len(loop.steps)))
        return policy

    def on_step(self, step: SchedulerStep) -> None:
        if not self._loops:
            return
        trajectory = self.trajectory
        is_first = self._loops == 1
        if step.restart:
            trajectory.restarts.setdefault(step.index, step.restart)
        if is_first and not step.stream:
            trajectory.rows.append(self.rows - sum(trajectory.rows))
        if not is_first or step.index >= self._kept or (step.index and step.stream not in trajectory.results):
            return
        shape = step.latents.shape
        if step.result.shape != shape or (not step.stream and shape[1:] != trajectory.setting.latents):
            raise CannotCalibrate("its latents change their shape within the loop")
        trajectory.results[step.stream].append(result := points(step.result))
        if not result.isfinite().all():
            raise CannotCalibrate("stock's latents are not finite; try a wider dtype")
        if not step.stream:
            trajectory.latents.append(points(step.latents))
            trajectory.outputs.append(points(step.output))
        if self._stops:
            raise Stop


class Fitter(Meter):
    """Stops a call at the end of one segment, with the Gram matrices that its weights are fitted to.

    The passes before that segment are answered from `outputs`, on the host, to which it adds the new ones.
    """

    def __init__(
        self, on_rows: Callable[[int], None], entry: Entry, segment: int, stock: Trajectory, outputs: list[bytes]
    ) -> None:
        super().__init__(on_rows)
        self._passes = entry.passes
        self._segment = segment
        self._stock = stock
        self._outputs = outputs
        self._solvers = [Solver(entry.fitted_for.noisy) for _ in stock.results]
        self._place = 0
        self.grams: list[np.ndarray] = []  # by stream

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        place = self._place
        self._place += 1
        # Qwen-Image 2.1 hands its denoiser a K/V cache, which the first step fills.
        if place < len(self._outputs) and (call.step or first_object(call.arguments) is None):
            return copied(torch.load(io.BytesIO(self._outputs[place]), weights_only=False))  # our own bytes
        output = super().__call__(call, forward)
        if place == len(self._outputs):  # only a denoiser that is replayed too would read a ControlNet's
            torch.save(blank(output) if call.spec.is_controlnet else copied(output), buffer := io.BytesIO())
            self._outputs.append(buffer.getvalue())
        return output

    def on_step(self, step: SchedulerStep) -> None:
        if step.stream >= len(self._solvers):
            return
        sampled = map(points, (step.latents, step.output, step.result))
        segment, terms = self._solvers[step.stream].step(self._passes, step.index, *sampled) or (None, [])
        if segment != self._segment:
            return
        self.grams.append(gram([*terms, self._stock.results[step.stream][step.index] - terms[0]]))
        if not np.isfinite(self.grams[-1]).all():
            raise CannotCalibrate("its latents are not finite under this budget; try a wider dtype")
        if len(self.grams) == len(self._solvers):
            raise Stop
