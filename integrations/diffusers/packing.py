"""Runs the branches that a pipeline calls one by one in a single forward, which reads each weight once."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from diffusers.utils.torch_utils import empty_device_cache
from torch import Tensor

from cfgcache.context import Context

from ..common.fallback import Unsupported, is_out_of_memory
from ..common.hooks import tensors
from . import internals
from .condition import Condition, copied
from .denoiser import Denoiser
from .family import Arguments
from .roles import image_tokens
from .siblings import Siblings
from .trees import map_tensors, take_rows

# The most image tokens in one call for which pack="auto" packs.
UNDERFILLED_TOKENS = 2048  # about 720 px; a larger call fills a GPU by itself
SLOW_WEIGHT_TOKENS = 16384  # 2048 px; beyond that, fetching the weights is a small part of a pass


class Pass(Protocol):
    def __call__(self, arguments: Arguments, branches: Sequence[Arguments] = ()) -> Any:
        """`branches` are the calls that a packed one stands for."""


class Packer:
    def __init__(self, denoiser: Denoiser, call: Context) -> None:
        self._denoiser, self._family, self._call = denoiser, denoiser.family, call
        options = call.options
        # With predict="guidance" most steps run one branch, and the first call cannot know whether others will.
        self._active = bool(self._family.pack and options.pack and (options.budget == 1 or options.predict == "all"))
        slow = self._active and options.pack == "auto" and internals.has_slow_weights(denoiser.model)
        self._limit = None if options.pack is True else SLOW_WEIGHT_TOKENS if slow else UNDERFILLED_TOKENS
        self.release()

    @property
    def nbytes(self) -> int:
        return self._siblings.nbytes + sum(tensor.nbytes for tensor in tensors(list(self._merged.values())))

    def release(self) -> None:
        self._siblings = Siblings(self._denoiser.model)
        self._merged: dict[tuple[Condition, ...], Arguments] = {}  # for the branches that were last packed

    def forward(self, arguments: Arguments, run: Pass, undisturbed: bool) -> Any:
        latents = arguments[self._family.latents]
        if not self._active or (self._limit and image_tokens(latents) > self._limit):
            return run(arguments)
        branches, kept = self._siblings.meet(arguments, undisturbed), self._siblings.kept
        if branches[0] in kept:
            self._call.report.passes_packed += 1
        elif len(branches) == 1 or not self._pack(tuple(branches), run):
            return run(arguments)
        return kept.pop(branches[0])

    def _pack(self, siblings: tuple[Condition, ...], run: Pass) -> bool:
        moving = self._siblings.moving
        latents, count = moving[self._family.latents], len(siblings)
        rows, listed = len(latents), isinstance(latents, list)
        warn = self._call.options.pack is True
        try:
            if reason := self._denoiser.why_not_plain:
                raise Unsupported(reason)
            assert self._family.pack
            branches = [branch.values for branch in siblings]
            self._merged = {siblings: self._merged.get(siblings) or self._family.pack(branches, rows)}
            repeated = {name: _repeat(value, rows, count, listed) for name, value in moving.items()}
            output = run(self._merged[siblings] | repeated, branches)
        except Unsupported as refusal:
            reason = str(refusal)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            reason, warn = "together they do not fit in memory", True
        else:
            for place, branch in enumerate(siblings):
                own = take_rows(output, rows * count, slice(place * rows, (place + 1) * rows), listed)
                self._siblings.kept[branch] = copied(own)  # a view would keep the other rows alive
            self._call.note("branches packed")
            return True
        self._active = False
        self.release()
        empty_device_cache()  # out here the failed pass's activations are gone
        reason = f"the branches cannot be packed, since {reason}"
        if warn:
            self._call.fall_back(reason, "running branches one by one")
        self._call.note_fallback(reason)
        return False


def _repeat(value: Any, rows: int, count: int, listed: bool) -> Any:
    def repeat(tensor: Tensor) -> Tensor:
        is_broadcast = tensor.ndim == 0 or len(tensor) == 1 < rows  # as a time may be
        return tensor if is_broadcast else torch.cat([tensor] * count)

    return value * count if listed and isinstance(value, list) else map_tensors(repeat, value)
