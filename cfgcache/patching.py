"""Temporary wrappers on objects that threads share. Each stays for as long as any thread needs it."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

T = TypeVar("T")
_lock = threading.RLock()


class PerThread(threading.local, Generic[T]):
    """What a patch acts on in this thread. Unlike a `ContextVar`, it can be read in compiled code."""

    _all: ClassVar[dict[int, "PerThread[Any]"]] = {}

    def __init__(self, value: T) -> None:  # runs again in each thread
        self.value, self._all[id(self)] = value, self

    @classmethod
    def borrowed(cls) -> AbstractContextManager[None]:
        """Gives the thread that enters it this thread's present values."""
        values = [(each, each.value) for each in list(cls._all.values())]

        @contextmanager
        def lent() -> Iterator[None]:
            with ExitStack() as stack:
                for each, value in values:
                    stack.enter_context(each.set(value))
                yield

        return lent()

    @contextmanager
    def set(self, value: T) -> Iterator[None]:
        outer, self.value = self.value, value
        try:
            yield
        finally:
            self.value = outer


class Patch:
    """Calls `around(stock, *args, **kwargs)`, which must pass straight through for a thread that has no run."""

    def __init__(self, stock: Any, around: Callable[..., Any], shadows_class: bool) -> None:
        self.__wrapped__ = stock
        self.around = around
        self.shadows_class = shadows_class
        self.users = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> Any:
        """A model copied in mid-call gets the stock object."""
        return unpatched, (self.__wrapped__,)


class _MethodPatch(Patch):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)


class _ClassTable:
    """A class's own attributes, which unlike `vars` of it can be written."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self.get = vars(kind).get

    def __contains__(self, key: str) -> bool:
        return key in vars(self._kind)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self._kind, key, value)

    def __delitem__(self, key: str) -> None:
        delattr(self._kind, key)


@functools.lru_cache
def _signed(kind: Any, is_traced: bool) -> type[Patch]:
    """For objects of that kind. diffusers picks a processor's arguments by `signature(processor.__call__)`."""

    def call(self: Patch, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.__wrapped__, *args, **kwargs)

    # A finished signature is much faster, but `torch.compile` cannot always read one.
    vars(call).update(
        {"__wrapped__": kind.__call__} if is_traced else {"__signature__": inspect.signature(kind.__call__)}
    )
    return type("Patch", (Patch,), {"__call__": call})


class Slot(NamedTuple):
    table: MutableMapping[Any, Any] | _ClassTable
    key: Any
    around: Callable[..., Any]
    inherited: Any = None  # what `key` resolves to while the table lacks it
    is_traced: bool = False  # by `torch.compile`


def attribute(owner: Any, name: str, around: Callable[..., Any]) -> Slot:
    return Slot(vars(owner), name, around, getattr(owner, name))


def method(kind: type, name: str, around: Callable[..., Any]) -> Slot:
    """For objects whose attributes get copied about, where a patch would stay bound to the wrong one."""
    return Slot(_ClassTable(kind), name, around, unpatched(getattr(kind, name)))


def unpatched(value: Any) -> Any:
    return patch.__wrapped__ if (patch := _as_patch(value)) else value


def _as_patch(value: Any) -> Patch | None:
    value = value.__self__ if isinstance(value, MethodType) else value
    return value if isinstance(value, Patch) else None


@contextmanager
def patched(slots: Iterable[Slot]) -> Iterator[None]:
    held = []
    try:
        with _lock:
            for table, key, around, inherited, is_traced in slots:
                current = table.get(key, inherited)
                kind = _MethodPatch if isinstance(table, _ClassTable) else _signed(current.__class__, is_traced)
                patch = _as_patch(current) or kind(current, around, key not in table)
                patch.users += 1
                held.append((table, key, patch))
                # A graph is guarded on a method's code, but on any other `forward`'s identity.
                table[key] = patch.__call__ if is_traced and key == "forward" else patch
        yield
    finally:
        with _lock:
            for table, key, patch in held:
                patch.users -= 1
                # Whoever replaced it meanwhile wins: model offload hooks the model again as each call ends.
                if not patch.users and _as_patch(table.get(key)) is patch:
                    if patch.shadows_class:
                        del table[key]
                    else:
                        table[key] = patch.__wrapped__
