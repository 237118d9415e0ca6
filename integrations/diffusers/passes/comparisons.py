"""Compares arguments without waiting for the device, wherever that is sound.

User code can do anything between two passes, even write through `.data`, so beside it all is compared by value. A
loop of library code does the same at every step. There a comparison that came out alike in two steps is trusted in
the later ones, while the device keeps a check of it that is read once, when the call is over.
"""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ...common.modules import edit_count
from ...common.trees import BARE, copied, nbytes, tensors

CONFIRMATIONS = 2  # comparisons by value before a claim is trusted
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Pairs = list[tuple[Tensor, Tensor]]


class Snapshot:
    """Holds one argument as it was. With `by_reference` it is not copied, and an edit shows only by its count."""

    def __init__(self, value: Any, by_reference: bool = False) -> None:
        value = _plain(value)
        self.value = value if by_reference else copied(value)
        self.nbytes = 0 if by_reference else nbytes(value)
        self._edits = [edit_count(tensor) for tensor in tensors(self.value)]
        self._originals: dict[tuple[int, int], tuple[weakref.ref[Tensor], int]] = {}  # by place and identity
        self.add_original(value)

    def add_original(self, value: Any) -> None:
        """Remembers a value known to be equal, so that it need not be compared again while it is unedited.

        Tensors made in inference mode keep no count of edits, and are left out.
        """
        for place, tensor in enumerate(tensors(_plain(value))):
            if not tensor.is_inference():
                self._originals[place, id(tensor)] = weakref.ref(tensor), edit_count(tensor)

    def to_compare(self, value: Any, trusting: bool) -> Pairs | None:
        """Returns the pairs of tensors to compare by value, or None if the host already sees a difference."""
        pairs = _pairs(self.value, _plain(value))
        if not pairs:
            return pairs
        doubtful = []
        for place, (kept, given) in enumerate(pairs):
            if edit_count(kept) != self._edits[place]:
                return None
            original = self._originals.get((place, id(given))) if trusting else None
            if kept is not given and not (original and original[0]() is given and original[1] == edit_count(given)):
                doubtful.append((kept, given))
        return doubtful


class Comparisons:
    """Remembers what one call's comparisons have shown.

    A claim is any key that names the same comparison in each step.
    """

    def __init__(self, trusting: bool) -> None:
        self.trusting = trusting
        self._verdicts: dict[Hashable, tuple[bool, int]] = {}  # with the times in a row that each was reached
        self._gaps: list[Tensor] = []  # true where a trusted claim was wrong
        self._held = True

    def same(self, claim: Hashable, a: Any, b: Any) -> bool:
        return self.equal(claim, _pairs(a, b))

    def equal(self, claim: Hashable, pairs: Pairs | None) -> bool:
        """Returns whether each pair is equal, on trust once the claim is confirmed.

        A claim of None is never trusted.
        """
        if not pairs:
            return pairs is not None
        before, streak = self._verdicts.get(claim, (False, 0))
        if self.trusting and streak >= CONFIRMATIONS and claim is not None:
            if before:
                self._gaps += [_differs(a, b) for a, b in pairs if a is not b and a.numel()]
            return before
        verdict = all(a is b or torch.equal(a, b) for a, b in pairs)
        self._verdicts[claim] = verdict, streak + 1 if verdict == before else 1
        return verdict

    def settle(self) -> None:
        """Reads the device's checks, and so frees them. This waits for the device."""
        gaps, self._gaps = self._gaps, []
        self._held &= not gaps or not torch.stack([gap.to(gaps[0].device) for gap in gaps]).any()

    def forget(self) -> None:
        self._verdicts.clear()

    def held(self) -> bool:
        """Returns whether every claim that was trusted turned out true."""
        self.settle()
        return self._held


def same(a: Any, b: Any) -> bool:
    """Returns whether two trees are equal by value."""
    return Comparisons(trusting=False).same(None, a, b)


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, dict) else value  # pytree does not look inside a subclass


def _pairs(a: Any, b: Any) -> Pairs | None:
    """Returns the tensors of two trees in pairs, or None if anything but their values differs."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return [(a, b)] if (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) else None
    if type(a) is not type(b) or not isinstance(a, BARE):
        return [] if a is b or (isinstance(a, (int, float, str)) and type(a) is type(b) and a == b) else None
    if len(a) != len(b) or (isinstance(a, dict) and list(a) != list(b)):
        return None
    found = list(map(_pairs, a.values(), b.values()) if isinstance(a, dict) else map(_pairs, a, b))
    return None if None in found else [pair for pairs in found for pair in pairs or ()]


def _differs(a: Tensor, b: Tensor) -> Tensor:
    """Returns whether two tensors differ in any bit, as a tensor. By bits, a NaN equals itself."""
    bits = _INTEGERS.get(a.itemsize, a.dtype)
    return (a.view(bits) != b.view(bits)).any()
