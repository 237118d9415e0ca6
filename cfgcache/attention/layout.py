"""Where each sequence lies in the packed tensors. Planned once, read by every layer."""

import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import accumulate
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from .memory import is_capturing, upload
from .placement import Placement

# The columns of `Layout.spans`. A prefix's start is a `Placement`'s, and the bias covers the prefix and the fresh keys.
SPAN_FIELDS = ("q_start", "q_len", "k_start", "k_len", "prefix_start", "prefix_len", "bias_start")


def as_lengths(lengths: Iterable[int] | Tensor, name: str) -> tuple[int, ...]:
    try:
        given = list(lengths.tolist() if isinstance(lengths, Tensor) else lengths)
        if isinstance(lengths, (Set, Mapping, bytes)) or any(isinstance(length, bool) for length in given):
            raise TypeError
        values = tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of ints, got {lengths!r}") from None
    if any(length < 0 for length in values):
        raise ValueError(f"{name} must all be greater than or equal to zero, got {list(values)}")
    return values


def as_count(count: int, name: str, least: int = 0) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral):
        raise TypeError(f"{name} must be an int, got {count!r}")
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    return int(count)


class Group(NamedTuple):
    """A group is a run of neighbouring sequences of one shape, which a dense kernel takes as one batch."""

    size: int
    q_len: int
    k_len: int
    q_start: int
    k_start: int
    k_stride: int  # rows from one sequence's first key to the next one's
    blind: int  # each sequence's first `blind` queries see no key


class Offsets(NamedTuple):
    """Describes the batch to a varlen kernel, without the empty parts, on which vendor kernels fail or give NaN."""

    q: Tensor  # int32 [sequences + 1]
    k: Tensor
    max_q: int
    max_k: int
    q_rows: Tensor | None  # the packed rows that remain; None when all do
    k_rows: Tensor | None


