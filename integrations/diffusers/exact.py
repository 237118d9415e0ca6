"""The exact mode within one call: a cache for each condition of each denoiser of a supported family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import ModularPipeline
from diffusers.utils.torch_utils import empty_device_cache
from torch import nn

from cfgcache.plugin import Call

from .condition import Condition, same
from .denoiser import Denoiser, find_denoisers
from .families import FAMILIES
from .family import Arguments, Plan, Unsupported
from .passes import planned

Forward = Callable[[Arguments], Any]


@dataclass(eq=False)
class _Entry:
    denoiser: Denoiser
    condition: Condition
    plan: Plan
    time: Any = None  # of its last pass


class Exact:
    def __init__(self, pipe: Any, call: Call, runs_user_code: bool) -> None:
        self._runs_user_code = runs_user_code  # which can change a denoiser between its passes
        self._call = call
        self._denoisers: dict[nn.Module, Denoiser] = {}  # those still on the fast path
        self._entries: list[_Entry] = []  # least recently used first, which in a guidance loop is the next one due
        self._find(pipe)

    @property
    def models(self) -> list[nn.Module]:
        return list(self._denoisers)

    def release(self, keep: Callable[[_Entry], bool] = lambda entry: False) -> None:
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
                return self._cached_pass(denoiser, stock, arguments)
            except Unsupported as refusal:
                reason = str(refusal)
                del self._denoisers[model]
                self.release()
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
                reason = "the cache does not fit in memory"
                self._denoisers.clear()
                self.release()
            # Out here the failed pass's activations are gone.
            empty_device_cache()
            self._call.fall_back(reason)
        return stock(arguments)

    def _find(self, pipe: Any) -> None:
        # Under a budget a model with no exact saving is the usual case, and no cause for a warning.
        unknown = self._call.leave if self._call.options.budget < 1 else self._call.fall_back
        if isinstance(pipe, ModularPipeline):
            return unknown("a modular pipeline's guider may change the model between branches")
        models = find_denoisers(pipe)
        if not models:
            unknown(f"{type(pipe).__name__} has no unet or transformer")
        for model in models:
            try:
                denoiser = self._denoisers[model] = Denoiser(model)
            except Unsupported as refusal:
                (self._call.fall_back if type(model) in FAMILIES else unknown)(str(refusal))
                continue
            if denoiser.family.name not in self._call.report.families:
                self._call.report.families.append(denoiser.family.name)

    def _cached_pass(self, denoiser: Denoiser, stock: Forward, arguments: Arguments) -> Any:
        undisturbed = denoiser.settled and not self._runs_user_code
        if not undisturbed and denoiser.inspect():
            self.release()
        entry, first = self._recognise(denoiser, arguments, undisturbed)

        # The UNet pops from a list that it is given, and a failed pass is run again.
        arguments = {name: list(value) if type(value) is list else value for name, value in arguments.items()}
        arguments |= entry.plan.arguments(arguments, first)
        try:
            with planned(entry.plan, denoiser.layers, denoiser.hooks):
                output = stock(arguments)
        except BaseException:
            self.release()  # the cache may be half filled
            raise
        self._record(entry.plan, first)
        return output

    def _recognise(self, denoiser: Denoiser, arguments: Arguments, undisturbed: bool) -> tuple[_Entry, bool]:
        """The entry for this condition, and whether it is new."""
        family = denoiser.family
        time = arguments.get(family.time)
        checks = [Condition.is_untouched, Condition.matches] if undisturbed else [Condition.matches]
        own = [entry for entry in self._entries if entry.denoiser is denoiser]
        entry = next((entry for check in checks for entry in own if check(entry.condition, arguments)), None)
        first = entry is None
        if entry is None:
            # Keep only this step's branches, so that a callback that edits the prompt cannot pile caches up.
            self.release(keep=lambda other: _is_same_time(other.time, time))
            plan = family.plan(denoiser.model, arguments, self._call, len(denoiser.layers))
            entry = _Entry(denoiser, Condition(arguments, family.condition, family.bulky), plan)
        else:
            self._entries.remove(entry)
        entry.time = time
        self._entries.append(entry)
        return entry, first

    def _record(self, plan: Plan, first: bool) -> None:
        report = self._call.report
        report.stock_condition_tokens += plan.stock_tokens
        if first:
            report.caches_built += 1
            for saving in plan.applied:
                self._call.note(saving)
            report.condition_tokens += plan.tokens
            held = sum(entry.plan.nbytes + entry.condition.nbytes for entry in self._entries)
            report.cache_bytes = max(report.cache_bytes, held)
        else:
            report.passes_from_cache += 1


def _is_same_time(a: Any, b: Any) -> bool:
    """Whatever the batch size, and although some tokens of a video may stay at time 0."""
    return same(*(time.max() if isinstance(time, torch.Tensor) and time.numel() else time for time in (a, b)))


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(sign in str(error) for sign in signs)
