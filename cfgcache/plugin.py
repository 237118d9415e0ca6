"""`enable`, `disable` and the handle. The libraries are served by integrations, found through entry points."""

import functools
import sys
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import EntryPoints, entry_points
from numbers import Real
from typing import Any, Protocol

import torch.distributed as dist

from .attention import check_backend, triton
from .attention.layout import as_count
from .attention.quantised import check_bits
from .cache import NaiveCache, SlotCache
from .ranks import check_group
from .report import FallbackError, FallbackWarning, Report

PREDICTIONS = ("all", "guidance")


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    strict: bool = False
    budget: float = 1.0
    predict: str = "all"
    pack: bool | str = "auto"
    page_size: int | None = None
    kv_bits: int | None = None
    group: Any = None

    def __post_init__(self) -> None:
        check_backend(self.backend)
        if self.backend == "triton" and not triton.is_installed():
            raise ValueError(f"backend 'triton' cannot be used: {triton.MISSING}")
        check_bits(self.kv_bits)
        check_group(self.group)
        if not isinstance(self.strict, bool):
            raise TypeError(f"strict must be True or False, got {self.strict!r}")
        if isinstance(self.budget, bool) or not isinstance(self.budget, Real):
            raise TypeError(f"budget must be a number, got {self.budget!r}")
        if not 0 < self.budget <= 1:
            raise ValueError(f"budget must be above 0 and at most 1, got {self.budget!r}")
        if self.predict not in PREDICTIONS:
            raise ValueError(f'predict must be "all" or "guidance", got {self.predict!r}')
        if not isinstance(self.pack, bool) and self.pack != "auto":
            raise ValueError(f'pack must be "auto", True or False, got {self.pack!r}')
        if self.page_size is not None:
            as_count(self.page_size, "page_size", least=1)


@dataclass
class Call:
    """What an integration is given for one call of its target."""

    options: Options
    report: Report
    warned: set[str]  # shared by the calls of a handle, so that each reason warns once

    def note(self, saving: str) -> None:
        if saving not in self.report.applied:
            self.report.applied.append(saving)

    def note_cache(self, nbytes: int, caches: Iterable[NaiveCache | SlotCache]) -> None:
        """A new peak, and the K/V caches that are part of it."""
        by_device = Counter[str]()
        for cache in caches:
            for layer in cache.layers:
                for rows in cache.stored(layer) or ():
                    by_device[str(rows.device)] += rows.nbytes
        self.report.cache_bytes, self.report.kv_bytes_by_device = nbytes, dict(by_device)

    def note_quantised(self) -> None:
        self.note(f"K/V stored in {self.options.kv_bits} bits")
        self.report.exact = False

    def leave(self, reason: str) -> None:
        """Report work left to stock that nobody would expect to be saved."""
        if reason not in self.report.fallbacks:
            self.report.fallbacks.append(reason)

    def fall_back(self, reason: str, outcome: str = "using the stock path") -> None:
        self.leave(reason)
        if self.options.strict:
            raise FallbackError(f"{reason}; strict=True forbids {outcome}")
        self.warn(f"cfgcache is {outcome}: {reason}")

    def overspend(self, reason: str) -> None:
        self.fall_back(reason, "spending more than the budget")

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, FallbackWarning, stacklevel=3)


class Integration(Protocol):
    def accepts(self, target: Any) -> bool: ...

    def attach(self, target: Any, begin: Callable[[], Call]) -> None:
        """Have each call of the target open with `begin()`, in place of any earlier one. Raising changes nothing."""

    def detach(self, target: Any) -> None: ...


class Handle:
    """One `enable`. As a context manager it disables on exit."""

    def __init__(self, target: Any, integration: Integration, options: Options) -> None:
        self._target = weakref.ref(target)
        self._name = type(target).__name__
        self._integration = integration
        self._options = options
        self._warned: set[str] = set()
        self._thread = threading.local()

    def report(self) -> Report:
        """This thread's last call; an empty report before its first."""
        return getattr(self._thread, "report", None) or Report(self._name)

    @contextmanager
    def options(self, **changes: Any) -> Iterator[None]:
        """Override keywords of `enable` for the calls that this thread makes inside the block."""
        before = self._thread_options()
        self._thread.options = replace(before, **changes)
        try:
            yield
        finally:
            self._thread.options = before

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

    def _thread_options(self) -> Options:
        return getattr(self._thread, "options", self._options)

    def _begin(self) -> Call:
        options = self._thread_options()
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else None
        self._thread.report = Report(self._name, budget=float(options.budget), rank=rank)
        return Call(options, self._thread.report, self._warned)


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
) -> Handle:
    """Make a diffusers pipeline's calls, or a transformers model's guided `generate`, cheaper.

    By default the result is the same. A second `enable` replaces the first.
    `budget` below 1 runs only that share of the denoiser passes and predicts the rest, which changes the result a
    little. `predict` says what: "all" skips whole steps, and "guidance" always runs the conditional branch.
    `pack` runs branches that the pipeline calls one by one in a single forward: "auto" does so where it pays.
    `page_size` keeps `generate`'s keys and values in pages of that many tokens, which beams and repeated prompts share.
    `kv_bits`, 8 or 4, quantises the cached keys and values, which saves memory and changes the result a little.
    `group`, a `torch.distributed` process group whose ranks all make the same calls, deals them the branches.
    `backend` picks the attention kernel: "auto", "sdpa", "fused" or "triton".
    `strict=True` raises `FallbackError` wherever cfgcache would otherwise warn and take the stock path.
    """
    options = Options(backend, strict, budget, predict, pack, page_size, kv_bits, group)
    integration = _integration_for(target)
    handle = Handle(target, integration, options)
    integration.attach(target, handle._begin)
    _handles[target] = handle
    return handle


def disable(target: Any) -> None:
    """Restore stock. Does nothing to a target that is not enabled."""
    _integration_for(target)
    if handle := _handles.get(target):
        handle.disable()


@functools.cache
def _integrations() -> EntryPoints:
    return entry_points(group="cfgcache.integrations")  # reads the metadata of every installed package


def _integration_for(target: Any) -> Integration:
    entries = _integrations()
    if not entries:
        raise RuntimeError("cfgcache finds its integrations through package metadata: install it with pip")
    for entry in entries:
        # An object cannot come from a library that was never imported.
        if entry.name in sys.modules and (integration := entry.load()).accepts(target):
            return integration
    hint = "; enable its .model" if type(target).__module__.startswith("transformers.pipelines") else ""
    raise TypeError(f"expected a diffusers pipeline or a transformers model, got {type(target).__name__}{hint}")
