"""The ways in which a fast path gives up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from cfgcache.report import FallbackError, first_line


class Unsupported(Exception):
    """Says that cfgcache does not understand something. The text is the reason given to the user."""


def attempt(fast_path: Callable[[], Any], out_of_memory: str | None) -> tuple[Any, str | None]:
    """Returns the fast path's result, or the reason to fall back. With no reason for `out_of_memory`, that raises.

    The error does not leave this frame, so the failed pass's activations are gone when the caller runs stock.
    """
    try:
        return fast_path(), None
    except Unsupported as error:
        return None, str(error)
    except (RuntimeError, MemoryError) as error:
        if out_of_memory is None or not is_out_of_memory(error):
            raise
        return None, out_of_memory


def retrying(compute: Callable[[], Any], free: Callable[[], bool]) -> Any:
    """Returns `compute()`, which runs once more if memory runs out and `free` finds some."""
    try:
        return compute()
    except (RuntimeError, MemoryError) as error:
        if not (is_out_of_memory(error) and free()):
            raise
    return compute()


@contextmanager
def as_unsupported(reason: str) -> Iterator[None]:
    """Turns errors into `Unsupported`, for code that rests on a library's names and shapes.

    Any release may change those.
    """
    try:
        yield
    except (AttributeError, AssertionError, ImportError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, FallbackError) or is_out_of_memory(error):
            raise
        raise Unsupported(f"{reason} ({type(error).__name__}: {first_line(error)})") from error


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(sign in str(error) for sign in signs)


def is_shape_error(error: Exception) -> bool:
    line = first_line(error).lower()
    named = isinstance(error, RuntimeError) and ("size" in line or "shape" in line)
    return (named and not is_out_of_memory(error)) or isinstance(error, IndexError)
