"""Copies a sampler with all that it can reach, so that a run which the user does not see changes nothing of theirs.

`copy.deepcopy` would share a function's closure and globals, and would copy every model's weights.
"""

import copy
import functools
import io
import random
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from enum import Enum
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from cfgcache.budget.probe import Unreadable

SMALL = 4096  # values in a tensor or items in a container. A larger one holds data, and no sampler's state.
MAX_PARTS = 20_000
CALLBACKS = re.compile(r"\w*(callback|hook)\w*|on_\w+")
PLAIN = int, float, str, bytes, type(None), Enum, np.generic, torch.dtype, torch.device
LIBRARIES = {*sys.stdlib_module_names, "cfgcache", "torch", "numpy", "scipy", "tqdm", "transformers", "torchsde"}
DECORATORS = "torch.utils._contextlib", "torch.amp.autocast_mode"  # such as `torch.no_grad()`


class Isolation:
    """One copy. Callbacks and progress bars in it do nothing, and torch's generators and modules' layers are shared."""

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor]) -> None:
        self._copy_tensor = copy_tensor
        self._copies: dict[int, tuple[int, Any, Any]] = {}  # by id: its number, its copy, and itself to keep that id
        self.generators: list[torch.Generator] = []
        self.description: list[Hashable] = []  # equal for values that hold the same, such as a lambda made anew

    def __call__(self, value: Any, name: Any = "") -> Any:
        """Returns the copy of a value that goes by this name."""
        if isinstance(value, PLAIN):
            self.description.append(hash(repr(value)))
            return value
        if callable(value) and isinstance(name, str) and CALLBACKS.fullmatch(name):
            return _ignore
        if id(value) in self._copies:
            number, copied, _ = self._copies[id(value)]
            self.description.append(("again", number))
            return copied
        if len(self._copies) > MAX_PARTS:
            raise Unreadable("can reach too many objects to be copied for a dry run")
        self.description.append(value if isinstance(value, type) else type(value))
        return self._remember(value, self._copy(value))

    def _remember(self, value: Any, copied: Any) -> Any:
        """Records a copy, which must come before its parts if those can refer back to it."""
        return self._copies.setdefault(id(value), (len(self._copies), copied, value))[1]

    def _copy(self, value: Any) -> Any:
        match value:
            case Tensor() | np.ndarray():
                return self._array(value)
            case torch.Generator():
                self.generators.append(value)
            case random.Random() | np.random.Generator() | np.random.RandomState():
                return copy.deepcopy(value)
            case list() | dict() | tuple() | deque() | set() if len(value) <= SMALL:
                return self._container(value)
            case functools.partial():
                return functools.partial(self(value.func), *self(value.args), **self(value.keywords))
            case MethodType():
                return MethodType(self(value.__func__), self(value.__self__))
            case BuiltinMethodType() if isinstance(value.__self__, (list, dict, deque, set)):
                return getattr(self(value.__self__), value.__name__)
            case FunctionType():
                return self._function(value)
            case tqdm():
                return tqdm(disable=True)
            case type() | ModuleType() | io.IOBase():
                pass
            case Iterator():
                with suppress(TypeError):
                    return copy.copy(value)
                raise Unreadable("draws from an iterator that a dry run would use up")
            case _ if _has_own_state(value):
                return self._object(value)
        return value

    def _array(self, array: Tensor | np.ndarray) -> Any:
        is_small = np.prod(array.shape) <= SMALL
        # Its values may be a schedule. Those on a device are not read, so a real run checks its sigmas.
        has_values = is_small and array.ndim <= 1 and getattr(array, "is_cpu", True)
        self.description.append(hash(repr(array.tolist())) if has_values else array.ndim)
        if isinstance(array, Tensor):
            return self._copy_tensor(array)
        return array.copy() if is_small else array

    def _container(self, value: Any) -> Any:
        if isinstance(value, tuple):
            items = list(map(self, value))
            return tuple(items) if type(value) is tuple else getattr(value, "_make", lambda _: value)(items)
        if type(value) not in (list, dict, deque):
            self.description.append(hash(repr([x for x in _items(value) if isinstance(x, PLAIN)])))
            return copy.copy(value)
        copied = self._remember(value, copy.copy(value))
        self.description.append(len(value))
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            self.description.append(hash(key))
            copied[key] = self(item, key)
        return copied

    def _function(self, function: FunctionType) -> FunctionType:
        code = function.__code__
        self.description.append(code)
        home = function.__globals__.get("__name__", "")
        is_library = home.partition(".")[0] in LIBRARIES
        if is_library and home not in DECORATORS:
            return function
        names = function.__globals__ if is_library else dict(function.__globals__)
        cells = tuple(self._cell(cell) for cell in function.__closure__ or ())
        copied = self._remember(function, FunctionType(code, names, function.__name__, None, cells or None))
        for name, cell, own in zip(code.co_freevars, function.__closure__ or (), cells, strict=True):
            with suppress(ValueError):  # the enclosing function has yet to assign it
                own.cell_contents = self(cell.cell_contents, name)
        copied.__defaults__ = self(function.__defaults__)
        copied.__kwdefaults__ = self(function.__kwdefaults__)
        for name in () if is_library else sorted(_names_in(code) & names.keys()):
            names[name] = self(names[name], name)
        return copied

    def _cell(self, cell: CellType) -> CellType:
        """Returns the copy of a variable, which several functions may share."""
        return self._remember(cell, CellType())

    def _object(self, value: Any) -> Any:
        copied = self._remember(
            value, object.__new__(type(value)) if isinstance(value, nn.Module) else copy.copy(value)
        )
        if copied is not value:
            for name, part in list(vars(value).items()):
                is_torchs = isinstance(value, nn.Module) and name.startswith("_")
                vars(copied)[name] = part if is_torchs else self(part, name)
        return copied


def _has_own_state(value: Any) -> bool:
    """Returns whether it is an object of the user's or a plain namespace, with nothing to release when it is freed."""
    is_library = type(value).__module__.partition(".")[0] in LIBRARIES
    is_copyable = hasattr(value, "__dict__") and not hasattr(value, "__del__")
    return is_copyable and (not is_library or isinstance(value, (SimpleNamespace, Namespace)))


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _ignore(*_: Any, **__: Any) -> None:
    """Stands in for a callback."""
