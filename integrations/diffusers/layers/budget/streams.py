"""The schedulers that a loop steps, such as one for video and one for sound."""

from typing import Any

import torch
from torch import Tensor

from cfgcache.budget import Loop
from cfgcache.budget.gauge import Gauge, Reading
from cfgcache.distributed import Group

from ....common.fallback import Unsupported, as_unsupported
from ....common.trees import tensors
from ...passes.batching import Arguments, crop
from .history import BranchHistory
from .observer import SchedulerStep
from .sampler import Sampler


class Streams:
    """Holds those of one loop. It outlasts the loop, since it is read once the call has ended."""

    def __init__(self, sampler: Sampler, calls: list[BranchHistory], is_gauged: bool, group: Group | None) -> None:
        """`calls` are the first step's. Only a profile needs its misses gauged."""
        self._scheduler = sampler.scheduler
        self._is_gauged = is_gauged
        self._group = group
        self._loop = sampler.loop
        self._rows = sum(call.rows for call in calls)
        outputs = ((output, 1 if call.listed else call.rows) for call in calls for output in tensors(call.form))
        self._sample_sizes = [output.numel() // rows for output, rows in outputs]
        self._gauges: dict[int, Gauge] = {}
        self._device = torch.device("cpu")
        self.samples = 1

    def admit(self, scheduler: Any, arguments: Arguments, stream: int) -> None:
        """Raises `Unsupported` for a further scheduler, yet to step, whose steps cannot be predicted."""
        latents = arguments["sample"]
        if scheduler is self._scheduler or not _is_denoised(latents, crop(arguments["model_output"], latents.shape)):
            return
        with as_unsupported(f"{type(scheduler).__name__} is not a scheduler that cfgcache can read"):
            own = Sampler(None, scheduler, arguments, None).loop
        steps = self._loop_of(stream).steps[:-1]
        if own.noisy != self._loop.noisy or own.steps[: len(steps)] != steps:
            raise Unsupported("the loop steps another scheduler, whose noise cannot be followed")

    def observe(self, step: SchedulerStep, is_computed: bool) -> None:
        if not step.index and _is_denoised(step.latents, step.output):
            samples = self._count_samples(step.latents)
            if not step.stream:
                self.samples = samples
                self._device = step.latents.device
            if self._is_gauged:
                self._gauges[step.stream] = Gauge(self._loop_of(step.stream), samples)
        if gauge := self._gauges.get(step.stream):
            gauge.observe(step.index, is_computed, step.restart is not None, step.latents, step.output)

    def read(self) -> list[Reading]:
        """Returns a reading for each stream. They are the same on every rank, so that all decide alike."""
        readings = [gauge.read() for gauge in self._gauges.values()]
        return self._group.agree(readings, self._device) if self._group else readings

    def _loop_of(self, stream: int) -> Loop:
        return self._loop.second if stream == 1 and self._loop.second else self._loop

    def _count_samples(self, latents: Tensor) -> int:
        """Returns the batch's size. Some pipelines give their scheduler a row for each frame or token."""
        if latents.ndim and not self._rows % len(latents):
            return len(latents)
        return next((latents.numel() // size for size in self._sample_sizes if size and not latents.numel() % size), 1)


def _is_denoised(latents: Tensor, output: Tensor) -> bool:
    return output.shape == latents.shape and latents.numel() > 0
