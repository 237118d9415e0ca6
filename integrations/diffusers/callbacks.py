"""Puts a run's code around the callbacks of a pipeline's call."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from cfgcache.patching import unpatched

from ..common import modules
from ..common.changes import autocasts
from ..common.edit_watch import EditWatch
from ..common.fallback import as_unsupported, attempt
from . import internals
from .batching import Arguments

NAMES = "callback_on_step_end", "callback"


def callbacks_in(keywords: Arguments) -> dict[str, Callable[..., Any]]:
    return {name: keywords[name] for name in NAMES if callable(keywords.get(name))}


def with_wrapped_callbacks(keywords: Arguments, around: Callable[..., Any]) -> Arguments:
    """Returns the call's keywords, in which each callback is called as `around(callback, *args, **kwargs)`."""
    wrapped = dict(keywords)
    for name, callback in callbacks_in(keywords).items():
        wrapped[name] = partial(around, callback)
        if {kind.__name__ for kind in type(callback).__mro__} & {"PipelineCallback", "MultiPipelineCallbacks"}:
            # As the pipeline would have done.
            wrapped["callback_on_step_end_tensor_inputs"] = cast(Any, callback).tensor_inputs
    return wrapped


def watch_for_edits(pipe: Any, models: list[nn.Module], keywords: Arguments) -> EditWatch | None:
    """Returns a watch for this call's callbacks, or None if they could edit the models unseen."""
    watched = modules.walk(models)
    attention: Any = next((module for module in watched if modules.holds(module, "processor")), None)

    def modes() -> Any:
        backend = attention and internals.chosen_backend(unpatched(attention.processor))
        return torch.is_grad_enabled(), autocasts(), backend

    def make() -> EditWatch:
        with as_unsupported("cfgcache cannot watch this callback"):
            return EditWatch(watched, [*callbacks_in(keywords).values(), *vars(pipe).values()], modes)

    watch, _ = attempt(make, None)
    return None if watch is None or watch.is_blind else watch
