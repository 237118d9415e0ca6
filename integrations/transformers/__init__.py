"""cfgcache for guided `generate`. docs/design.md follows one call through these files."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from cfgcache.context import Context
from cfgcache.patching import Patch

from .run import generate

# How a call begins, and the largest static capacities so far, at which a compiled step has been built.
_enabled: weakref.WeakKeyDictionary[Any, tuple[Callable[[], Context], list[int]]] = weakref.WeakKeyDictionary()


def accepts(target: Any) -> bool:
    return isinstance(target, PreTrainedModel)


def denoisers(model: Any) -> tuple[str, ...]:
    return ()


def attach(model: Any, begin: Callable[[], Context]) -> None:
    if not hasattr(model, "generate"):
        return begin().fall_back(f"{type(model).__name__} is a transformers model with no generate")
    if not _is_wrapped(model):
        vars(model)["generate"] = Patch(
            model.generate, functools.partial(_generate, model), shadows_class="generate" not in vars(model)
        )
    _enabled[model] = begin, [0, 0]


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
