"""A fixed range of slots for each sequence."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import torch

from ..attention.layout import as_count, as_lengths
from ..attention.placement import Placement
from .pool import Pool
from .slots import CacheFullError, SlotCache
from .step import FixedStep


class StaticCache(SlotCache):
    """Sequence i has room for `capacities[i]` tokens, and attention reads them where they are.

        capacities = [5, 3]        a a a . . b b .

    A `dtype` or `device` left out is that of each layer's first keys, and the layer is allocated when they come.
    """

    def __init__(
        self,
        num_layers: int | range,
        kv_heads: int,
        head_dim: int,
        capacities: Iterable[int],
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        kv_bits: int | None = None,
    ) -> None:
        self._lay_out(as_lengths(capacities, "capacities"))
        self._indices: list[torch.Tensor] = []
        super().__init__(Pool(num_layers, kv_heads, head_dim, sum(self.capacities), dtype, device, kv_bits))

    @classmethod
    def bytes_needed(
        cls,
        num_layers: int | range,
        kv_heads: int,
        head_dim: int,
        capacities: Iterable[int],
        *,
        dtype: torch.dtype,
        kv_bits: int | None = None,
    ) -> int:
        """Return the `nbytes` of a cache made with these arguments."""
        slots = sum(as_lengths(capacities, "capacities"))
        return slots * cls.bytes_per_token(num_layers, kv_heads, head_dim, dtype, kv_bits)

    @property
    def usage(self) -> float:
        return sum(self._lengths.values()) / max(1, self.pool.slots)

    def decode(self) -> FixedStep:
        """Extend every sequence by one token, for a compiled forward: no shape in the step depends on a length."""
        if len(self._lengths) != len(self.capacities):
            raise ValueError(f"decode needs all {len(self.capacities)} sequences allocated, got {len(self._lengths)}")
        held = self.pool.layers
        if not held or held[0] is None or None in held:
            raise ValueError("decode needs every layer allocated: prefill first, or give the cache a dtype and device")
        step = self.extend(dict.fromkeys(range(len(self.capacities)), 1))
        device = held[0][0].device
        now = step.rows(device), step.layout(device, None).spans
        with torch.inference_mode(False):  # the same two tensors at every step, which a CUDA graph can replay
            self._indices = self._indices or [tensor.new_empty(tensor.shape) for tensor in now]
        rows, spans = (kept.copy_(tensor) for kept, tensor in zip(self._indices, now, strict=True))
        return FixedStep(self.pool, self.capacities, rows, spans)

    def grow(self, tokens: int) -> None:
        sequences = list(self._lengths)
        lengths = list(self._lengths.values())
        capacities = [capacity + as_count(tokens, "tokens") for capacity in self.capacities]
        old = self._place(sequences)
        new = old.skipping([sequence * tokens for sequence in sequences])
        self.pool.resize(sum(capacities), old.rows(lengths), new.rows(lengths))
        self._lay_out(capacities)
        self._update({})

    def _lay_out(self, capacities: Sequence[int]) -> None:
        self.capacities = tuple(capacities)
        self._starts = list(accumulate(capacities, initial=0))

    def _open(self, sequence: int) -> None:
        if sequence == len(self.capacities):
            raise CacheFullError(f"all {sequence} sequences of the static cache are allocated")

    def _reserve(self, lengths: Mapping[int, int]) -> None:
        for sequence, length in lengths.items():
            if length > self.capacities[sequence]:
                raise CacheFullError(
                    f"sequence {sequence} would have {length} tokens, but its capacity is {self.capacities[sequence]}"
                )

    def _release(self, sequence: int, length: int) -> None:
        # A fixed step masks spare slots, and a NaN would get through its mask.
        start = self._starts[sequence]
        self.pool.clear(start + length, start + self._lengths[sequence])

    def _copy(self, sources: Mapping[int, int]) -> None:
        lengths = {target: self._lengths[source] for target, source in sources.items()}
        self._reserve(lengths)
        self.pool.copy(*(self._place(list(ends)).rows(list(lengths.values())) for ends in (sources.values(), sources)))
        for target, length in lengths.items():
            self._release(target, length)

    def _place(self, sequences: Sequence[int]) -> Placement:
        return Placement([self._starts[sequence] for sequence in sequences])
