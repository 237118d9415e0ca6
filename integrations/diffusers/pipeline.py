"""Wraps one pipeline's `__call__` in a run.

Python looks `__call__` up on the type, so the instance moves to a subclass of the same name. Its own class, and
so every other instance, is untouched.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from diffusers.configuration_utils import ConfigMixin
from torch import nn

from cfgcache.context import Begin, Context
from cfgcache.distributed import Group

from ..common.modules import unwrapped
from .audits.second_run import audit
from .internals import execution_device
from .layers.budget.setting import denoisers as denoisers
from .layers.cfg_parallel import settings_of
from .passes.batching import Arguments
from .passes.comparisons import Comparisons
from .scope.callbacks import with_wrapped_callbacks
from .scope.interception import current_run
from .scope.repetition import Beginning
from .scope.run import Run
from .scope.user_code import UserCode

WRONGLY_TRUSTED = (
    "the call ran twice, since its denoiser's arguments changed late in the loop, as a patched diffusers function may "
    "make them; from now on cfgcache compares this pipeline's arguments at every step"
)

_enabled: weakref.WeakKeyDictionary[Any, Begin] = weakref.WeakKeyDictionary()
_distrusted: weakref.WeakSet[Any] = weakref.WeakSet()  # pipelines
_stock_classes: dict[type, type] = {}


def accepts(target: Any) -> bool:
    kinds = {kind.__name__ for kind in type(target).__mro__}
    return isinstance(target, ConfigMixin) and bool(kinds & {"DiffusionPipeline", "ModularPipeline"})


def served(target: Any) -> Any:
    if isinstance(target, nn.Module) and isinstance(model := unwrapped(target), ConfigMixin) and not accepts(target):
        raise TypeError(
            f"{type(model).__name__} is a part of a pipeline. Enable the pipeline, and put a loop of your own inside "
            "`with handle.run():`, where handle = cfgcache.enable(pipe)"
        )
    return target if accepts(target) else None


def attach(pipe: Any, begin: Begin) -> None:
    pipe.__class__ = _scoped_class(_stock_class(pipe))
    _enabled[pipe] = begin


def detach(pipe: Any) -> None:
    del _enabled[pipe]
    pipe.__class__ = _stock_class(pipe)


def call(stock: Any, pipe: Any, context: Context, args: tuple[Any, ...], kwargs: Arguments, **tools: Any) -> Any:
    """Makes the `stock` class's call of the pipeline inside a run. `tools` are a run's `policy` and `observer`."""
    user_code = UserCode(pipe, stock, args, kwargs)
    comparisons = Comparisons(trusting=not (user_code.between_steps or tools or pipe in _distrusted))
    # With no code of the user's in it, a call can be repeated.
    beginning = None
    if comparisons.trusting or context.options.psnr:
        start_devices = bool(context.options.psnr) and execution_device(pipe).type != "cpu"
        beginning = Beginning(args, kwargs, start_devices)
    with _group(context, args, kwargs) as group:
        opened = Run(pipe, context, user_code, args, kwargs, group, comparisons, **tools)
        with opened.scope():
            result = stock.__call__(pipe, *args, **with_wrapped_callbacks(kwargs, opened.call_back))
            opened.note_result(result)
        is_audited = opened.target is not None and opened.target.end_call(result)
    if beginning is None:
        return result
    if comparisons.held():
        if opened.target and is_audited:
            audit(pipe, context, opened.target, beginning, result, call)
        return result
    del result
    _distrusted.add(pipe)
    beginning.random_state.restore()
    context.start_over(WRONGLY_TRUSTED)
    return call(stock, pipe, context, beginning.args, beginning.keywords)


@contextmanager
def run(pipe: Any, context: Context, keywords: Arguments) -> Iterator[None]:
    user_code = UserCode(pipe, _stock_class(pipe), None, keywords)
    comparisons = Comparisons(trusting=False)
    with _group(context, (), keywords) as group:
        opened = Run(pipe, context, user_code, None, keywords, group, comparisons)
        with opened.scope():
            yield
        if opened.target:
            opened.target.end_call(None)


def _group(context: Context, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    ranks = context.options.group
    return nullcontext() if ranks is None else Group(ranks, settings_of(args, kwargs))


def _stock_class(pipe: Any) -> Any:
    return _stock_classes.get(type(pipe), type(pipe))


@functools.cache
def _scoped_class(stock: Any) -> type:
    """Returns the subclass whose `__call__` opens a run.

    For a user's subclass, a second class lies between it and diffusers', where `super().__call__` arrives.
    """

    def reduce(self: Any, protocol: int) -> Any:
        """Makes copies and pickles stock pipelines."""
        return object.__new__, (stock,), *stock.__reduce_ex__(self, 2)[2:]

    own = (kind for kind in stock.__mro__ if kind.__module__.startswith("diffusers.") and "__call__" in vars(kind))
    base = stock if stock.__module__.startswith("diffusers.") else next(own, stock)
    beneath = () if base is stock else (_subclass((base,), __call__=_scoped_call(base, is_inner=True)),)
    scoped = _subclass((stock, *beneath), __call__=_scoped_call(stock, is_inner=False), __reduce_ex__=reduce)
    _stock_classes[scoped] = stock
    return scoped


def _subclass(bases: tuple[type, ...], **members: Any) -> type:
    names = {name: getattr(bases[0], name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(bases[0].__name__, bases, names | members)


def _scoped_call(stock: Any, is_inner: bool) -> Any:
    @functools.wraps(stock.__call__)
    def scoped_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        begin = _enabled.get(self)  # None if it was made by `type(pipe)(...)`
        if begin is None or (is_inner and (outer := current_run()) and outer.pipe is self and not outer.by_hand):
            return stock.__call__(self, *args, **kwargs)
        with begin(self) as context:
            return call(stock, self, context, args, kwargs)

    return scoped_call
