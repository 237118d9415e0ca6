"""The exact mode within one call: a cache for each condition of each denoiser of a supported family."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.utils.torch_utils import empty_device_cache
from torch import nn

from cfgcache.context import Context

from ..common import modules
from ..common.fallback import Unsupported, is_out_of_memory
from .condition import Condition, same
from .denoiser import Denoiser, find_denoisers
from .families import FAMILIES
from .family import PACKING, Arguments, Plan
from .packing import Packer
from .passes import planned
from .stages import Stages

Forward = Callable[[Arguments], Any]


@dataclass(eq=False)
class _Entry:
    denoiser: Denoiser
    condition: Condition
    plan: Plan
    time: Any = None  # of its last pass
    nbytes: int = 0


class Exact:
    def __init__(self, pipe: Any, call: Context, runs_user_code: bool) -> None:
        self._runs_user_code = runs_user_code  # which can change a denoiser between its passes
        self._call = call
        self._denoisers: dict[nn.Module, Denoiser] = {}  # those still on the fast path
        self._entries: list[_Entry] = []  # least recently used first, which in a guidance loop is the next one due
        self._find(pipe)
        self._stages = {denoiser: Stages(denoiser, call) for denoiser in self._denoisers.values()}
        self._packers = {denoiser: Packer(denoiser, call) for denoiser in self._denoisers.values()}

    @property
    def models(self) -> list[nn.Module]:
        return list(self._denoisers)

    def release(self) -> None:
        self._evict()
        for denoiser in self._packers:
            self._packers[denoiser].release()
            self._stages[denoiser].release()

    def _evict(self, keep: Callable[[_Entry], bool] = lambda entry: False) -> None:
        entries, self._entries = self._entries, []
        for entry in entries:
            if keep(entry):
                self._entries.append(entry)
            else:
                # A traceback can keep these objects alive for long, so empty them.
                vars(entry.plan).clear()
                vars(entry.condition).clear()

    def forward(self, model: nn.Module, stock: Forward, arguments: Arguments) -> Any:
        if denoiser := self._denoisers.get(model):
            try:
                return self._answer(denoiser, stock, arguments)
            except Unsupported as refusal:
                reason = str(refusal)
                del self._denoisers[model]
                self.release()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or denoiser.block_cache:  # which would count the pass twice
                    raise
                reason = "the cache does not fit in memory"
                self._denoisers.clear()
                self.release()
            # Out here the failed pass's activations are gone.
            empty_device_cache()
            self._call.fall_back(reason)
        return stock(arguments)

    def _find(self, pipe: Any) -> None:
        # Under a budget or a group, a model with no exact saving is the usual case, and no cause for a warning.
        options = self._call.options
        unknown = self._call.note_fallback if options.budget < 1 or options.group is not None else self._call.fall_back
        models = find_denoisers(pipe)
        if not models:
            unknown(f"{type(pipe).__name__} has no unet or transformer")
        for model in models:
            try:
                denoiser = self._denoisers[model] = Denoiser(model)
            except Unsupported as refusal:
                (self._call.fall_back if type(modules.unwrapped(model)) in FAMILIES else unknown)(str(refusal))
                continue
            if denoiser.family.name not in self._call.report.families:
                self._call.report.families.append(denoiser.family.name)

    def _answer(self, denoiser: Denoiser, stock: Forward, arguments: Arguments) -> Any:
        undisturbed = denoiser.settled and not self._runs_user_code
        if not undisturbed and denoiser.inspect():
            self.release()
        run = functools.partial(self._pass, denoiser, stock, undisturbed)
        output = self._packers[denoiser].forward(arguments, run, undisturbed)
        parts: list[Packer | Stages] = [*self._packers.values(), *self._stages.values()]
        held = sum(entry.nbytes for entry in self._entries) + sum(part.nbytes for part in parts)
        if held > self._call.report.cache_bytes:
            self._call.note_cache(held, [cache for entry in self._entries for cache in entry.plan.caches])
        return output

    def _pass(
        self,
        denoiser: Denoiser,
        stock: Forward,
        undisturbed: bool,
        arguments: Arguments,
        branches: Sequence[Arguments] = (),
    ) -> Any:
        entry, first = self._recognise(denoiser, arguments, branches, undisturbed)
        plan = entry.plan
        if not undisturbed and "" not in denoiser.family.sources:  # its image stages' weights are not watched
            self._stages[denoiser].release()
        try:
            stand_ins = self._stages[denoiser].stand_ins(plan, arguments)
            # The UNet pops from a list that it is given, and a failed pass is run again.
            arguments = {name: list(value) if type(value) is list else value for name, value in arguments.items()}
            arguments |= plan.arguments(arguments, first)
            arguments.pop(PACKING, None)
            with planned(plan, denoiser, stand_ins):
                output = plan.output(stock(arguments))
        except BaseException:
            self._evict()  # the cache may be half filled
            self._stages[denoiser].release()
            raise
        if not entry.nbytes:
            entry.nbytes = plan.nbytes + entry.condition.nbytes
        self._record(plan, first)
        return output

    def _recognise(
        self, denoiser: Denoiser, arguments: Arguments, branches: Sequence[Arguments], undisturbed: bool
    ) -> tuple[_Entry, bool]:
        """The entry for this condition, and whether its cache has yet to be filled."""
        family = denoiser.family
        time = arguments.get(family.time)
        checks = [Condition.is_untouched, Condition.matches] if undisturbed else [Condition.matches]
        own = [entry for entry in self._entries if entry.denoiser is denoiser]
        entry = next((entry for check in checks for entry in own if check(entry.condition, arguments)), None)
        first = entry is None
        if entry is None:
            plan = family.plan(denoiser.model, arguments, self._call, len(denoiser.layers))
            denoiser.admit(plan, arguments)
            parts = [other.plan for branch in branches for other in own if other.condition.matches(branch)]
            first = not (len(parts) == len(branches) > 0 and plan.adopt(parts))
            # Keep only this step's branches, so that a callback that edits the prompt cannot pile caches up.
            self._evict(keep=lambda other: _is_same_time(other.time, time))
            entry = _Entry(denoiser, Condition(arguments, (*family.condition, PACKING), family.bulky), plan)
        else:
            self._entries.remove(entry)
        entry.time = time
        self._entries.append(entry)
        return entry, first

    def _record(self, plan: Plan, first: bool) -> None:
        report = self._call.report
        report.stock_condition_tokens += plan.stock_tokens
        report.condition_tokens += plan.tokens * (first or plan.recurs)
        for saving in plan.applied:
            self._call.note(saving)
        if type(plan) is not Plan or plan.stages:
            report.caches_built += first
            report.passes_from_cache += not first


def _is_same_time(a: Any, b: Any) -> bool:
    """Whatever the batch size, and although some tokens of a video may stay at time 0."""
    return same(*(time.max() if isinstance(time, torch.Tensor) and time.numel() else time for time in (a, b)))
