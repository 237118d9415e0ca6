"""cfgcache for guided `generate`."""

import weakref
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from cfgcache.context import Begin, Context
from cfgcache.facts import Fact
from cfgcache.patching import Patch

from ..common.modules import unwrapped
from .run import Carried, generate

_enabled: weakref.WeakKeyDictionary[Any, tuple[Begin, Carried]] = weakref.WeakKeyDictionary()


def served(target: Any) -> Any:
    """Returns the model whose `generate` a pipeline, a peft model or a compiled one ends in, or None."""
    if any(kind.__module__ == "transformers.pipelines.base" for kind in type(target).__mro__):
        target = getattr(target, "model", None)
    model = unwrapped(target) if isinstance(target, nn.Module) else None
    return model if isinstance(model, PreTrainedModel) else None


def run(model: Any, context: Context, keywords: dict[str, Any]) -> Any:
    raise TypeError("handle.run() is for a diffusers pipeline; with a language model, call generate")


def denoisers(model: Any) -> tuple[str, ...]:
    return ()


def attach(model: Any, begin: Begin) -> None:
    if not hasattr(model, "generate"):
        with begin(model) as context:
            return context.state(Fact.FALLBACK, f"{type(model).__name__} is a transformers model with no generate")
    if not _is_wrapped(model):
        patch = vars(model)["generate"] = Patch(model.generate, shadows_class="generate" not in vars(model))
        patch.add(_generate, (model,))
    _enabled[model] = begin, Carried()


def detach(model: Any) -> None:
    _enabled.pop(model, None)
    if _is_wrapped(model):
        patch = vars(model).pop("generate")
        if not patch.shadows_class:
            vars(model)["generate"] = patch.__wrapped__


def _is_wrapped(model: Any) -> bool:
    return isinstance(vars(model).get("generate"), Patch)


def _generate(model: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if model not in _enabled:  # someone kept the wrapper past `disable`
        return stock(*args, **kwargs)
    return generate(model, stock, *_enabled[model], args, kwargs)
