"""One denoiser pass under a plan. Our processors are on the model only while some thread is inside one."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cfgcache.patching import attribute, patched

from ..common.fallback import Unsupported
from ..common.hooks import watched
from . import internals, opaque
from .denoiser import Denoiser
from .family import Plan
from .stages import StandIns


class _Pass(NamedTuple):
    plan: Plan
    layers: dict[Any, int]  # by attention module
    stand_ins: StandIns  # for the modules of shared stages
    served: set[Any]


class _Thread(threading.local):
    current: _Pass | None = None


_thread = _Thread()


@contextmanager
def planned(plan: Plan, denoiser: Denoiser, stand_ins: StandIns) -> Iterator[None]:
    layers = {} if type(plan) is Plan else denoiser.layers
    slots = [attribute(attn, "processor", functools.partial(_process, opaque.token(n))) for attn, n in layers.items()]
    slots += [attribute(module, "forward", functools.partial(_stage, module)) for module in stand_ins]
    outer, serve = _thread.current, functools.partial(_serve, list(layers))
    try:
        _thread.current = current = _Pass(plan, layers, stand_ins, set())
        with patched(slots), watched(denoiser.hooks), opaque.serving(serve, plan.outputs * denoiser.compiled):
            yield
    finally:
        _thread.current = outer
    # A graph that went past us gave the plan's arguments to stock's attention.
    if denoiser.compiled and len(current.served) < len(layers):
        raise Unsupported("the compiled denoiser does not call cfgcache's attention")


def _process(token: Tensor, stock: Any, attn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return opaque.call(token, args, kwargs) if opaque.thread.outputs else stock(attn, *args, **kwargs)
    current = _thread.current
    if current is None or attn not in current.layers:
        return stock(attn, *args, **kwargs)
    current.served.add(attn)
    current.plan.chosen = internals.chosen_backend(stock)
    return current.plan.process(current.layers[attn], stock, attn, *args, **kwargs)


def _serve(attentions: list[Any], layer: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return attentions[layer].processor(attentions[layer], *args, **kwargs)


def _stage(module: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    stand_in = _thread.current and _thread.current.stand_ins.get(module)
    return stand_in(stock, *args, **kwargs) if stand_in else stock(*args, **kwargs)
