"""Which of a pipeline's models take part in its loop, and whether their passes may be skipped."""

import functools
import inspect
from typing import Any

from torch import nn

from cfgcache.patching import unpatched

from ...common import modules
from ...common.fallback import Unsupported
from .. import internals
from ..denoiser import TRAINING
from ..families import FAMILIES
from ..roles import TIME


def parameter_names(model: nn.Module) -> list[str]:
    return _parameter_names(modules.unwrapped(model).__class__)


@functools.lru_cache
def _parameter_names(kind: type[nn.Module]) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]


def find_timed_models(pipe: Any) -> dict[nn.Module, bool]:
    """The models that are told the time, and whether each is a ControlNet."""
    return {
        model: "controlnet" in name
        for name, model in vars(pipe).items()
        if isinstance(model, nn.Module)
        and (type(model) in FAMILIES or any(map(TIME.fullmatch, parameter_names(model))))
    }


def check_skippable(model: nn.Module) -> None:
    if modules.unwrapped(model).training:
        raise Unsupported(TRAINING)
    if cache := internals.call_counting_cache(modules.unwrapped(model), model.modules()):
        raise Unsupported(f"the denoiser has a cache of its own ({cache}), which counts on every pass")


def _processors(model: nn.Module) -> list[Any]:
    return [unpatched(module.processor) for module in model.modules() if hasattr(module, "processor")]


def check_shrinkable(model: nn.Module) -> None:
    """A processor that finds its branches by splitting the batch errs too little at high noise to be caught there."""
    for kind in map(type, _processors(model)):
        if kind.__name__.startswith("PAG") or not kind.__module__.startswith("diffusers.models."):
            raise Unsupported(f"{kind.__name__} may count on having every branch in its batch")


def read_state(model: nn.Module) -> list[Any]:
    """Changes when a callback edits weights, re-weights a LoRA or an IP-Adapter, or swaps a processor."""
    scales = [(id(processor), repr(getattr(processor, "scale", None))) for processor in _processors(model)]
    return [*internals.weight_marks([model]), *scales]
