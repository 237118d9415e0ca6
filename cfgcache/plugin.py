"""`enable`, `disable` and the handle. The libraries are served by integrations, found through entry points."""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.metadata import EntryPoints, entry_points
from typing import Any, Protocol

from .audits import AuditStore
from .budget import Profile
from .context import Begin, Context
from .options import Options
from .report import Report
from .undo import Ledger

NOT_INSTALLED = "cfgcache finds its integrations through package metadata: install it with pip"


class Integration(Protocol):
    def served(self, target: Any) -> Any:
        """Returns the target, or the model that it wraps, or None if it is another library's."""

    def denoisers(self, target: Any) -> tuple[str, ...]:
        """Returns the classes of the models that a profile would be for."""

    def attach(self, target: Any, begin: Begin) -> None:
        """Has each call of the target run within `begin`, in place of any earlier one. Raising changes nothing."""

    def run(self, target: Any, context: Context, call: dict[str, Any]) -> AbstractContextManager[None]:
        """Returns the scope of a loop written by hand."""

    def detach(self, target: Any) -> None: ...


@dataclass(eq=False)
class _Scope:
    """Stands for an `options` block, or with no `changes` just holds the last report. Copies of a context share it."""

    handle: "weakref.ref[Handle]"
    changes: dict[str, Any] | None = None
    report: Report | None = None


_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("cfgcache", default=())  # outermost first


class Handle:
    """Controls one `enable`. As a context manager it disables on exit."""

    def __init__(self, target: Any, options: Options) -> None:
        self._target = weakref.ref(target)
        self._name = type(target).__name__
        self._options = options
        self._warned: set[str] = set()
        self._audit_store = AuditStore()
        self._streamed: Report | None = None
        self._failed: list[Ledger] = []  # of calls whose clean-up may have been interrupted twice

    def report(self) -> Report:
        """Return the report of the last call in this thread or task, or in the current `options` block.

        It is empty before the first call.
        """
        scopes = self._own_scopes()
        return (scopes and scopes[-1].report) or self._streamed or Report(self._name)

    def add(self, other: Any) -> None:
        """Put another pipeline or model under these options and this prompt cache, in place of its own `enable`."""
        self._check_enabled(self._target())
        self._attach(other)

    @contextmanager
    def run(self, pipe: Any = None, /, **call: Any) -> Iterator[None]:
        """Serve a denoising loop written by hand around the models of this pipeline, or of one that was added.

        The block counts as one call. Under a profile, give the loop's scales as the pipeline would take them.
        """
        target = self._target() if pipe is None else pipe
        self._check_enabled(target)
        with self._begin(target) as context, _resolve(target)[0].run(target, context, call):
            yield

    def clear(self) -> None:
        """Empty the prompt cache."""
        for options in (self._options, self._current_options()):
            if options.prompt_cache:
                options.prompt_cache.clear()

    @contextmanager
    def options(self, **changes: Any) -> Iterator[None]:
        """Override keywords of `enable` inside the block, and in the tasks and `to_thread` calls that it starts.

        `budget=1` predicts nothing, whichever budget, `psnr` or profile was enabled.
        """
        options = self._current_options().changed(**changes)  # raises on a bad one
        if changes.get("profile") is not None:
            changes["profile"] = options.profile  # read once
            self._check_fits_any(options)
        if own_cache := "prompt_cache" in changes and options.prompt_cache:
            changes["prompt_cache"] = own_cache
        block = _Scope(weakref.ref(self), changes)
        token = _scopes.set((*_scopes.get(), block))
        try:
            yield
        finally:
            others = tuple(scope for scope in _scopes.get() if scope is not block)  # generators leave out of order
            try:
                _scopes.reset(token)
            except ValueError:  # it ends in another context, and the one that entered still holds the block
                block.changes = None
            _scopes.set(others)
            if own_cache:
                own_cache.close()
            if block.report:
                self._keep(block.report)

    def disable(self) -> None:
        """Restore stock, and free the prompt cache. Does nothing once a later `enable` has replaced this one."""
        self._settle_failed()
        for target in [target for target, handle in list(_handles.items()) if handle is self]:
            _detach(target)
        if self._options.prompt_cache:
            self._options.prompt_cache.close()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.disable()

    def _check_enabled(self, target: Any) -> None:
        if target is None:
            raise RuntimeError(
                f"this handle's {self._name} has been freed, since a handle does not keep it alive; "
                "hold it in a variable of your own, and pass that to enable"
            )
        if _handles.get(_resolve(target)[1]) is self:
            return
        if target is self._target():
            raise RuntimeError("this handle has been disabled, or replaced by a later enable")
        raise ValueError(f"this {type(target).__name__} is not the handle's; call handle.add with it first")

    def _check_fits_any(self, options: Options) -> None:
        """Raises unless the profile fits one of this handle's targets.

        Calls of the others run the default rule, and say why.
        """
        targets = [target for target, handle in list(_handles.items()) if handle is self]
        if not targets and self._target() is None:
            self._check_enabled(None)
        if options.profile and not any(_denoisers(target) == _fitted_for(options.profile) for target in targets):
            check_profile(targets[0] if targets else self._target(), options)

    def _attach(self, target: Any) -> None:
        integration, target = _resolve(target)
        check_profile(target, self._options)
        integration.attach(target, self._begin)
        earlier = _handles.get(target)
        _handles[target] = self
        if earlier and earlier is not self and earlier._target() is target:
            earlier.disable()

    def _own_scopes(self) -> list[_Scope]:
        return [scope for scope in _scopes.get() if scope.handle() is self]

    def _current_options(self) -> Options:
        options = self._options
        for scope in self._own_scopes():
            options = options.changed(**scope.changes) if scope.changes else options
        return options

    def _keep(self, report: Report) -> None:
        """Keeps the report in a scope of this context's own, which a call in a sibling task cannot overwrite."""
        others = (scope for scope in _scopes.get() if scope.changes is not None or scope.handle() not in (None, self))
        _scopes.set((*others, _Scope(weakref.ref(self), report=report)))

    @contextmanager
    def _begin(self, target: Any) -> Iterator[Context]:
        self._settle_failed()
        context = Context.begin(type(target).__name__, self._current_options(), self._warned)
        context.audit_store = self._audit_store
        for scope in self._own_scopes():
            if scope.changes is not None:
                scope.report = context.report
        self._keep(context.report)
        ledger = Ledger()
        with context.reporting():
            try:
                with ledger.kept():
                    yield context
            except BaseException:
                if ledger.pending:
                    self._failed.append(ledger)
                raise
            finally:
                if context.is_streamed:
                    self._streamed = context.report

    def _settle_failed(self) -> None:
        for ledger in self._failed:
            ledger.settle()
        self._failed = [ledger for ledger in self._failed if ledger.pending]


