"""The schedulers that a loop steps, such as one for video and one for sound, each with a gauge."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cfgcache.budget import Loop, Policy
from cfgcache.budget.estimate import Reading
from cfgcache.budget.gauge import Gauge
from cfgcache.distributed import Group

from ....common.fallback import Unsupported, as_unsupported
from ....common.trees import tensors
from ...batching import Arguments
from ...branches import BRANCH_ADDED
from ...signature import SOUND, VIDEO
from .history import BranchHistory
from .observer import SchedulerStep
from .sampler import Sampler


class Destination(NamedTuple):
    """What becomes of a stream's latents."""

    name: str
    gain: float | None  # of its decoder, in dB; None if the user gets the latents


class Streams:
    """Of one loop. It outlasts the loop, since it is read once the call has ended."""

    def __init__(
        self, sampler: Sampler, calls: list[BranchHistory], destinations: list[Destination], group: Group | None
    ) -> None:
        """`calls` are the first step's."""
        self.sampler, self._destinations, self._group = sampler, destinations, group
        self.policy: Policy | None = None  # the last
        self._loop = sampler.loop(any(call.is_conditioned for call in calls))
        self._rows = sum(call.rows for call in calls)
        self._outputs = [(output, 1 if call.listed else call.rows) for call in calls for output in tensors(call.form)]
        self._gauges: dict[int, Gauge] = {}
        self._device = torch.device("cpu")

    def observe(self, scheduler: Any, arguments: Arguments, step: SchedulerStep, is_computed: bool) -> None:
        """Raises `Unsupported` for a scheduler whose steps cannot be predicted."""
        if not step.index and step.output.shape == step.latents.shape and step.latents.numel():
            dtypes = [step.latents.dtype, *(output.dtype for output, _ in self._outputs)]
            narrowest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
            loop, gain = self._loop_of(scheduler, arguments, step.stream), self._destination(step.stream).gain
            self._gauges[step.stream] = Gauge(loop, self._count_samples(step.latents), gain, narrowest)
            # A prompt does not say when things happen.
            self._gauges[step.stream].is_open_ended |= self._destination(step.stream).name in (VIDEO, SOUND)
            self._device = step.latents.device
        if gauge := self._gauges.get(step.stream):
            gauge.is_open_ended |= step.restart == BRANCH_ADDED  # the layout was settled with no guidance
            gauge.observe(step.index, is_computed, step.restart is not None, step.latents, step.output)

    def read(self) -> list[Reading]:
        """The same on every rank, so that all decide alike."""
        readings = list(self.read_by_name().values())
        return self._group.agree(readings, self._device) if self._group else readings

    def read_by_name(self) -> dict[str, Reading]:
        offsets = dict(enumerate(self.policy.offsets if self.policy else ()))
        return {self._destination(at).name: gauge.read(offsets.get(at, 0)) for at, gauge in self._gauges.items()}

    def _destination(self, stream: int) -> Destination:
        known = self._destinations
        return known[stream] if stream < len(known) else Destination(f"stream {stream + 1}", None)

    def _loop_of(self, scheduler: Any, arguments: Arguments, stream: int) -> Loop:
        loop = self._loop.second if stream == 1 and self._loop.second else self._loop
        if scheduler is not self.sampler.scheduler:
            with as_unsupported(f"{type(scheduler).__name__} is not a scheduler that cfgcache can read"):
                own = Sampler(None, scheduler, arguments, None)
            if own.noisy != self._loop.noisy or own.steps[: len(loop.steps) - 1] != loop.steps[:-1]:
                raise Unsupported("the loop steps another scheduler, whose noise cannot be followed")
        return loop

    def _count_samples(self, latents: Tensor) -> int:
        """Some pipelines give their scheduler a row for each frame or token."""
        if latents.ndim and not self._rows % len(latents):
            return len(latents)
        sizes = (output.numel() // rows for output, rows in self._outputs)
        return next((latents.numel() // size for size in sizes if size and not latents.numel() % size), 1)
