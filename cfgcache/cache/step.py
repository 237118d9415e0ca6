"""One forward's new tokens in a static or paged cache. Planned once, used by every layer."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..attention import (
    KVSource,
    Layout,
    Placement,
    attend,
    check_backend,
    check_serves,
    compute_dtype,
    sdpa,
    triton,
)
from ..attention.layout import SPAN_FIELDS, as_count
from ..attention.quantised import dense
from ..attention.triton import first_use
from .pool import Pool

if TYPE_CHECKING:
    from .slots import SlotCache


class Step:
    """The tokens lie end to end, in the order of the sequences given to `extend`. Good until the cache next changes."""

    def __init__(self, cache: "SlotCache", placement: Placement, before: Sequence[int], counts: Sequence[int]) -> None:
        self.pool, self.counts = cache.pool, counts
        self.lengths = [length + count for length, count in zip(before, counts, strict=True)]
        self.tally: dict[str, int] | None = None
        self._cache, self._revision, self._placement, self._before = cache, cache.revision, placement, before
        self._rows = {torch.device("cpu"): placement.skipping(before).rows(counts)}
        self._layouts: dict[tuple[torch.device, int | None], Layout] = {}

    @property
    def positions(self) -> Tensor:
        """Each new token's place in its sequence, on the host."""
        return Placement(self._before).rows(self.counts)

    def rows(self, device: torch.device) -> Tensor:
        """The new tokens' slots."""
        if device not in self._rows:
            self._rows[device] = self._rows[torch.device("cpu")].to(device, non_blocking=True)
        return self._rows[device]

    def write(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Store a layer's [tokens, kv_heads, head_dim] keys and values."""
        self.check_current()
        self.pool.write(layer, self.rows(k.device), k, v)

    def check_current(self) -> None:
        if self._revision != self._cache.revision:
            raise RuntimeError("the cache has changed since this step was planned: plan one for each forward")

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        window: int | None = None,
        scale: float | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """`write`, then causal attention over each sequence so far. The keywords are `varlen_attention`'s."""
        check_backend(backend)
        _check_queries(q, k, self.pool)
        layout = self.layout(q.device, window)
        self.write(layer, k, v)
        return attend(q, KVSource(None, self.pool, layer), layout, scale=scale, backend=backend, tally=self.tally)

    def layout(self, device: torch.device, window: int | None) -> Layout:
        if (device, window) in self._layouts:
            return self._layouts[device, window]
        # Keys that have left every new token's window are not read at all.
        hidden = [max(0, length + 1 - window) if window else 0 for length in self._before]
        layout = self._layouts[device, window] = Layout(
            self.counts,
            [0] * len(hidden),
            device,
            prefix_lens=[length - count for length, count in zip(self.lengths, hidden, strict=True)],
            placement=self._placement.skipping(hidden),
            causal=True,
            window=window,
        )
        return layout


class FixedStep:
    """One token for each sequence of a static cache, with every length in a tensor, so that it compiles once."""

    def __init__(self, step: Step, capacities: Sequence[int], rows: Tensor, spans: Tensor) -> None:
        self.pool, self._step = step.pool, step
        self.rows, self.spans = rows, spans
        self.batches = tuple((len(list(equals)), capacity) for capacity, equals in groupby(capacities))

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        window: int | None = None,
        scale: float | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """As `Step.attend`, but on sdpa unless `backend` is "triton"."""
        check_backend(backend)
        _check_queries(q, k, self.pool)
        if window is not None:
            as_count(window, "window", 1)
        if not torch.compiler.is_compiling():  # the count of changes would compile each step anew
            self._step.check_current()
        self.pool.write(layer, self.rows.to(k.device), k, v)
        dtype, spans, source = compute_dtype(q), self.spans.to(q.device), KVSource(None, self.pool, layer)
        if backend == "triton":
            check_serves(backend, q, source)
            longest = max([capacity for _, capacity in self.batches])
            q = q.to(dtype)
            out = triton.attend_spans(q, source, spans, 1, longest, causal=True, window=window, scale=scale)
            if first_use.is_verifiable(q):
                first_use.verify(out, q, source, self._step.layout(q.device, window), scale, None)
            return out
        lengths, parts, first, slot = spans[:, SPAN_FIELDS.index("prefix_len")], [], 0, 0
        for size, capacity in self.batches:
            keys, values = (
                dense(held[slot : slot + size * capacity]).unflatten(0, (size, -1)).to(dtype)
                for held in source.prefix() or ()
            )
            batch = slice(first, first + size)
            parts.append(sdpa.attend_masked(q[batch], keys, values, lengths[batch], window, scale))
            first, slot = first + size, slot + size * capacity
        return torch.cat(parts)


def _check_queries(q: Tensor, k: Tensor, pool: Pool) -> None:
    kv_heads, head_dim = pool.shape
    if q.ndim != 3 or q.shape[0] != k.shape[0] or q.shape[1] % kv_heads or q.shape[2] != head_dim:
        raise ValueError(f"q must be [{len(k)}, a multiple of {kv_heads}, {head_dim}], got {list(q.shape)}")
    if q.device != k.device:
        raise ValueError(f"q is on {q.device} but k is on {k.device}")