class Layout:
    """Says where each sequence lies, with the lengths on the host and the offsets on the device.

    Sequence i has `q_lens[i]` queries, and `prefix_lens[i]` cached keys followed by `k_lens[i]` fresh ones.
    The cached keys lie end to end, unless a `placement` says otherwise.
    """

    def __init__(
        self,
        q_lens: Iterable[int],
        k_lens: Iterable[int],
        device: torch.device,
        *,
        prefix_lens: Iterable[int] | None = None,
        placement: Placement | None = None,
        causal: bool = False,
        window: int | None = None,
    ) -> None:
        self.q_lens, self.k_lens = as_lengths(q_lens, "q_lens"), as_lengths(k_lens, "k_lens")
        self.prefix_lens = (0,) * len(self.k_lens) if prefix_lens is None else as_lengths(prefix_lens, "prefix_lens")
        for name, lengths in (("k_lens", self.k_lens), ("the cache", self.prefix_lens)):
            if len(lengths) != len(self.q_lens):
                raise ValueError(f"q_lens has {len(self.q_lens)} sequences but {name} has {len(lengths)}")
        self.device = device
        self.placement = placement
        self.window = window and int(window)
        self.causal = bool(causal) or window is not None
        self.page_size = placement.page_size if placement else 0
        self.totals = list(map(operator.add, self.prefix_lens, self.k_lens))
        self.max_q, self.max_k = max([0, *self.q_lens]), max([0, *self.totals])
        self.groups = self._group(None)
        self.ragged = sum(group.q_len > group.blind for group in self.groups) > 1  # more than one dense batch has work
        # The groups as views of the cache's own tensors, where each sequence's keys are all there, in one piece.
        whole = placement is not None and placement.pages is None and not any(self.k_lens)
        self.groups_in_place = self._group(placement) if whole else None
        self._offsets: Offsets | None = None
        self._spans: Tensor | None = None
        self._table: Tensor | None = None
        self._prefix_rows: Tensor | None = None
        self._masks: dict[tuple[int, int], Tensor] = {}
        self._biases: tuple[Tensor | None, torch.dtype | None, list[Tensor]] = None, None, []

    @property
    def offsets(self) -> Offsets:
        if self._offsets is None:
            q_spans, k_spans = [], []
            for size, q_len, k_len, q_first, k_first, _, blind in self.groups:
                for index in range(size if q_len > blind else 0):
                    q_start, k_start = q_first + index * q_len, k_first + index * k_len
                    q_spans.append(range(q_start + blind, q_start + q_len))
                    k_spans.append(range(k_start, k_start + k_len))
            q, max_q, q_rows = self._upload(q_spans, sum(self.q_lens))
            k, max_k, k_rows = self._upload(k_spans, sum(self.totals))
            self._offsets = Offsets(q, k, max_q, max_k, q_rows, k_rows)
        return self._offsets

    @property
    def spans(self) -> Tensor:
        """Returns int32 [sequences, `SPAN_FIELDS`], for a kernel that reads the prefix and the fresh keys in place."""
        if self._spans is None:
            q, k, prefix = (list(accumulate(n, initial=0)) for n in (self.q_lens, self.k_lens, self.prefix_lens))
            places = self.placement.starts if self.placement else prefix
            rows = [
                [q[i], self.q_lens[i], k[i], self.k_lens[i], places[i], self.prefix_lens[i], prefix[i] + k[i]]
                for i in range(len(self.q_lens))
            ]
            if is_capturing(self.device):  # a graph cannot hold a copy from the host
                values = [torch.full([], value, dtype=torch.int32, device=self.device) for row in rows for value in row]
                return torch.stack(values).view(len(rows), len(SPAN_FIELDS))
            self._spans = upload(rows, self.device, torch.int32).view(len(rows), len(SPAN_FIELDS))
        return self._spans

    @property
    def table(self) -> Tensor | None:
        """Returns each sequence's pages on the device, or None if the cache has no pages."""
        if self._table is None and self.placement is not None and self.placement.pages is not None:
            self._table = upload(self.placement.table(), self.device)
        return self._table

    @property
    def prefix_rows(self) -> Tensor | None:
        """Returns the cached keys' rows in the cache's tensors, or None if they lie end to end."""
        if self._prefix_rows is None and self.placement is not None:
            self._prefix_rows = upload(self.placement.rows(self.prefix_lens), self.device)
        return self._prefix_rows

    def causal_mask(self, q_len: int, k_len: int) -> Tensor:
        """Returns a bool [q_len, k_len] mask, aligned bottom-right and cut to the window."""
        if (q_len, k_len) not in self._masks:
            mask = torch.ones(q_len, k_len, dtype=torch.bool, device=self.device).tril(k_len - q_len)
            self._masks[q_len, k_len] = mask.triu(k_len - q_len - self.window + 1) if self.window else mask
        return self._masks[q_len, k_len]

    def biases(self, key_bias: Tensor | None, dtype: torch.dtype) -> Sequence[Tensor | None]:
        """Returns each group's part of the bias, as [size, 1, 1, k_len].

        The last bias is remembered, so it must not be written to.
        """
        if key_bias is None:
            return [None] * len(self.groups)
        if self._biases[0] is not key_bias or self._biases[1] != dtype:
            shapes = [(group.size, 1, 1, group.k_len) for group in self.groups]
            parts = zip(key_bias.split_with_sizes([size * k_len for size, *_, k_len in shapes]), shapes, strict=True)
            # Copies, since a slice can start at an address that GPU kernels reject.
            self._biases = key_bias, dtype, [part.to(dtype, copy=True).view(shape) for part, shape in parts]
        return self._biases[2]

    def _group(self, placement: Placement | None) -> list[Group]:
        k_starts = placement.starts if placement else accumulate(self.totals, initial=0)
        groups: list[Group] = []
        sequences = zip(self.q_lens, self.totals, accumulate(self.q_lens, initial=0), k_starts, strict=False)
        for q_len, k_len, q_start, k_start in sequences:
            if groups and (last := groups[-1]).q_len == q_len and last.k_len == k_len:
                stride = k_start - last.k_start if last.size == 1 else last.k_stride
                if stride >= k_len and k_start == last.k_start + last.size * stride:
                    groups[-1] = last._replace(size=last.size + 1, k_stride=stride)
                    continue
            if q_len or k_len:
                blind = max(q_len - k_len, 0) if self.causal or not k_len else 0
                groups.append(Group(1, q_len, k_len, q_start, k_start, k_len, blind))
        return groups

    def _upload(self, spans: Sequence[range], total: int) -> tuple[Tensor, int, Tensor | None]:
        lengths = [len(span) for span in spans]
        rows = None
        if 0 < sum(lengths) < total:
            rows = torch.cat([torch.arange(span.start, span.stop, device=self.device) for span in spans])
        return upload([0, *accumulate(lengths)], self.device, torch.int32), max(lengths, default=0), rows


class FixedLayout:
    """Lays out one causal query for each sequence of a static cache.

    The lengths are in `spans` alone, so it compiles once.
    """

    causal = True
    max_q = 1
    table = None
    page_size = 0

    def __init__(self, spans: Tensor, batches: Sequence[tuple[int, int]], window: int | None) -> None:
        # Each batch is a count of sequences and their capacity.
        self.spans = spans
        self.batches = batches
        self.window = window
        self.max_k = max([capacity for _, capacity in batches])

    @property
    def lengths(self) -> Tensor:
        return self.spans[:, SPAN_FIELDS.index("prefix_len")]
