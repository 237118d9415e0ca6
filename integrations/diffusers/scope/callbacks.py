"""Puts a run's code around the callbacks of a pipeline's call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cfgcache.patching import unpatched

from ...common import modules
from ...common.changes import autocasts
from ...common.edit_watch import EditWatch
from ...common.fallback import as_unsupported, attempt
from .. import internals
from ..passes.batching import Arguments

NAMES = "callback_on_step_end", "callback"


class _Wrapped:
    """Passes for the callback, since pipelines test its class and use its attributes."""

    __class__ = property(lambda self: type(self.__wrapped__))

    def __init__(self, callback: Callable[..., Any], around: Callable[..., Any]) -> None:
        vars(self).update(__wrapped__=callback, _cfgcache_around=around)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._cfgcache_around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Makes a copy or a pickle hold the callback alone."""
        return unpatched, (self.__wrapped__,)


def callbacks_in(keywords: Arguments) -> dict[str, Callable[..., Any]]:
    return {name: keywords[name] for name in NAMES if callable(keywords.get(name))}


def with_wrapped_callbacks(keywords: Arguments, around: Callable[..., Any]) -> Arguments:
    """Returns the call's keywords, in which each callback is called as `around(callback, *args, **kwargs)`."""
    return keywords | {name: _Wrapped(callback, around) for name, callback in callbacks_in(keywords).items()}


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
