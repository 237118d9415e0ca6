"""One forward's new tokens in a static or paged cache. Planned once, used by every layer."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from ..attention import FixedLayout, KVSource, Layout, Placement, attend, check_keywords, check_tensors
from ..attention.memory import upload
from .pool import Pool


class Step:
    """The tokens lie end to end, in the order of the sequences given to `extend`. Good until the cache next changes."""

    def __init__(self, pool: Pool, placement: Placement, before: Sequence[int], counts: Sequence[int]) -> None:
        self.pool, self.counts = pool, counts
        self.lengths = [length + count for length, count in zip(before, counts, strict=True)]
        self.tally: dict[str, int] | None = None
        self._revision, self._placement, self._before = pool.revision, placement, before
        self._rows = {torch.device("cpu"): placement.skipping(before).rows(counts)}
        self._layouts: dict[tuple[torch.device, int | None], Layout] = {}

    @property
    def positions(self) -> Tensor:
        """Each new token's place in its sequence, on the host."""
        return Placement(self._before).rows(self.counts)

    def rows(self, device: torch.device) -> Tensor:
        """The new tokens' slots."""
        if device not in self._rows:
            self._rows[device] = upload(self._rows[torch.device("cpu")], device)
        return self._rows[device]

    def write(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Store a layer's [tokens, kv_heads, head_dim] keys and values."""
        check_tensors(k=k, v=v)
        self.pool.check_revision(self._revision)
        self.pool.write(layer, self.rows(k.device), k, v)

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
        check_keywords(True, window, scale, backend)
        _check_queries(q, k, self.pool)
        self.write(layer, k, v)
        layout = self.layout(q.device, window)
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

    def __init__(self, pool: Pool, capacities: Sequence[int], rows: Tensor, spans: Tensor) -> None:
        self.pool, self._revision, self.rows, self.spans = pool, pool.revision, rows, spans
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
        check_keywords(True, window, scale, backend)
        _check_queries(q, k, self.pool)
        check_tensors(v=v)
        if not torch.compiler.is_compiling():  # the count of changes would compile each step anew
            self.pool.check_revision(self._revision)
        self.pool.write(layer, self.rows.to(k.device), k, v)
        layout = FixedLayout(self.spans.to(q.device), self.batches, window)
        return attend(q, KVSource(None, self.pool, layer), layout, scale=scale, backend=backend)


def _check_queries(q: Tensor, k: Tensor, pool: Pool) -> None:
    check_tensors(q=q, k=k)
    kv_heads, head_dim = pool.shape
    if q.shape[0] != k.shape[0] or q.shape[1] % kv_heads or q.shape[2] != head_dim:
        raise ValueError(f"q must be [{len(k)}, a multiple of {kv_heads}, {head_dim}], got {list(q.shape)}")
    if q.device != k.device:
        raise ValueError(f"q is on {q.device} but k is on {k.device}")
