"""Tells whether a callback may have edited some modules, at a cost that hardly grows with the model.

It watches the ways in which an edit can be made, and reads no weight:

    through torch       any operation on a tensor that shares a weight's memory
    through Python      the modules' attributes, children and hooks, and the objects that hold their settings
    behind both         an array or a pointer to a weight that was made earlier, compiled code, or another thread

The answer errs towards "may have". The caller then goes by the checksums of `changes.py`.
"""

import functools
import operator
import queue
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from tqdm import TMonitor

from cfgcache.patching import unpatched
from cfgcache.undo import Undoing

from . import aliases, modules, offload
from .digests import LITERAL
from .trees import tensors

METADATA = {"dtype", "device", "shape", "ndim", "is_cuda", "is_meta", "size", "dim", "numel", "is_floating_point"}
THREADING_PACKAGES = {"threading", "queue", "concurrent", "multiprocessing"}
WAITS = {"wait", "join", "result", "exception", "get", "recv"}
BLOCKING_TYPES = type(threading.Lock()), queue.SimpleQueue


class EditWatch:
    def __init__(self, watched: list[nn.Module], callers: Iterable[Any], also: Callable[[], Any]) -> None:
        """Prepares to watch these modules.

        `callers` are the callbacks, and whatever they are given. `also` reads further state that must not change.
        """
        self._modules = watched
        self._also = also
        self._tables = list(map(dict.values, modules.tables(watched)))
        self._settings: list[Collection[Any]] = [vars(kind).values() for kind in set(map(type, watched))]
        self._settings += map(dict.values, modules.global_hooks())
        held = list(_setting_objects(watched))
        self._settings += [view for view in map(_contents, held) if view is not None]
        self._settings += (vars(type(each)).values() for each in {type(x): x for x in held if callable(x)}.values())
        # An array among the settings, or a weight on disk, can be written with nothing to show it.
        self.is_blind = (
            any(isinstance(each, np.ndarray) for each in held)
            or offload.has_weights_on_disk(watched)
            or aliases.may_bypass_torch(callers, self._weights(), modules.tables(watched))
        )

    def run(self, callback: Callable[[], Any], given: Any) -> tuple[Any, bool]:
        """Returns the callback's result, and whether it may have made an edit. `given` holds no weight."""
        if sys.getprofile() is not None:
            return callback(), True
        settings = _flat(self._settings)
        others = (self._also(), _other_threads())
        witness = _Witness(self._weights, self._read_tables, given)
        with Undoing(witness.stop):
            witness.start()
            result = callback()
        is_same = _are_identical(settings, _flat(self._settings)) and others == (self._also(), _other_threads())
        if witness.tables is not None:
            is_same = is_same and _are_identical(witness.tables, self._read_tables())
            witness.tables = None  # its hook makes it a cycle, which must not keep replaced weights alive
        return result, witness.is_alarmed or not is_same

    def _read_tables(self) -> list[Any]:
        return [*_flat(self._tables), *map(type, self._modules)]

    def _weights(self) -> list[Tensor]:
        """Returns the weights as they are now, since offloading replaces them in every pass."""
        held = _flat([*self._tables, *self._settings])
        return [value for value in held if isinstance(value, Tensor)]


