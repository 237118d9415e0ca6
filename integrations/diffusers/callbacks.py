"""Puts a run's code around the callbacks of a pipeline's call."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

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
