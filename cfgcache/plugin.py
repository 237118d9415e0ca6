"""`enable`, `disable` and the handle. The libraries are served by integrations, found through entry points."""

import functools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.metadata import EntryPoints, entry_points
from typing import Any, Protocol

from .budget import Profile
from .context import Context, Options
from .report import Report

NOT_INSTALLED = "cfgcache finds its integrations through package metadata: install it with pip"


class Integration(Protocol):
    def accepts(self, target: Any) -> bool: ...

    def denoisers(self, target: Any) -> tuple[str, ...]:
        """The classes of the models that a profile would be for."""

    def attach(self, target: Any, begin: Callable[[], Context]) -> None:
        """Have each call of the target open with `begin()`, in place of any earlier one. Raising changes nothing."""

    def detach(self, target: Any) -> None: ...


@dataclass(eq=False)
class _Scope:
    """An `options` block, or with no `changes` just a place for the last report. Copies of a context share it."""

    handle: "weakref.ref[Handle]"
    changes: dict[str, Any] | None = None
    report: Report | None = None


_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("cfgcache", default=())  # outermost first


class Handle:
    """One `enable`. As a context manager it disables on exit."""

    def __init__(self, target: Any, integration: Integration, options: Options) -> None:
        self._target = weakref.ref(target)
        self._name = type(target).__name__
        self._integration = integration
        self._options = options
        self._warned: set[str] = set()

    def report(self) -> Report:
        """The last call of this thread or task, or of the `options` block that it is in. Empty before the first."""
        scopes = self._own_scopes()
        return (scopes and scopes[-1].report) or Report(self._name)

    @contextmanager
    def options(self, **changes: Any) -> Iterator[None]:
        """Override keywords of `enable` inside the block, and in the tasks and `to_thread` calls that it starts."""
        options = self._current_options().changed(**changes)  # raises on a bad one
        if changes.get("profile") is not None:
            changes["profile"] = options.profile  # read once
            check_profile(self._target(), options)
        block = _Scope(weakref.ref(self), changes)
        token = _scopes.set((*_scopes.get(), block))
        try:
            yield
        finally:
            others = tuple(scope for scope in _scopes.get() if scope is not block)  # generators leave out of order
            try:
                _scopes.reset(token)
            except ValueError:  # or in another context, and the one that entered still holds the block
                block.changes = None
            _scopes.set(others)
            if block.report:
                self._keep(block.report)

    def disable(self) -> None:
        """Restore stock. Does nothing once a later `enable` has replaced this one."""
        target = self._target()
        if target is not None and _handles.get(target) is self:
            del _handles[target]
            self._integration.detach(target)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.disable()

    def _own_scopes(self) -> list[_Scope]:
        return [scope for scope in _scopes.get() if scope.handle() is self]

    def _current_options(self) -> Options:
        options = self._options
        for scope in self._own_scopes():
            options = options.changed(**scope.changes) if scope.changes else options
        return options

    def _keep(self, report: Report) -> None:
        """In a scope of this context's own, which a call in a sibling task cannot overwrite."""
        others = (scope for scope in _scopes.get() if scope.changes is not None or scope.handle() not in (None, self))
        _scopes.set((*others, _Scope(weakref.ref(self), report=report)))

    def _begin(self) -> Context:
        context = Context.begin(self._name, self._current_options(), self._warned)
        for scope in self._own_scopes():
            if scope.changes is not None:
                scope.report = context.report
        self._keep(context.report)
        return context


_handles: weakref.WeakKeyDictionary[Any, Handle] = weakref.WeakKeyDictionary()


def enable(
    target: Any,
    *,
    backend: str = "auto",
    strict: bool = False,
    budget: float = 1.0,
    predict: str = "all",
    pack: bool | str = "auto",
    page_size: int | None = None,
    kv_bits: int | None = None,
    group: Any = None,
    profile: Profile | str | os.PathLike[str] | None = None,
) -> Handle:
    """Make a diffusers pipeline's calls, or a transformers model's guided `generate`, cheaper.

    By default the result is the same. A second `enable` replaces the first.
    `budget` below 1 runs only that share of the denoiser passes and predicts the rest, which changes the result a
    little. `predict` says what: "all" skips whole steps, and "guidance" always runs the conditional branch.
    `profile`, from `calibrate` or the path of a saved one, is a budget fitted to this model, of a measured quality.
    `pack` runs branches that the pipeline calls one by one in a single forward: "auto" does so where it pays.
    `page_size` keeps `generate`'s keys and values in pages of that many tokens, which beams and repeated prompts share.
    `kv_bits`, 8 or 4, quantises the cached keys and values, which saves memory and changes the result a little.
    `group`, a `torch.distributed` process group whose ranks all make the same calls, runs the CFG branches in parallel.
    `backend` picks the attention kernel: "auto", "sdpa", "fused" or "triton".
    `strict=True` raises `FallbackError` wherever cfgcache would otherwise warn and take the stock path.
    """
    options = Options(backend, strict, budget, predict, pack, page_size, kv_bits, group)
    options = options.changed(budget=budget, predict=predict, profile=profile)
    integration = _integration_for(target)
    check_profile(target, options)
    handle = Handle(target, integration, options)
    integration.attach(target, handle._begin)
    _handles[target] = handle
    return handle


def disable(target: Any) -> None:
    """Restore stock. Does nothing to a target that is not enabled."""
    _integration_for(target)
    if handle := _handles.get(target):
        handle.disable()


def check_profile(target: Any, options: Options) -> None:
    if options.profile is None:
        return
    fitted, found = options.profile.entries[0].fitted_for.denoisers, _integration_for(target).denoisers(target)
    if fitted != found:
        raise ValueError(
            f"the profile {options.profile.name} was fitted for {', '.join(fitted)}, and this {type(target).__name__} "
            f"has {', '.join(found) or 'no denoiser'}; calibrate it for a profile of its own"
        )


@functools.cache
def _integrations() -> EntryPoints:
    return entry_points(group="cfgcache.integrations")  # reads the metadata of every installed package


def _integration_for(target: Any) -> Integration:
    entries = _integrations()
    if not entries:
        raise RuntimeError(NOT_INSTALLED)
    libraries = {kind.__module__.partition(".")[0] for kind in type(target).__mro__}
    for entry in entries:  # each is named after its library, and is imported only for that library's objects
        if entry.name in libraries and (integration := entry.load()).accepts(target):
            return integration
    hint = "; enable its .model" if type(target).__module__.startswith("transformers.pipelines") else ""
    raise TypeError(f"expected a diffusers pipeline or a transformers model, got {type(target).__name__}{hint}")
