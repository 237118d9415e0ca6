"""Which of a pipeline's models take part in its loop, and whether their passes may be skipped."""

import functools
import inspect
from typing import Any

from torch import nn

from .. import internals
from ..families import FAMILIES
from ..family import Unsupported
from ..overlay import beneath
from ..roles import TIME


def parameter_names(model: nn.Module) -> list[str]:
    return _parameter_names(internals.uncompiled(model).__class__)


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
    if cache := internals.call_counting_cache(internals.uncompiled(model)):
        raise Unsupported(f"the denoiser has a cache of its own ({cache}), which counts on every pass")


def read_state(model: nn.Module) -> list[Any]:
    """Changes when a callback edits weights, re-weights a LoRA or an IP-Adapter, or swaps a processor."""
    processors = [beneath(module.processor) for module in model.modules() if hasattr(module, "processor")]
    scales = [(id(processor), repr(getattr(processor, "scale", None))) for processor in processors]
    return [*internals.weight_marks([model]), *scales]
