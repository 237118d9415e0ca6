"""Says which record of audits a request belongs to, and where it lies among that record's calls."""

import re
import statistics
import threading
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from cfgcache.audits import AuditStore, Call
from cfgcache.audits.store import Key

from ..common.changes import autocasts, fingerprint
from ..common.fallback import Unsupported
from .reading import Reading
from .request import Request

SCALES = re.compile(r"eta|s_churn|s_noise|\w*(guidance|cfg|scale)\w*")

store = AuditStore()
_stores_of_functions: weakref.WeakKeyDictionary[Any, AuditStore] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class Shelf(NamedTuple):
    """Where a request's audits lie."""

    store: AuditStore
    key: Key
    is_lasting: bool  # whether the key will mean the same model in another process


def shelf_of(request: Request, reading: Reading, name: str | None) -> Shelf:
    owner = getattr(request.model, "__self__", request.model)  # of a bound method
    weights = _weights(owner)
    loop = reading.loop
    sampler = request.title, loop.noisy, loop.higher_order, max(call.branch for call in reading.calls)
    model = name, getattr(request.model, "__name__", None) if weights else None, request.prediction, loop.conditioned
    key = Key(Key.part(repr([sampler, model, request.x.dtype, autocasts()])), Key.part(weights))
    if name or weights:
        return Shelf(store, key, is_lasting=True)
    with _lock, suppress(TypeError):  # not every object can be referred to weakly
        return Shelf(_stores_of_functions.setdefault(owner, AuditStore()), key, is_lasting=False)
    return Shelf(AuditStore(), key, is_lasting=False)


def call_of(request: Request, reading: Reading) -> Call:
    levels = reading.loop.levels[:-1]
    settings = getattr(request.sampler, "keywords", {}) | request.keywords | (request.keywords.get("extra_args") or {})
    scales = {name: float(x) for name, x in settings.items() if SCALES.fullmatch(name) and type(x) in (int, float)}
    size = max(request.x[:1].numel(), 1)
    return Call(len(levels), size, round(levels[0], 6), round(statistics.fmean(levels), 6), reading.loop.noisy, scales)


def _weights(owner: Any) -> bytes:
    """Returns a digest of a module's weights, or nothing if it has none that can be read. This waits for the device."""
    if isinstance(owner, nn.Module) and next(owner.parameters(), None) is not None:
        with suppress(Unsupported):
            return fingerprint(owner) + repr(list(map(_settings, owner.modules()))).encode()
    return b""


def _settings(module: nn.Module) -> list[Any]:
    """Returns its class and plain attributes, since wrappers of one network differ in their guidance."""
    attributes = sorted(vars(module).items())
    plain = [(name, x) for name, x in attributes if isinstance(x, (int, float, str)) and not name.startswith("_")]
    return [type(module).__qualname__, *plain]
