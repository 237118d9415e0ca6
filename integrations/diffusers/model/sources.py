"""Whether a class of diffusers computes by the very source that cfgcache was tested against."""

import functools
import hashlib
import inspect
from pathlib import Path
from typing import Any

from ...common.modules import is_library_code

TESTED = Path(__file__).with_name("tested_sources.txt")


def is_tested(kind: type) -> bool:
    """Returns whether the class runs source that was tested. Other libraries' classes pass: `obstacles` judges them."""
    return not kind.__module__.startswith("diffusers.") or source_key(kind, entry_of(kind)) in tested_keys()


def entry_of(kind: Any) -> Any:
    """Returns the method that a module or a processor runs."""
    return kind.forward if hasattr(kind, "forward") else kind.__call__


@functools.lru_cache(maxsize=1024)
def source_key(kind: type, entry: Any) -> str | None:
    """Returns a hash of a `forward` or a `__call__`, and of the methods and functions of its file that it reaches.

    It returns None if any of them was patched.
    """
    functions = [entry]
    hasher = hashlib.sha256(kind.__name__.encode())
    for function in functions:
        inner = inspect.unwrap(function, stop=lambda wrapper: not _is_installed(wrapper))
        if not _is_installed(inner):
            return None
        if inner.__module__.startswith("diffusers."):
            hasher.update(inspect.getsource(inner).encode())
            for name in sorted(inner.__code__.co_names):
                named = inspect.getattr_static(kind, name, None) or inner.__globals__.get(name)
                named = getattr(named, "__func__", named)
                if inspect.isfunction(named) and named.__module__ == inner.__module__ and named not in functions:
                    functions.append(named)
    return hasher.hexdigest()[:8]


def _is_installed(function: Any) -> bool:
    """Returns whether the function comes from a source file of diffusers or torch, and was not made at run time."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    return is_library_code(function, "diffusers") and Path(file).is_file()


@functools.cache
def tested_keys() -> frozenset[str]:
    return frozenset(TESTED.read_text().split())
