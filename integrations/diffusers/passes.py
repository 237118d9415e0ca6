"""One denoiser pass under a plan. Our processors are on the model only while some thread is inside one."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from . import internals
from .condition import tensors
from .family import Plan, Unsupported
from .overlay import Slot, attribute, overlaid


class _Thread(threading.local):
    current: tuple[Plan, dict[Any, int]] | None = None  # the plan, and the layer number of each attention module


_thread = _Thread()


@contextmanager
def planned(plan: Plan, layers: dict[Any, int], hooks: dict[str, tuple[dict[int, Any], ...]]) -> Iterator[None]:
    slots = [attribute(attn, "processor", _process) for attn in layers]
    for name, tables in hooks.items():
        watch = functools.partial(_watch, name)
        slots += [Slot(table, key, watch) for table in tables for key in list(table)]
    outer = _thread.current
    try:
        _thread.current = plan, layers
        with overlaid(slots):
            yield
    finally:
        _thread.current = outer


def in_pass() -> bool:
    return _thread.current is not None


def _process(stock: Any, attn: Any, /, *args: Any, **kwargs: Any) -> Any:
    current = _thread.current
    if current is None or attn not in current[1]:
        return stock(attn, *args, **kwargs)
    plan, layers = current
    return plan.process(layers[attn], stock, attn, *args, **kwargs)


def _watch(name: str, hook: Any, module: nn.Module, /, *given: Any) -> Any:
    """Hooks may look. One that edits was written for stock's tokens and stock's calls, which a plan changes."""
    if not in_pass():
        return hook(module, *given)
    before = _marks(given)
    result = hook(module, *given)
    if _marks(given) != before or (result is not None and _marks(result) not in (before, _marks(given[-1]))):
        raise Unsupported(f"a hook on {name} edits its tensors")
    return result


def _marks(value: Any) -> list[tuple[int, int]]:
    return [(id(tensor), internals.edit_count(tensor)) for tensor in tensors(value)]