_handles: weakref.WeakKeyDictionary[Any, Handle] = weakref.WeakKeyDictionary()


def enable(
    target: Any,
    *,
    backend: str = "auto",
    strict: bool = False,
    psnr: float | None = None,
    budget: float | None = None,
    predict: str = "all",
    pack: bool | str = "auto",
    page_size: int | None = None,
    kv_bits: int | None = None,
    group: Any = None,
    profile: Profile | str | os.PathLike[str] | None = None,
    prompt_cache: int | str | None = None,
    on_report: Callable[[Report], object] | None = None,
    tables: bool | str = "auto",
    cache_salt: str | None = None,
    audits: str = "disk",
) -> Handle:
    """Make a diffusers pipeline's calls, or a transformers model's guided `generate`, cheaper.

    By default the result is the same. A second `enable` replaces the first.
    `psnr` computes as few steps as keep nine images in ten within 1 dB of that PSNR or above it, and predicts the rest.
    To know how many that is, it audits a few calls: they return stock's image, and also run a budget to measure it.
    With it, `budget` is a ceiling for the other calls.
    `audits` says where those measurements are kept: on "disk", in `CFGCACHE_HOME` or your cache folder, or in "memory".
    `budget` below 1 runs only that share of the denoiser passes and predicts the rest, which changes the result a
    little. `predict` says what: "all" skips whole steps, and "guidance" always runs the conditional branch.
    `profile`, from `calibrate` or the path of a saved one, is a budget fitted to this model, of a measured quality.
    `prompt_cache`, in bytes or as "1GB", keeps encoded prompts and images, and their K/V, for later calls.
    `cache_salt`, usually given to `handle.options` for one request, shares that cache only with calls of the same salt.
    `on_report` is given each call's `Report` as it ends or fails, in the thread that made it.
    `pack` runs branches that the pipeline calls one by one in a single forward: "auto" does so where it pays.
    `tables` computes the layers that read only the timestep once for all steps: "auto" does so where it pays.
    `page_size` keeps `generate`'s keys and values in pages of that many tokens, which beams and repeated prompts share.
    `kv_bits`, 8 or 4, quantises the cached keys and values, which saves memory and changes the result a little.
    `group`, a `torch.distributed` process group whose ranks all make the same calls, runs the CFG branches in parallel.
    `backend` picks the attention kernel: "auto", "sdpa", "fused" or "triton".
    `strict=True` raises `FallbackError` wherever cfgcache would otherwise warn and take the stock path.
    """
    options = Options().changed(**{name: value for name, value in locals().items() if name != "target"})
    handle = Handle(_resolve(target)[1], options)
    handle._attach(target)
    return handle


def disable(target: Any) -> None:
    """Restore stock. Does nothing to a target that is not enabled. One that was added leaves its handle enabled."""
    target = _resolve(target)[1]
    if handle := _handles.get(target):
        handle.disable() if handle._target() is target else _detach(target)


def _detach(target: Any) -> None:
    del _handles[target]
    _resolve(target)[0].detach(target)


def _denoisers(target: Any) -> tuple[str, ...]:
    return _resolve(target)[0].denoisers(target)


def _fitted_for(profile: Profile) -> tuple[str, ...]:
    return profile.entries[0].fitted_for.denoisers


def check_profile(target: Any, options: Options) -> None:
    if options.profile is None:
        return
    fitted, found = _fitted_for(options.profile), _denoisers(target)
    if fitted != found:
        raise ValueError(
            f"the profile {options.profile.name} was fitted for {', '.join(fitted)}, and this {type(target).__name__} "
            f"has {', '.join(found) or 'no denoiser'}; calibrate it for a profile of its own"
        )


@functools.cache
def _integrations() -> EntryPoints:
    return entry_points(group="cfgcache.integrations")  # reads the metadata of every installed package


def _resolve(target: Any) -> tuple[Integration, Any]:
    """Returns the integration that serves the target, and the object that it serves."""
    entries = _integrations()
    if not entries:
        raise RuntimeError(NOT_INSTALLED)
    libraries = {kind.__module__.partition(".")[0] for kind in type(target).__mro__}
    # Each is named after its library, and imports it. A wrapper's class does not tell which library it holds.
    for entry in sorted(entries, key=lambda entry: entry.name not in libraries):
        if entry.name in sys.modules and (served := (integration := entry.load()).served(target)) is not None:
            return integration, served
    raise TypeError(f"expected a diffusers pipeline or a transformers model, got {type(target).__name__}")
