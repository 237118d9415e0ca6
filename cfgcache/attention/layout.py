"""Where each sequence lies in the packed tensors. Planned once, read by every layer."""

import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor


def as_lengths(lengths: Iterable[int], name: str) -> tuple[int, ...]:
    try:
        values = tuple(map(operator.index, lengths.tolist() if isinstance(lengths, Tensor) else lengths))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of ints, got {lengths!r}") from None
    if any(length < 0 for length in values):
        raise ValueError(f"{name} must all be greater than or equal to zero, got {list(values)}")
    return values


class Group(NamedTuple):
    """Neighbouring sequences of one shape, which a dense kernel takes as one batch."""

    size: int
    q_len: int
    k_len: int
    queries: slice
    keys: slice
    blind: int  # each sequence's first `blind` queries see no key


class Offsets(NamedTuple):
    """The batch as a varlen kernel needs it: without the empty parts, on which vendor kernels fail or give NaN."""

    q: Tensor  # int32 [sequences + 1]
    k: Tensor
    max_q: int
    max_k: int
    q_rows: Tensor | None  # the packed rows that remain; None when all do
    k_rows: Tensor | None


class Layout:
    """Lengths on the host, offsets on the device.

    Sequence i has `q_lens[i]` queries, and `prefix_lens[i]` cached keys followed by `k_lens[i]` fresh ones.
    """

    def __init__(
        self,
        q_lens: Iterable[int],
        k_lens: Iterable[int],
        device: torch.device,
        *,
        prefix_lens: Iterable[int] | None = None,
        causal: bool = False,
        window: int | None = None,
    ) -> None:
        if window is not None and (not isinstance(window, Integral) or window < 1):
            raise ValueError(f"window must be an int of at least 1, got {window!r}")
        self.device = device
        self.causal = causal or window is not None
        self.window = None if window is None else int(window)
        self._offsets: Offsets | None = None
        self.update(q_lens, k_lens, prefix_lens)

    def update(self, q_lens: Iterable[int], k_lens: Iterable[int], prefix_lens: Iterable[int] | None = None) -> None:
        """Take new lengths. While as many sequences stay non-empty, the offset tensors are rewritten in place."""
        q_lens, k_lens = as_lengths(q_lens, "q_lens"), as_lengths(k_lens, "k_lens")
        prefix_lens = (0,) * len(k_lens) if prefix_lens is None else as_lengths(prefix_lens, "prefix_lens")
        for name, lengths in (("k_lens", k_lens), ("the cache", prefix_lens)):
            if len(lengths) != len(q_lens):
                raise ValueError(f"q_lens has {len(q_lens)} sequences but {name} has {len(lengths)}")
        self.q_lens, self.k_lens, self.prefix_lens = q_lens, k_lens, prefix_lens
        self.groups = self._group()
        self._masks: dict[tuple[int, int], Tensor] = {}
        old, self._offsets = self._offsets, None
        if old is not None and (new := self.offsets).q.shape == old.q.shape:
            self._offsets = new._replace(q=old.q.copy_(new.q), k=old.k.copy_(new.k))

    @property
    def ragged(self) -> bool:
        """Whether the work falls into more than one dense batch."""
        return sum(group.q_len > group.blind for group in self.groups) > 1

    @property
    def offsets(self) -> Offsets:
        if self._offsets is None:
            q_spans, k_spans = [], []
            for size, q_len, k_len, queries, keys, blind in self.groups:
                for index in range(size if q_len > blind else 0):
                    q_start, k_start = queries.start + index * q_len, keys.start + index * k_len
                    q_spans.append(range(q_start + blind, q_start + q_len))
                    k_spans.append(range(k_start, k_start + k_len))
            q, max_q, q_rows = self._upload(q_spans, sum(self.q_lens))
            k, max_k, k_rows = self._upload(k_spans, sum(self.prefix_lens) + sum(self.k_lens))
            self._offsets = Offsets(q, k, max_q, max_k, q_rows, k_rows)
        return self._offsets

    def causal_mask(self, q_len: int, k_len: int) -> Tensor:
        """bool [q_len, k_len], aligned bottom-right and cut to the window."""
        if (q_len, k_len) not in self._masks:
            mask = torch.ones(q_len, k_len, dtype=torch.bool, device=self.device).tril(k_len - q_len)
            self._masks[q_len, k_len] = mask.triu(k_len - q_len - self.window + 1) if self.window else mask
        return self._masks[q_len, k_len]

    def _group(self) -> list[Group]:
        groups, q_start, k_start = [], 0, 0
        shapes = zip(self.q_lens, map(operator.add, self.prefix_lens, self.k_lens), strict=True)
        for (q_len, k_len), members in groupby(shape for shape in shapes if any(shape)):
            size = len(list(members))
            q_stop, k_stop = q_start + size * q_len, k_start + size * k_len
            blind = max(q_len - k_len, 0) if self.causal or not k_len else 0
            groups.append(Group(size, q_len, k_len, slice(q_start, q_stop), slice(k_start, k_stop), blind))
            q_start, k_start = q_stop, k_stop
        return groups

    def _upload(self, spans: Sequence[range], total: int) -> tuple[Tensor, int, Tensor | None]:
        lengths = [len(span) for span in spans]
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        rows = None
        if 0 < sum(lengths) < total:
            rows = torch.cat([torch.arange(span.start, span.stop, device=self.device) for span in spans])
        # A blocking copy would wait for all the work queued on the GPU.
        return offsets.to(self.device, non_blocking=True), max(lengths, default=0), rows
