"""One denoiser pass under a plan. Our processors are on the model only while some thread is inside one."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cfgcache.overlay import attribute, overlaid

from ..watch import watched
from . import internals, opaque
from .denoiser import Denoiser
from .family import Plan
from .stages import StandIns


class _Thread(threading.local):
    # The plan, the layer number of each attention module, and what stands in for the modules of shared stages.
    current: tuple[Plan, dict[Any, int], StandIns] | None = None


_thread = _Thread()


@contextmanager
def planned(plan: Plan, denoiser: Denoiser, stand_ins: StandIns) -> Iterator[None]:
    layers = {} if type(plan) is Plan else denoiser.layers
    slots = [attribute(attn, "processor", functools.partial(_process, opaque.token(n))) for attn, n in layers.items()]
    slots += [attribute(module, "forward", functools.partial(_stage, module)) for module in stand_ins]
    outer = _thread.current
    try:
        _thread.current = plan, layers, stand_ins
        serve = functools.partial(_serve, list(layers))
        with overlaid(slots), watched(denoiser.hooks), opaque.serving(serve, plan.outputs * denoiser.compiled):
            yield
    finally:
        _thread.current = outer


def _process(token: Tensor, stock: Any, attn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return opaque.call(token, args, kwargs) if opaque.thread.outputs else stock(attn, *args, **kwargs)
    current = _thread.current
    if current is None or attn not in current[1]:
        return stock(attn, *args, **kwargs)
    plan, layers, _ = current
    plan.chosen = internals.chosen_backend(stock)
    return plan.process(layers[attn], stock, attn, *args, **kwargs)


def _serve(attentions: list[Any], layer: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return attentions[layer].processor(attentions[layer], *args, **kwargs)


def _stage(module: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    stand_in = _thread.current and _thread.current[2].get(module)
    return stand_in(stock, *args, **kwargs) if stand_in else stock(*args, **kwargs)
