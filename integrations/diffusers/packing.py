"""Runs the branches that a pipeline calls one by one in a single forward, which reads each weight once.

Calls with the same latents and time are siblings. The first call of a step assumes the last step's siblings, and
a later call gets its result only once its own arguments prove equal to those assumed.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from diffusers.utils.torch_utils import empty_device_cache
from torch import Tensor

from cfgcache.plugin import Call

from ..refusals import Unsupported, is_out_of_memory
from ..watch import tensors
from . import internals
from .condition import Condition, copied, same
from .denoiser import Denoiser
from .family import Arguments
from .roles import moves
from .trees import map_tensors, take_rows

MAX_SIBLINGS = 4
# The most image tokens in one call for which pack="auto" packs.
UNDERFILLED_TOKENS = 2048  # about 720 px; a larger call fills a GPU by itself
SLOW_WEIGHT_TOKENS = 16384  # 2048 px; beyond that, fetching the weights is a small part of a pass


class Pass(Protocol):
    def __call__(self, arguments: Arguments, branches: Sequence[Arguments] = ()) -> Any:
        """`branches` are the calls that a packed one stands for."""


class Packer:
    def __init__(self, denoiser: Denoiser, call: Call) -> None:
        self._denoiser, self._family, self._call = denoiser, denoiser.family, call
        options = call.options
        # With predict="guidance" most steps run one branch, and the first call cannot know whether others will.
        self._active = bool(self._family.pack and options.pack and (options.budget == 1 or options.predict == "all"))
        slow = self._active and options.pack == "auto" and internals.has_slow_weights(denoiser.model)
        self._limit = None if options.pack is True else SLOW_WEIGHT_TOKENS if slow else UNDERFILLED_TOKENS
        self.release()

    @property
    def nbytes(self) -> int:
        held = tensors([self._moving, self._merged, self._kept])
        return sum(tensor.nbytes for tensor in held) + sum(branch.nbytes for branch in {*self._last, *self._made})

    def release(self) -> None:
        self._moving: Arguments | None = None  # this step's latents and time
        self._made: list[Condition] = []  # the other arguments of its calls so far
        self._last: list[Condition] = []  # and of the last step's
        self._merged: Arguments | None = None
        self._kept: dict[Condition, Any] = {}

    def forward(self, arguments: Arguments, run: Pass, undisturbed: bool) -> Any:
        latents = arguments[self._family.latents]
        if not self._active or (self._limit and _tokens(latents) > self._limit):
            return run(arguments)
        moving = {name: value for name, value in arguments.items() if moves(self._denoiser.model, name)}
        still = {name: value for name, value in arguments.items() if name not in moving}
        settled = False
        if len(self._made) > MAX_SIBLINGS or not same(self._moving, moving):
            # A branch that was new in the last step may be new in this one too, and would be computed twice.
            settled = not self._last or set(self._made) <= set(self._last)
            if self._made != self._last:
                self._last, self._merged = self._made, None
            self._moving, self._made, self._kept = copied(moving), [], {}

        due = (branch for branch in self._last if branch not in self._made and list(branch.values) == list(still))
        branch = next((branch for branch in due if branch.holds(still, undisturbed)), None) or Condition(still, still)
        self._made.append(branch)
        if branch in self._kept:
            self._call.report.passes_packed += 1
            return self._kept.pop(branch)
        if settled and 1 < len(self._last) <= MAX_SIBLINGS and branch is self._last[0] and self._pack(moving, run):
            return self._kept.pop(branch)
        return run(arguments)

    def _pack(self, moving: Arguments, run: Pass) -> bool:
        latents, count = moving[self._family.latents], len(self._last)
        rows, listed = len(latents), isinstance(latents, list)
        warn = self._call.options.pack is True
        try:
            if reason := self._denoiser.why_not_plain:
                raise Unsupported(reason)
            assert self._family.pack
            branches = [branch.values for branch in self._last]
            self._merged = self._merged or self._family.pack(branches, rows)
            repeated = {name: _repeat(value, rows, count, listed) for name, value in moving.items()}
            output = run(self._merged | repeated, branches)
        except Unsupported as refusal:
            reason = str(refusal)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            reason, warn = "together they do not fit in memory", True
        else:
            for place, branch in enumerate(self._last):
                own = take_rows(output, rows * count, slice(place * rows, (place + 1) * rows), listed)
                self._kept[branch] = copied(own)  # a view would keep the other branches' rows alive
            self._call.note("branches packed")
            return True
        self._active = False
        self.release()
        empty_device_cache()  # out here the failed pass's activations are gone
        reason = f"the branches cannot be packed, since {reason}"
        if warn:
            self._call.fall_back(reason, "running branches one by one")
        self._call.leave(reason)
        return False


def _repeat(value: Any, rows: int, count: int, listed: bool) -> Any:
    def repeat(tensor: Tensor) -> Tensor:
        is_broadcast = tensor.ndim == 0 or len(tensor) == 1 < rows  # as a time may be
        return tensor if is_broadcast else torch.cat([tensor] * count)

    return value * count if listed and isinstance(value, list) else map_tensors(repeat, value)


def _tokens(latents: Any) -> int:
    """Of [batch, tokens, width], or of [batch, channels, ...] in patches of 2 x 2."""
    return sum(part.numel() // (part.shape[2] if part.ndim == 3 else 4 * part.shape[1]) for part in tensors(latents))
