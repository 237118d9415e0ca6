"""Wraps one pipeline's `__call__` in a run.

Python looks `__call__` up on the type, so the instance moves to a subclass of the same name. Its own class, and
so every other instance, is untouched.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from diffusers.configuration_utils import ConfigMixin

from cfgcache.context import Context
from cfgcache.distributed import Group

from ..common.modules import is_patched, library_class
from . import internals
from .batching import Arguments
from .layers.budget.setting import denoisers as denoisers
from .layers.cfg_parallel import settings_of
from .run import Run

_enabled: weakref.WeakKeyDictionary[Any, Callable[[], Context]] = weakref.WeakKeyDictionary()
_stock_classes: dict[type, type] = {}


def accepts(target: Any) -> bool:
    kinds = {kind.__name__ for kind in type(target).__mro__}
    return isinstance(target, ConfigMixin) and bool(kinds & {"DiffusionPipeline", "ModularPipeline"})


def attach(pipe: Any, begin: Callable[[], Context]) -> None:
    pipe.__class__ = _scoped_class(_stock_class(pipe))
    _enabled[pipe] = begin


def detach(pipe: Any) -> None:
    del _enabled[pipe]
    pipe.__class__ = _stock_class(pipe)


def call(stock: Any, pipe: Any, context: Context, args: tuple[Any, ...], kwargs: Arguments, run: Any = Run) -> Any:
    """The `stock` class's call of the pipeline, inside a run."""
    ranks = context.options.group
    with nullcontext() if ranks is None else Group(ranks, settings_of(args, kwargs)) as group:
        opened = run(pipe, context, _runs_user_code(pipe, (*args, *kwargs.values())), args, kwargs, group)
        with opened.scope():
            return stock.__call__(pipe, *args, **opened.keywords)


def _stock_class(pipe: Any) -> Any:
    return _stock_classes.get(type(pipe), type(pipe))


def _runs_user_code(pipe: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether the loop has a callback, or a pipeline, scheduler, guider or block that is not plain diffusers."""
    parts = pipe, getattr(pipe, "scheduler", None), getattr(pipe, "guider", None), *internals.modular_blocks(pipe)
    is_given_code = any(map(callable, arguments)) or is_patched(_stock_class(pipe), "__call__", "diffusers")
    return is_given_code or any(_is_custom(part) for part in parts if part is not None)


def _is_custom(part: Any) -> bool:
    patched = any(callable(getattr(type(part), name, None)) for name in vars(part))
    return patched or library_class(_stock_class(part), "diffusers") is None


@functools.cache
def _scoped_class(stock: Any) -> type:
    @functools.wraps(stock.__call__)
    def scoped_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        begin = _enabled.get(self)
        if begin is None:  # made by `type(pipe)(...)`, never enabled
            return stock.__call__(self, *args, **kwargs)
        return call(stock, self, begin(), args, kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        """Copies and pickles are stock pipelines."""
        return object.__new__, (stock,), *stock.__reduce_ex__(self, 2)[2:]

    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    scoped = type(stock.__name__, (stock,), {**names, "__call__": scoped_call, "__reduce_ex__": reduce})
    _stock_classes[scoped] = stock
    return scoped
