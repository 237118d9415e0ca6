"""Hooks may look. One that edits was written for stock's tokens and stock's calls, which a fast path changes."""

import functools
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from cfgcache.overlay import Slot, overlaid

from .modules import edit_count
from .refusals import Unsupported

Hooks = Mapping[str, tuple[dict[int, Any], ...]]  # `hook_tables`, by the name of their module


class _Thread(threading.local):
    watching = False


_thread = _Thread()


@contextmanager
def watched(hooks: Hooks) -> Iterator[None]:
    """Inside the block, a hook that edits this thread's tensors raises `Unsupported`."""
    slots = [
        Slot(table, key, functools.partial(_watch, name))
        for name, tables in hooks.items()
        for table in tables
        for key in list(table)
    ]
    outer = _thread.watching
    try:
        _thread.watching = True
        with overlaid(slots):
            yield
    finally:
        _thread.watching = outer


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors(item)


def _watch(name: str, hook: Any, module: nn.Module, /, *given: Any) -> Any:
    if not _thread.watching:
        return hook(module, *given)
    before = _marks(given)
    result = hook(module, *given)
    if _marks(given) != before or (result is not None and _marks(result) not in (before, _marks(given[-1]))):
        raise Unsupported(f"a hook on {name} edits its tensors")
    return result


def _marks(value: Any) -> list[Any]:
    """Keywords count too: peft's hooks add one that gives each row of the batch its own adapter."""
    parts = value if isinstance(value, tuple) else (value,)
    keywords = [key for part in parts if type(part) is dict for key in part]
    return [*keywords, *((id(tensor), edit_count(tensor)) for tensor in tensors(value))]
