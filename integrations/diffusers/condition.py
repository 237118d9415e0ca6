"""Tells conditions apart by value. Identity and `data_ptr` miss in-place edits, and call order proves nothing."""

import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..common.hooks import tensors
from ..common.modules import edit_count
from .trees import map_tensors


class Condition:
    """The arguments that a cache was built from, some as copies and some by reference."""

    def __init__(self, arguments: Mapping[str, Any], copies: Collection[str], held: Collection[str] = ()) -> None:
        self.values = {name: copied(arguments.get(name)) for name in copies}
        self._held = {name: arguments.get(name) for name in held}
        self._held_edits = self._count_held_edits()
        self.nbytes = sum(tensor.nbytes for tensor in tensors(self.values))
        self._originals = {
            name: (weakref.ref(value), edit_count(value))
            for name, value in arguments.items()
            if name in copies and isinstance(value, Tensor) and not value.is_inference()
        }

    @property
    def arguments(self) -> dict[str, Any]:
        return self.values | self._held

    def holds(self, arguments: Mapping[str, Any], undisturbed: bool) -> bool:
        return (undisturbed and self.is_untouched(arguments)) or self.matches(arguments)

    def matches(self, arguments: Mapping[str, Any]) -> bool:
        return next(self.changes(arguments), None) is None

    def changes(self, arguments: Mapping[str, Any]) -> Iterator[str]:
        if self._held_edits != self._count_held_edits():
            yield from self._held
        yield from (name for name, kept in self.arguments.items() if not same(kept, arguments.get(name)))

    def is_untouched(self, arguments: Mapping[str, Any]) -> bool:
        """Whether these are the very tensors that were copied, never written since. It does not wait for the device.

        That proves a match only if no user code ran in between, since a write through `.data` is not counted.
        """
        for name, (original, edits) in self._originals.items():
            value = original()
            if value is None or edit_count(value) != edits or arguments.get(name) is not value:
                return False
        rest = (*self.values.items(), *self._held.items())
        unchanged = (same(kept, arguments.get(name)) for name, kept in rest if name not in self._originals)
        return self._held_edits == self._count_held_edits() and all(unchanged)

    def _count_held_edits(self) -> list[int]:
        return [edit_count(tensor) for tensor in tensors(self._held)]


def same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return list(a) == list(b) and all(same(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, (int, float, str)) and type(a) is type(b) and a == b


def copied(value: Any) -> Any:
    return map_tensors(Tensor.clone, value)
