"""Routes a pipeline's denoiser, scheduler, encoders and decoder to the run that this task has open."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from cfgcache.cache.prompts import PromptCache
from cfgcache.patching import Slot, attribute, method, patched
from cfgcache.undo import Undoing

from ...common import modules
from ..prompt_cache import encoders

_open: ContextVar[tuple["Interception", ...]] = ContextVar("cfgcache runs", default=())  # outermost first


class Interception:
    def __init__(self, run: Any) -> None:
        self.run = run
        self.thread: int | None = None  # while it is open
        self._patches = ExitStack()
        self._schedulers: list[Any] = []

    @contextmanager
    def installed(self, denoisers: list[nn.Module], cache: PromptCache | None) -> Iterator[None]:
        pipe = self.run.pipe
        parts = list(vars(pipe).values()) if denoisers or cache else []
        decoders = [part for part in parts if isinstance(part, nn.Module) and hasattr(type(part), "decode")]
        slots = [attribute(decoder, "decode", _decode) for decoder in decoders]
        for entry in encoders.entries(pipe, cache.is_for_fixed_models) if cache else ():
            slots.append(attribute(entry.module, entry.method, _encode, entry))
        with self._patches, patched(slots), Undoing(self._close):
            self.thread = threading.get_ident()
            _open.set((*_open.get(), self))
            for module in denoisers:
                self.intercept(module)
            if parts:
                self.intercept_schedulers()
            yield

    def _close(self) -> None:
        self.thread = None  # a generator may close it out of order, or in another context
        _open.set(tuple(each for each in _open.get() if each.thread is not None))

    def intercept(self, module: nn.Module) -> None:
        self._patches.enter_context(patched([attribute(module, modules.entry_point(module), _forward, module)]))

    def intercept_schedulers(self) -> None:
        """Patches the schedulers that are not patched yet. A callback may swap one."""
        for part in list(vars(self.run.pipe).values()):
            if hasattr(type(part), "step") and hasattr(part, "set_timesteps") and part not in self._schedulers:
                self._schedulers.append(part)
                self._patches.enter_context(patched([_step_slot(part)]))


def current_run() -> Any:
    """Returns this task's innermost run, or None. A run serves one thread, though `to_thread` hands its context on."""
    for each in () if torch.compiler.is_compiling() else reversed(_open.get()):
        if each.thread == threading.get_ident():
            return each.run
    return None


def _encode(entry: encoders.Entry, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run.encoders(entry, stock, args, kwargs) if (run := current_run()) else stock(*args, **kwargs)


def _forward(module: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run.forward(module, stock, args, kwargs) if (run := current_run()) else stock(*args, **kwargs)


def _step_slot(scheduler: Any) -> Slot:
    if "step" in vars(scheduler):
        return attribute(scheduler, "step", _own_step, scheduler)
    return method(type(scheduler), "step", _step)


def _step(stock: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run.step(scheduler, stock, args, kwargs) if (run := current_run()) else stock(scheduler, *args, **kwargs)


def _own_step(scheduler: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _step(lambda _, /, *args, **kwargs: stock(*args, **kwargs), scheduler, *args, **kwargs)


def _decode(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run.decode(lambda: stock(*args, **kwargs)) if (run := current_run()) else stock(*args, **kwargs)
