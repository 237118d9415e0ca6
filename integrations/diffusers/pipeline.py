"""Wraps one pipeline's `__call__` in a run.

Python looks `__call__` up on the type, so the instance moves to a subclass of the same name. Its own class, and
so every other instance, is untouched.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from diffusers import DiffusionPipeline, ModularPipeline

from cfgcache.context import Context
from cfgcache.distributed import Group

from .run import Run
from .spread import settings_of

_enabled: weakref.WeakKeyDictionary[Any, Callable[[], Context]] = weakref.WeakKeyDictionary()
_stock_classes: dict[type, type] = {}


def accepts(target: Any) -> bool:
    return isinstance(target, (DiffusionPipeline, ModularPipeline))


def attach(pipe: Any, begin: Callable[[], Context]) -> None:
    pipe.__class__ = _scoped_class(_stock_class(pipe))
    _enabled[pipe] = begin


def detach(pipe: Any) -> None:
    del _enabled[pipe]
    pipe.__class__ = _stock_class(pipe)


def _stock_class(pipe: Any) -> Any:
    return _stock_classes.get(type(pipe), type(pipe))


def _runs_user_code(pipe: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether the loop has a callback, a guider or blocks, or a pipeline or scheduler that is not plain diffusers."""
    if isinstance(pipe, ModularPipeline) or hasattr(pipe, "guider"):
        return True
    return any(map(callable, arguments)) or any(map(_is_custom, (pipe, getattr(pipe, "scheduler", None) or pipe)))


def _is_custom(part: Any) -> bool:
    patched = any(callable(getattr(type(part), name, None)) for name in vars(part))
    return patched or not type(part).__module__.startswith("diffusers.")


@functools.cache
def _scoped_class(stock: Any) -> type:
    @functools.wraps(stock.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        begin = _enabled.get(self)
        if begin is None:  # made by `type(pipe)(...)`, never enabled
            return stock.__call__(self, *args, **kwargs)
        runs_user_code = _runs_user_code(self, (*args, *kwargs.values()))
        begun = begin()
        group = begun.options.group
        with nullcontext() if group is None else Group(group, settings_of(args, kwargs)) as team:
            run = Run(self, begun, runs_user_code, kwargs.get("denoising_end"), team)
            with run.scope():
                return stock.__call__(self, *args, **run.arguments(kwargs))

    def reduce(self: Any, protocol: int) -> Any:
        """Copies and pickles are stock pipelines."""
        return object.__new__, (stock,), *stock.__reduce_ex__(self, 2)[2:]

    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    scoped = type(stock.__name__, (stock,), {**names, "__call__": call, "__reduce_ex__": reduce})
    _stock_classes[scoped] = stock
    return scoped
