"""One call of a pipeline. It owns every cache, and none outlives it."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import ModularPipeline
from diffusers.utils.torch_utils import empty_device_cache
from torch import nn

from cfgcache.plugin import Call

from .condition import Condition, same
from .denoiser import Denoiser, find_denoisers
from .family import Arguments, Plan, Unsupported
from .overlay import attribute, overlaid
from .passes import in_pass, planned


class _Thread(threading.local):
    run: "Run | None" = None


_thread = _Thread()


@dataclass(eq=False)
class _Entry:
    denoiser: Denoiser
    condition: Condition
    plan: Plan
    time: Any = None  # of its last pass


class Run:
    def __init__(self, pipe: Any, call: Call, runs_user_code: bool) -> None:
        self._pipe = pipe
        self._runs_user_code = runs_user_code  # which can change a denoiser between its passes
        self._call = call
        self._denoisers: dict[nn.Module, Denoiser] = {}  # those still on the fast path
        self._entries: list[_Entry] = []  # least recently used first, which in a guidance loop is the next one due
        self._overlays = ExitStack()

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = _thread.run
        with self._overlays:
            try:
                _thread.run = self
                self._install()
                yield
            finally:
                _thread.run = outer
                self.release()

    def release(self, keep: Callable[[_Entry], bool] = lambda entry: False) -> None:
        entries, self._entries = self._entries, []
        for entry in entries:
            if keep(entry):
                self._entries.append(entry)
            else:
                # A traceback can keep these objects alive for long, so empty them.
                vars(entry.plan).clear()
                vars(entry.condition).clear()

    def forward(self, model: nn.Module, stock: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        self._call.report.passes += 1
        if denoiser := self._denoisers.get(model):
            try:
                return self._cached_pass(denoiser, stock, args, kwargs)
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
        return stock(*args, **kwargs)

    def _install(self) -> None:
        if isinstance(self._pipe, ModularPipeline):
            return self._call.fall_back("a modular pipeline's guider may change the model between branches")
        models = find_denoisers(self._pipe)
        if not models:
            self._call.fall_back(f"{type(self._pipe).__name__} has no unet or transformer")
        for model in models:
            try:
                denoiser = self._denoisers[model] = Denoiser(model)
            except Unsupported as refusal:
                self._call.fall_back(str(refusal))
                continue
            self._intercept(model)
            if denoiser.family.name not in self._call.report.families:
                self._call.report.families.append(denoiser.family.name)
        decoders = [
            part for part in vars(self._pipe).values() if isinstance(part, nn.Module) and hasattr(part, "decode")
        ]
        if self._denoisers:
            self._overlays.enter_context(overlaid(attribute(decoder, "decode", _decode) for decoder in decoders))

    def _intercept(self, model: nn.Module) -> None:
        self._overlays.enter_context(overlaid([attribute(model, "forward", functools.partial(_forward, model))]))

    def _cached_pass(self, denoiser: Denoiser, stock: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        undisturbed = denoiser.settled and not self._runs_user_code
        if not undisturbed and denoiser.inspect():
            self.release()
        positional = denoiser.parameter_names[: len(args)]
        arguments = dict(zip(positional, args, strict=True), **kwargs)
        entry, first = self._recognise(denoiser, arguments, undisturbed)

        # The UNet pops from a list that it is given, and a failed pass is run again.
        arguments = {name: list(value) if type(value) is list else value for name, value in arguments.items()}
        arguments |= entry.plan.arguments(arguments, first)
        outermost = denoiser.model.forward
        try:
            with planned(entry.plan, denoiser.layers, denoiser.hooks):
                output = stock(*[arguments.pop(name) for name in positional], **arguments)
        except BaseException:
            self.release()  # the cache may be half filled
            raise
        if denoiser.model.forward is not outermost:  # streamed offload rewrites `forward` after its first pass
            self._intercept(denoiser.model)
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
            self.release(keep=lambda other: same(other.time, time))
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
            report.applied += [saving for saving in plan.applied if saving not in report.applied]
            report.condition_tokens += plan.tokens
            held = sum(entry.plan.nbytes + entry.condition.nbytes for entry in self._entries)
            report.cache_bytes = max(report.cache_bytes, held)
        else:
            report.passes_from_cache += 1


def _forward(model: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = _thread.run
    if run is None or in_pass():  # a hook added in mid-call buries our wrapper, which must not plan a second time
        return stock(*args, **kwargs)
    return run.forward(model, stock, args, kwargs)


def _decode(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Decoding is often a call's memory peak, so no cache is held through it."""
    if _thread.run is not None and not in_pass():
        _thread.run.release()
    return stock(*args, **kwargs)


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(sign in str(error) for sign in signs)
