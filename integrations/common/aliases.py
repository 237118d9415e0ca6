"""Finds the ways to a weight's memory that lead past torch: numpy arrays, buffers and pointers."""

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import modules

MAX_OBJECTS = 4000  # that are looked at around a callback, nearest first
OPAQUE_PACKAGES = {"torch", "numpy", "diffusers", "transformers", "tokenizers", "accelerate", "tqdm", "cfgcache"}
POINTER_PACKAGES = {"ctypes", "_ctypes", "cffi", "cupy"}


def memory_of(tensor: Tensor) -> list[int]:
    """Returns the addresses of the storages behind a tensor."""
    if inner := modules.inner_tensors(tensor):
        return [address for part in inner for address in memory_of(part)]
    has_storage = tensor.layout == torch.strided and not tensor.is_meta
    return [tensor.untyped_storage().data_ptr() if has_storage and tensor.numel() else id(tensor)]


def may_bypass_torch(callers: Iterable[Any], weights: list[Tensor], tables: Iterable[dict[Any, Any]]) -> bool:
    """Returns whether a weight was handed to numpy, or the callers hold an array of one, a pointer or a table."""
    parts = {id(part): part for weight in weights for part in modules.inner_tensors(weight) or [weight]}
    on_host = [part.untyped_storage() for part in parts.values() if part.is_cpu and part.layout == torch.strided]
    # Handing memory to numpy makes its storage unresizable.
    shared = [storage for storage in on_host if not storage.resizable()]
    own_users = Counter(storage.data_ptr() for storage in shared)
    if any(modules.tensors_on(storage) > own_users[storage.data_ptr()] for storage in shared):
        return True
    table_identities = set(map(id, tables))
    for held in islice(_reachable(callers), MAX_OBJECTS):
        if id(held) in table_identities or _package(held) in POINTER_PACKAGES:
            return True
        if isinstance(held, (np.ndarray, memoryview)):
            address = np.asarray(held).ctypes.data
            if any(0 <= address - storage.data_ptr() < storage.nbytes() for storage in on_host):
                return True
    return False


def _reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """Yields what the roots hold, breadth first.

    It follows closures, the globals that a function names, containers and the user's own objects.
    """
    found = {id(root): root for root in roots}
    pending = list(found.values())
    for held in pending:
        yield held
        for inner in islice(_held_by(held), MAX_OBJECTS):
            if type(inner) not in (str, int, float) and id(inner) not in found:
                found[id(inner)] = inner
                pending.append(inner)


def _held_by(value: Any) -> Iterable[Any]:
    package = _package(value)
    is_library_code = isinstance(value, (FunctionType, type)) and package in sys.stdlib_module_names
    if package in OPAQUE_PACKAGES or is_library_code or isinstance(value, ModuleType):
        return ()
    if not isinstance(value, FunctionType):
        return gc.get_referents(value)
    names = list(_names(value.__code__))
    named = [value.__globals__.get(name) for name in names]
    for module in [each for each in named if isinstance(each, ModuleType)]:
        named += map(vars(module).get, names)
    return *named, value.__closure__, value.__defaults__, value.__kwdefaults__


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _package(value: Any) -> str:
    kind = type(value)
    if kind is ModuleType:
        return value.__name__.partition(".")[0]
    name = value.__module__ if kind is FunctionType or issubclass(kind, type) else kind.__module__
    return name.partition(".")[0] if isinstance(name, str) else ""
