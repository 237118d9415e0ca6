"""One call of a pipeline. It owns every cache and history, and none outlives it."""

import functools
import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from cfgcache.context import Context
from cfgcache.distributed import Group
from cfgcache.patching import Slot, attribute, method, patched

from ..common import modules
from .budget.loop import Budget
from .budget.models import find_timed_models, parameter_names
from .exact import Exact
from .family import Arguments
from .spread import Spread


class _Thread(threading.local):
    run: "Run | None" = None


_thread = _Thread()


class Run:
    """A denoiser call goes to the budget and the ranks, if there are any, then to the exact mode, then to stock."""

    def __init__(self, pipe: Any, call: Context, runs_user_code: bool, denoising_end: Any, team: Group | None) -> None:
        self._pipe, self._report = pipe, call.report
        self._exact = Exact(pipe, call, runs_user_code)
        self._budget = Budget(pipe, call, runs_user_code, denoising_end) if call.options.budget < 1 else None
        self._spreads: dict[nn.Module, Spread] = {}
        if team and team.size > 1:
            denoisers = [model for model, is_controlnet in find_timed_models(pipe).items() if not is_controlnet]
            self._spreads = {m: Spread(m, call, team, runs_user_code, self._exact.release) for m in denoisers}
        self._models = {*self._exact.models, *self._spreads, *(self._budget.models if self._budget else ())}
        self._overlays = ExitStack()
        self._inside = False  # a model's forward

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = _thread.run
        with self._overlays:
            try:
                _thread.run = self
                self._install()
                yield
                if self._budget:
                    self._budget.finish()
            finally:
                _thread.run = outer
                self._release()
                if self._budget:
                    self._budget.end_loop()
                    self._report.exact &= not (self._report.passes_predicted or self._report.passes_shrunk)

    def arguments(self, keywords: Arguments) -> Arguments:
        """The keywords to call the pipeline with."""
        return self._budget.watch(keywords) if self._budget else keywords

    def forward(self, model: nn.Module, stock: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        # A hook added in mid-call buries our wrapper, which must not act a second time.
        if self._inside or model not in self._models:
            return stock(*args, **kwargs)
        positional = parameter_names(model)[: len(args)]
        is_controlnet = self._budget and self._budget.models.get(model)

        def call_stock(arguments: Arguments) -> Any:
            named = dict(arguments)
            return stock(*[named.pop(name) for name in positional], **named)

        def compute(arguments: Arguments) -> Any:
            self._report.passes += not is_controlnet
            outermost = model.forward
            here, spread = functools.partial(self._exact.forward, model, call_stock), self._spreads.get(model)
            output = spread.forward(arguments, here) if spread else here(arguments)
            if model.forward is not outermost:  # streamed offload rewrites `forward` after its first pass
                self._intercept(model)
            return output

        arguments = dict(zip(positional, args, strict=True), **kwargs)
        try:
            self._inside = True
            if self._budget and model in self._budget.models:
                return self._budget.forward(model, arguments, compute)
            return compute(arguments)
        finally:
            self._inside = False

    def step(self, scheduler: Any, args: tuple[Any, ...], kwargs: Arguments) -> None:
        if self._budget and not self._inside:
            names = _step_parameters(scheduler.__class__)
            self._budget.step(scheduler, dict(zip(names, args, strict=False), **kwargs))

    def decode(self) -> None:
        """Decoding is often a call's memory peak, so no cache is held through it."""
        if not self._inside:
            self._release()

    def _release(self) -> None:
        self._exact.release()
        for spread in self._spreads.values():
            spread.release()

    def _install(self) -> None:
        for model in self._models:
            self._intercept(model)
        parts = list(vars(self._pipe).values())
        decoders = [part for part in parts if isinstance(part, nn.Module) and hasattr(part, "decode")]
        slots = [attribute(decoder, "decode", _decode) for decoder in decoders if self._models]
        schedulers = [part for part in parts if hasattr(part, "step") and hasattr(part, "set_timesteps")]
        slots += [_step_slot(scheduler) for scheduler in schedulers if self._budget]
        self._overlays.enter_context(patched(slots))

    def _intercept(self, model: nn.Module) -> None:
        slot = attribute(model, modules.entry_point(model), functools.partial(_forward, model))
        self._overlays.enter_context(patched([slot]))


@functools.lru_cache
def _step_parameters(scheduler: Any) -> list[str]:
    return list(inspect.signature(scheduler.step).parameters)[1:]


def _forward(model: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _thread.run.forward(model, stock, args, kwargs) if _thread.run else stock(*args, **kwargs)


def _step_slot(scheduler: Any) -> Slot:
    def around(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _step(lambda _, /, *args, **kwargs: stock(*args, **kwargs), scheduler, *args, **kwargs)

    return attribute(scheduler, "step", around) if "step" in vars(scheduler) else method(type(scheduler), "step", _step)


def _step(stock: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.run:
        _thread.run.step(scheduler, args, kwargs)
    return stock(scheduler, *args, **kwargs)


def _decode(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.run:
        _thread.run.decode()
    return stock(*args, **kwargs)
