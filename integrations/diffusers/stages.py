"""Runs a stage of the denoiser once for each distinct input.

A text stage reads the condition alone, so its output is kept with the plan. An image stage reads only what the
branches have in common, so one branch's output serves the others, in the same batch or in the next call.
A stage is a chain of modules that feed each other. Only the last output is kept, and a skipped module returns that.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from cfgcache.context import Context

from ..common.fallback import Unsupported
from ..common.hooks import tensors
from .condition import copied, same
from .denoiser import Chain, Denoiser
from .family import Arguments, Plan
from .trees import map_tensors, take_rows

MAX_BRANCHES = 4

StandIns = dict[nn.Module, Callable[..., Any]]  # each is called with the module's forward, then its arguments
Kept = dict[Chain, tuple[Any, Any]]  # the inputs, for a family that is checked, and the output


@dataclass
class _Pass:
    """The last pass that computed its image stages."""

    inputs: Arguments
    rows: int
    listed: bool
    kept: Kept = field(default_factory=dict)


class Stages:
    def __init__(self, denoiser: Denoiser, call: Context) -> None:
        self._denoiser, self._family, self._call = denoiser, denoiser.family, call
        self._wanted: set[Chain] = set()  # those that a later call has been seen to need
        self._last: _Pass | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors([self._last.inputs, self._last.kept])) if self._last else 0

    def release(self) -> None:
        self._last = None

    def stand_ins(self, plan: Plan, arguments: Arguments) -> StandIns:
        stages = (*self._family.text_stages, *plan.text_stages)
        if reason := self._denoiser.why_nothing_is_skipped:
            if not plan.applied and (stages or self._family.image_inputs):  # nothing else is saved
                self._call.note_fallback(f"every stage runs, since {reason}")
            return {}
        found = self._image_stages(arguments)
        for chain in self._denoiser.chains(stages):
            self._call.note("text stages computed once")
            if chain in plan.stages:
                found |= {module: partial(self._reuse, plan.stages[chain], chain, module) for module in chain}
            else:
                found[chain[-1]] = partial(self._keep, plan.stages, chain, None)
        return found

    def _image_stages(self, arguments: Arguments) -> StandIns:
        stages = self._family.image_stages(self._denoiser.model, arguments)
        if stages is None:
            return {}
        chains, latents = self._denoiser.chains(stages), arguments[self._family.latents]
        inputs = {name: arguments.get(name) for name in self._family.image_inputs}
        now, last = _Pass(inputs, len(latents), isinstance(latents, list)), self._last
        if chains and last and (rows := _find(now, last)):
            if all(chain in last.kept for chain in chains):
                self._call.note("image stages shared")
                kept = {chain: take_rows(last.kept[chain], last.rows, rows, False) for chain in chains}
                return {
                    module: partial(self._reuse, kept[chain], chain, module) for chain in chains for module in chain
                }
            self._wanted.update(chains)

        found: StandIns = {}
        if chains and (period := _period(now)):
            self._call.note("image stages shared")
            found = {module: partial(self._repeat, now.rows, period) for chain in chains for module in chain}
        now.inputs, self._last = copied(inputs), now
        return found | {chain[-1]: partial(self._keep, now.kept, chain, found.get(chain[-1])) for chain in self._wanted}

    def _keep(self, kept: Kept, chain: Chain, inner: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        if chain in kept:
            raise Unsupported("a shared stage is called twice in one pass")
        inputs = copied((args, kwargs)) if self._family.checked else None
        output = inner(stock, *args, **kwargs) if inner else stock(*args, **kwargs)
        kept[chain] = inputs, copied(output)
        return output

    def _reuse(self, kept: Any, chain: Chain, module: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs, output = kept
        self._check(module, lambda: same(inputs, (args, kwargs)))
        return copied(output) if module is chain[-1] else output  # the model may write to what it gets

    def _repeat(self, rows: int, period: int, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._check(
            getattr(stock, "__self__", stock), lambda: _repeats(_Pass({"": (args, kwargs)}, rows, False), period)
        )
        if not any(tensor.shape[:1] == (rows,) for tensor in tensors((args, kwargs))):  # it reads a shared time
            return stock(*args, **kwargs)
        args, kwargs = take_rows((args, kwargs), rows, slice(period), False)
        output = stock(*args, **kwargs)
        if any(tensor.shape[:1] != (period,) for tensor in tensors(output)):
            raise Unsupported("an image stage's output does not have a row for each sample")
        return map_tensors(lambda tensor: torch.cat([tensor] * (rows // period)), output)

    def _check(self, module: Any, holds: Callable[[], bool]) -> None:
        if self._family.checked and not holds():
            raise Unsupported(f"the inputs of a shared {type(module).__name__} differ, against its family's word")


def _part(of: _Pass, start: int, rows: int) -> Any:
    return take_rows(of.inputs, of.rows, slice(start, start + rows), of.listed)


def _find(now: _Pass, last: _Pass) -> slice | None:
    """The rows of the last pass that had this pass's inputs."""
    starts = range(0, last.rows - now.rows + 1, now.rows)
    return next((slice(at, at + now.rows) for at in starts if same(_part(last, at, now.rows), now.inputs)), None)


def _repeats(now: _Pass, period: int) -> bool:
    return same(_part(now, 0, now.rows - period), _part(now, period, now.rows - period))


def _period(now: _Pass) -> int | None:
    """The rows of one branch, if the batch holds several with the same inputs."""
    periods = (now.rows // count for count in range(MAX_BRANCHES, 1, -1) if not now.rows % count)
    return next((period for period in periods if _repeats(now, period)), None)
