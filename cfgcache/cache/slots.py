"""What the static and the paged cache share: their interface, and its checks."""

import heapq
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..attention.layout import as_count
from ..attention.placement import Placement
from ..attention.quantised import Rows, check_bits, dense, row_words
from .layers import as_range
from .pool import Pool
from .step import Step


class CacheFullError(RuntimeError):
    """There is no room for what was asked. The cache is as it was."""


class SlotCache(ABC):
    """Holds the keys and values of sequences that grow, in memory that is set aside once.

    prompt, negative = cache.allocate(), cache.allocate()
    step = cache.extend({prompt: 30, negative: 5})    # once for each forward
    out = step.attend(layer, q, k, v)                 # in each layer: 35 tokens, end to end
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._lengths: dict[int, int] = {}
        self._freed: list[int] = []  # a heap of the numbers that were given out and came back

    @staticmethod
    def bytes_per_token(
        num_layers: int | range, kv_heads: int, head_dim: int, dtype: torch.dtype, kv_bits: int | None = None
    ) -> int:
        check_bits(kv_bits)
        head_dim = as_count(head_dim, "head_dim")
        head_bytes = 4 * row_words(head_dim, kv_bits) if kv_bits else head_dim * dtype.itemsize
        return 2 * len(as_range(num_layers)) * as_count(kv_heads, "kv_heads") * head_bytes

    @property
    def lengths(self) -> dict[int, int]:
        """Return the number of tokens in each allocated sequence."""
        return dict(self._lengths)

    @property
    def layers(self) -> range:
        return self.pool.numbers

    def stored(self, layer: int) -> tuple[Rows, Rows] | None:
        return self.pool.stored(layer)

    @property
    def nbytes(self) -> int:
        return self.pool.nbytes

    @property
    @abstractmethod
    def usage(self) -> float:
        """Return the share of the memory that is taken."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(lengths={self._lengths}, usage={self.usage:.2f})"

    def allocate(self) -> int:
        """Open an empty sequence, and return its number: the lowest that is free."""
        sequence = self._freed[0] if self._freed else len(self._lengths)
        self._open(sequence)
        if self._freed:
            heapq.heappop(self._freed)
        self._lengths[sequence] = 0
        return sequence

    def free(self, sequence: int) -> None:
        self.crop(sequence, 0)
        del self._lengths[sequence]
        heapq.heappush(self._freed, int(sequence))

    def reset(self) -> None:
        """Free every sequence."""
        for sequence in list(self._lengths):
            self.free(sequence)

    def extend(self, counts: Mapping[int, int]) -> Step:
        """Take slots for `counts[sequence]` more tokens. The step fills them, a layer at a time."""
        counts = {sequence: as_count(count, f"the count of sequence {sequence}") for sequence, count in counts.items()}
        before = [self._length(sequence) for sequence in counts]
        after = {sequence: self._lengths[sequence] + count for sequence, count in counts.items()}
        self._reserve(after)
        self._update(after)
        return Step(self.pool, self._place(list(counts)), before, list(counts.values()))

    def crop(self, sequence: int, length: int) -> None:
        """Keep a sequence's first `length` tokens."""
        if as_count(length, "length") > self._length(sequence):
            raise ValueError(f"cannot crop sequence {sequence} to {length} tokens: it has {self._lengths[sequence]}")
        self._release(sequence, length)
        self._update({sequence: length})

    def copy(self, sources: Mapping[int, int]) -> None:
        """Make each sequence a copy of `sources[sequence]`, all at once, as a step of beam search does."""
        for sequence in (*sources, *sources.values()):
            self._length(sequence)
        moves = {target: source for target, source in sources.items() if target != source}
        self._copy(moves)
        self._update({target: self._lengths[source] for target, source in moves.items()})

    def read(self, layer: int, sequence: int) -> tuple[Tensor, Tensor] | None:
        """Return a copy of one sequence's keys and values, as [tokens, kv_heads, head_dim], or None if it has none."""
        length = self._length(sequence)
        held = self.pool.stored(layer)
        if held is None or not length:
            return None
        rows = self._place([sequence]).rows([length]).to(held[0].device)
        return dense(held[0][rows]), dense(held[1][rows])

    @abstractmethod
    def grow(self, tokens: int) -> None:
        """Move to more memory, with room for `tokens` more in each sequence. This alone copies the whole cache."""

    def _length(self, sequence: int) -> int:
        if sequence not in self._lengths:
            allocated = reprlib.repr(sorted(self._lengths))
            raise ValueError(f"sequence {sequence!r} is not allocated; these are: {allocated}")
        return self._lengths[sequence]

    def _update(self, lengths: Mapping[int, int]) -> None:
        self._lengths.update(lengths)
        self.pool.revision += 1

    # Each of these sees the lengths as they were, and raises before it changes anything.

    @abstractmethod
    def _open(self, sequence: int) -> None: ...

    @abstractmethod
    def _reserve(self, lengths: Mapping[int, int]) -> None: ...

    @abstractmethod
    def _release(self, sequence: int, length: int) -> None: ...

    @abstractmethod
    def _copy(self, sources: Mapping[int, int]) -> None: ...

    @abstractmethod
    def _place(self, sequences: Sequence[int]) -> Placement: ...