class _Witness(TorchFunctionMode):
    """Sees this thread's torch operations, and through the profiler's hook its function calls."""

    def __init__(self, weights: Callable[[], list[Tensor]], read_tables: Callable[[], list[Any]], given: Any) -> None:
        super().__init__()
        self.is_alarmed = False
        self.tables: list[Any] | None = None  # as they were before any code that could write to them
        self._read_tables = read_tables
        self._weight_memory = functools.cache(lambda: set(chain.from_iterable(map(aliases.memory_of, weights()))))
        self._harmless = set(map(id, tensors(given)))  # tensors that are made from these join them
        self._hook = self._on_event

    def start(self) -> None:
        self.__enter__()
        sys.setprofile(self._hook)

    def stop(self) -> None:
        if sys.getprofile() is self._hook:
            sys.setprofile(None)
        else:
            self.is_alarmed = True
        if modules.innermost_function_mode() is self:
            self.__exit__(None, None, None)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_alarmed or sys.getprofile() is not self._hook:
            return function(*args, **kwargs or {})
        sys.setprofile(None)  # our own code is of no interest
        try:
            unknown = [x for x in tensors([args, kwargs]) if id(x) not in self._harmless]
            if unknown and not _reads_metadata(function):
                self.is_alarmed = self._may_be_weights(unknown)
            result = function(*args, **kwargs or {})
            self._harmless.update(map(id, tensors(result)))
            return result
        finally:
            sys.setprofile(self._hook)

    def _may_be_weights(self, unknown: list[Tensor]) -> bool:
        try:
            return any(self._weight_memory().intersection(aliases.memory_of(tensor)) for tensor in unknown)
        except RuntimeError:  # a kind of tensor that does not tell where it lies
            return True

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            self.is_alarmed |= _blocks(function) and frame.f_globals.get("__name__") != "threading"
        elif event == "call":
            hides_its_work, names_a_table = _judge(frame.f_code, frame.f_globals.get("__name__") or "")
            if hides_its_work:
                self.is_alarmed = True
                self.stop()  # or `torch.compile` would build another graph for this mode
            elif names_a_table and self.tables is None:
                self.tables = self._read_tables()


@functools.lru_cache(maxsize=8192)
def _judge(code: CodeType, module_name: str) -> tuple[bool, bool]:
    """Returns whether this code waits for another thread or runs a graph, and whether it may edit a module."""
    package = module_name.partition(".")[0]
    waits = package in THREADING_PACKAGES and code.co_name in WAITS
    if waits or modules.enters_compiled_code(module_name, code.co_name):
        return True, False
    if package in sys.stdlib_module_names or code is nn.Module.__getattr__.__code__:
        return False, False
    return False, not modules.TABLE_NAMES.isdisjoint((*code.co_names, *(x for x in code.co_consts if type(x) is str)))


def _other_threads() -> list[tuple[FrameType, int]]:
    """Returns where each other thread stands. One that has moved may have made an edit."""
    # tqdm's monitor wakes every few seconds, and only redraws its bars.
    harmless = {threading.get_ident(), *(each.ident for each in threading.enumerate() if isinstance(each, TMonitor))}
    return [(frame, frame.f_lasti) for thread, frame in sys._current_frames().items() if thread not in harmless]


def _blocks(builtin: Any) -> bool:
    owner = getattr(builtin, "__self__", None)
    return builtin is time.sleep or (type(owner) in BLOCKING_TYPES and builtin.__name__ in ("acquire", "get"))


def _reads_metadata(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return (getattr(function.__self__, "__name__", "") if name == "__get__" else name) in METADATA


def _setting_objects(watched: list[nn.Module]) -> Iterator[Any]:
    """Yields processors, a LoRA's scales, offloaded weights' stores, and all that those hold."""
    values = [value for module in watched for _, value in modules.settings(module)]
    values += offload.stores_in_memory(watched)
    seen = set()
    for value in values:
        if not isinstance(value := unpatched(value), (*LITERAL, Tensor, nn.Module, type)) and id(value) not in seen:
            seen.add(id(value))
            if not hasattr(value, "__qualname__") and not isinstance(value, functools.partial):
                yield value
                values += _contents(value) or ()


def _contents(value: Any) -> Collection[Any] | None:
    """Returns a live view of what an object holds, or None if it holds nothing that can be listed."""
    if isinstance(value, (list, tuple, set)):
        return value
    table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return None if table is None else dict.values(table)


def _flat(views: Iterable[Collection[Any]]) -> list[Any]:
    return list(chain.from_iterable(views))


def _are_identical(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(map(operator.is_, before, after))
