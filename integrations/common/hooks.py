"""Hooks may look. One that edits was written for stock's tokens and stock's calls, which a fast path changes."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from cfgcache.patching import PerThread, Slot, patched

from .fallback import Unsupported, is_shape_error
from .modules import edit_count
from .trees import tensors

Hooks = Mapping[str, tuple[dict[int, Any], ...]]  # `hook_tables`, by the name of their module
_by_value = PerThread[bool | None](None)  # None outside `watched`


@contextmanager
def watched(hooks: Hooks, by_value: bool = False) -> Iterator[None]:
    """Inside the block, a hook that edits this thread's tensors raises `Unsupported`.

    `by_value` copies the tensors, and so also sees edits through `.data` and in inference mode.
    """
    slots = [
        Slot(table, key, functools.partial(_watch, name))
        for name, tables in hooks.items()
        for table in tables
        for key in list(table)
    ]
    with _by_value.set(by_value), patched(slots):
        yield


def _watch(name: str, hook: Any, module: nn.Module, /, *given: Any) -> Any:
    if _by_value.value is None:
        return hook(module, *given)
    before = _marks(given)
    copies = [(tensor, tensor.clone()) for tensor in tensors(given) if _by_value.value]
    try:
        result = hook(module, *given)
    except (IndexError, RuntimeError) as error:
        if is_shape_error(error):
            raise Unsupported(f"a hook on {name} expects stock's shapes") from error
        raise
    replaced = result is not None and _marks(result) not in (before, _marks(given[-1]))
    if replaced or _marks(given) != before or not all(a.allclose(b, 0, 0, equal_nan=True) for a, b in copies):
        raise Unsupported(f"a hook on {name} edits its tensors")
    return result


def _marks(value: Any) -> list[Any]:
    """Keywords count too: peft's hooks add one that gives each row of the batch its own adapter."""
    parts = value if isinstance(value, tuple) else (value,)
    keywords = [key for part in parts if type(part) is dict for key in part]
    return [*keywords, *((id(tensor), edit_count(tensor)) for tensor in tensors(value))]
