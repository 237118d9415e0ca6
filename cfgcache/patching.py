"""Temporary wrappers on objects that threads share. Each stays for as long as any thread needs it."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from operator import attrgetter
from types import MethodType
from typing import Any, Generic, NamedTuple, TypeVar

from .undo import Undoing

T = TypeVar("T")
_lock = threading.RLock()


class PerThread(threading.local, Generic[T]):
    """Holds what a patch acts on in this thread. Unlike a `ContextVar`, it can be read in compiled code."""

    def __init__(self, value: T) -> None:  # runs again in each thread
        self.value = value

    @contextmanager
    def set(self, value: T) -> Iterator[None]:
        with Undoing(functools.partial(setattr, self, "value", self.value)):
            self.value = value
            yield


class Patch:
    """Calls each wrapper as `around(*bound, inner, *args, **kwargs)`, the latest first, and then the stock object.

    A wrapper that several threads add runs once, so it must pass straight through for a thread that has no run.
    """

    signature: inspect.Signature | None = None

    def __init__(self, stock: Any, shadows_class: bool) -> None:
        self.__wrapped__ = self.call = stock
        self.shadows_class = shadows_class
        self.wrappers: dict[Callable[..., Any], dict[object, tuple[Any, ...]]] = {}  # with what each user bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def add(self, around: Callable[..., Any], bound: tuple[Any, ...], user: object = None) -> None:
        if around not in self.wrappers:
            self.call = self._wrap(self.call, around, bound)
        self.wrappers.setdefault(around, {})[user] = bound

    def remove(self, around: Callable[..., Any], user: object = None) -> None:
        """Drops one user's need of a wrapper.

        It is safe to call again after an interrupt, or after an `add` that was cut short.
        """
        users = self.wrappers.get(around, {})
        users.pop(user, None)
        if not users:
            self.wrappers.pop(around, None)
            call = self.__wrapped__
            for each, its_users in self.wrappers.items():
                call = self._wrap(call, each, next(iter(its_users.values())))
            self.call = call

    def _wrap(self, inner: Any, around: Callable[..., Any], bound: tuple[Any, ...]) -> Any:
        call: Any = functools.partial(around, *bound, inner)
        if self.signature is not None:
            call.__signature__ = self.signature
        return call

    def __reduce__(self) -> Any:
        """Gives the stock object to a model that is copied in mid-call."""
        return unpatched, (self.__wrapped__,)


class _MethodPatch(Patch):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)


class _ClassTable:
    """Shows a class's own attributes as a table that, unlike `vars` of the class, can be written."""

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
def _signed(kind: Any, is_eager_processor: bool) -> type[Patch]:
    """Returns a `Patch` class whose `__call__` has the signature of `kind`'s.

    diffusers picks a processor's arguments by `signature(processor.__call__)`.
    """
    if is_eager_processor:  # a finished signature is far faster to read, but `torch.compile` cannot trace this form
        signature = inspect.signature(MethodType(kind.__call__, kind))
        return type("Patch", (Patch,), {"__call__": property(attrgetter("call")), "signature": signature})

    def call(self: Patch, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    vars(call)["__wrapped__"] = kind.__call__
    return type("Patch", (Patch,), {"__call__": call})


class Slot(NamedTuple):
    table: MutableMapping[Any, Any] | _ClassTable
    key: Any
    around: Callable[..., Any]
    bound: tuple[Any, ...]  # what `around` needs to know of this slot, whichever thread patches it
    inherited: Any  # what `key` resolves to while the table lacks it
    is_traced: bool = False  # by `torch.compile`


def attribute(owner: Any, name: str, around: Callable[..., Any], *bound: Any, is_traced: bool = False) -> Slot:
    return Slot(vars(owner), name, around, bound, getattr(owner, name), is_traced)


def method(kind: type, name: str, around: Callable[..., Any]) -> Slot:
    """Returns a slot on the class, for objects whose attributes get copied about.

    A patch on such an instance would stay bound to the wrong one.
    """
    return Slot(_ClassTable(kind), name, around, (), unpatched(getattr(kind, name)))


def unpatched(value: Any) -> Any:
    return patch.__wrapped__ if (patch := _as_patch(value)) else value


def _as_patch(value: Any) -> Patch | None:
    value = value.__self__ if isinstance(value, MethodType) else value
    return value if isinstance(value, Patch) else None


@contextmanager
def patched(slots: Iterable[Slot]) -> Iterator[None]:
    held: list[tuple[Any, Any, Patch, Callable[..., Any]]] = []

    def restore() -> None:
        with _lock:
            for table, key, patch, around in held:
                patch.remove(around, user)
                # Whoever replaced it meanwhile wins: model offload hooks the model again as each call ends.
                if not patch.wrappers and _as_patch(table.get(key)) is patch:
                    if patch.shadows_class:
                        del table[key]
                    else:
                        table[key] = patch.__wrapped__

    user = object()
    with Undoing(restore):
        with _lock:
            for table, key, around, bound, inherited, is_traced in slots:
                current = table.get(key, inherited)
                if (patch := _as_patch(current)) is None:
                    kind = _signed(current.__class__, key == "processor" and not is_traced)
                    patch = (_MethodPatch if isinstance(table, _ClassTable) else kind)(current, key not in table)
                held.append((table, key, patch, around))
                patch.add(around, bound, user)
                # A graph is guarded on a method's code, but on any other `forward`'s identity.
                table[key] = patch.__call__ if is_traced and key == "forward" else patch
        yield
