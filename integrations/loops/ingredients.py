"""Lists what a function's behaviour may rest on, since a lambda or a partial is a new object in every call."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

MAX_DEPTH = 6
MAX_INGREDIENTS = 4096
PLAIN = int, float, str, type(None), CodeType, type


def ingredients(value: Any) -> list[Any]:
    """Returns its code, and the values in its defaults, its closure, its attributes and its plain globals."""
    return list(islice(_walk(value, MAX_DEPTH), MAX_INGREDIENTS))


def description(value: Any) -> tuple[Hashable, ...]:
    """Returns a key that is equal for values with equal ingredients. It keeps no tensor and reads no device."""
    return tuple(map(_describe, ingredients(value)))


def _describe(leaf: Any) -> Hashable:
    if isinstance(leaf, PLAIN):
        return leaf
    if isinstance(leaf, (Tensor, np.ndarray, np.generic)):
        is_schedule = leaf.ndim <= 1 and getattr(leaf, "is_cpu", True)
        return tuple(leaf.shape), hash(tuple(leaf.flatten()[:MAX_INGREDIENTS].tolist())) if is_schedule else None
    return type(leaf).__module__, type(leaf).__qualname__


def _walk(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and not isinstance(value, (*PLAIN, Tensor, nn.Module, ModuleType)):
        for part in _parts(value):
            yield from _walk(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        enclosed = (cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell))
        globals_used = (each for each in named if not isinstance(each, (type, ModuleType, list, dict)))
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *enclosed, *globals_used]
    return list(getattr(value, "__dict__", {}).values())


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:  # the enclosing function has yet to assign it
        return False
