"""The schedulers that a loop steps, such as one for video and one for sound, each with a gauge."""

from typing import Any

import torch
from torch import Tensor

from cfgcache.budget import Loop, Policy
from cfgcache.budget.estimate import Reading
from cfgcache.budget.gauge import Gauge
from cfgcache.distributed import Group

from ....common.fallback import attempt
from ....common.trees import tensors
from ...batching import Arguments
from .history import BranchHistory
from .observer import SchedulerStep
from .sampler import Sampler


class Streams:
    """Of one loop. It outlasts the loop, since it is read once the call has ended."""

    def __init__(self, sampler: Sampler, calls: list[BranchHistory], gain: float | None, group: Group | None) -> None:
        """`calls` are the first step's, and `gain` is the decoder's."""
        self.sampler, self._gain, self._group = sampler, gain, group
        self.policy: Policy | None = None  # the last
        self._loop = sampler.loop(any(call.is_conditioned for call in calls))
        self._rows = sum(call.rows for call in calls)
        self._outputs = [(output, 1 if call.listed else call.rows) for call in calls for output in tensors(call.form)]
        self._gauges: dict[int, Gauge] = {}
        self._device = torch.device("cpu")

    def observe(self, scheduler: Any, arguments: Arguments, step: SchedulerStep, is_computed: bool) -> None:
        if not step.index and step.output.shape == step.latents.shape and step.latents.numel():
            dtypes = [step.latents.dtype, *(output.dtype for output, _ in self._outputs)]
            narrowest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
            loop = self._loop_of(scheduler, arguments) if step.stream else self._loop
            self._gauges[step.stream] = Gauge(loop, self._count_samples(step.latents), self._gain, narrowest)
            self._device = step.latents.device
        if gauge := self._gauges.get(step.stream):
            gauge.observe(step.index, is_computed, step.restart is not None, step.latents, step.output)

    def read(self) -> list[Reading]:
        """The same on every rank, so that all decide alike."""
        readings = self.read_own()
        return self._group.agree(readings, self._device) if self._group else readings

    def read_own(self) -> list[Reading]:
        return [gauge.read() for gauge in self._gauges.values()]

    def _loop_of(self, scheduler: Any, arguments: Arguments) -> Loop:
        own, _ = attempt(lambda: Sampler(None, scheduler, arguments, None).loop(self._loop.conditioned), None)
        return own if own and len(own.steps) == len(self._loop.steps) else self._loop

    def _count_samples(self, latents: Tensor) -> int:
        """Some pipelines give their scheduler a row for each frame or token."""
        if latents.ndim and not self._rows % len(latents):
            return len(latents)
        sizes = (output.numel() // rows for output, rows in self._outputs)
        return next((latents.numel() // size for size in sizes if size and not latents.numel() % size), 1)
