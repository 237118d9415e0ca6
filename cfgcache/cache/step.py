"""One forward's new tokens in a static or paged cache. Planned once, used by every layer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from ..attention import KVSource, attend
from ..attention.layout import FixedLayout, Layout
from ..attention.memory import upload
from ..attention.placement import Placement
from ..attention.varlen import check_keywords, check_tensors
from .pool import Pool


class BaseStep(ABC):
    """Writes and attends one forward's new tokens.

    They lie end to end, in the order of the sequences given to `extend`. A step is valid until the cache next changes.
    """

    tally: dict[str, int] | None = None

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._revision = pool.revision

    @abstractmethod
    def rows(self, device: torch.device) -> Tensor:
        """Return the new tokens' slots."""

    @abstractmethod
    def layout(self, device: torch.device, window: int | None) -> Layout | FixedLayout: ...

    def write(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Store a layer's [tokens, kv_heads, head_dim] keys and values."""
        check_tensors(k=k, v=v)
        # Reading the count of changes would compile each step anew.
        if not torch.compiler.is_compiling() and self._revision != self.pool.revision:
            raise RuntimeError("the cache has changed since this step was planned: plan one for each forward")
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
        """Write `k` and `v`, then attend causally over each sequence so far. The keywords are `varlen_attention`'s."""
        check_keywords(True, window, scale, backend)
        check_tensors(q=q, k=k)
        kv_heads, head_dim = self.pool.shape
        if q.shape[0] != k.shape[0] or q.shape[1] % kv_heads or q.shape[2] != head_dim:
            raise ValueError(f"q must be [{len(k)}, a multiple of {kv_heads}, {head_dim}], got {list(q.shape)}")
        if q.device != k.device:
            raise ValueError(f"q is on {q.device} but k is on {k.device}")
        self.write(layer, k, v)
        layout = self.layout(q.device, window)
        return attend(q, KVSource(None, self.pool, layer), layout, scale=scale, backend=backend, tally=self.tally)


class Step(BaseStep):
    def __init__(self, pool: Pool, placement: Placement, before: Sequence[int], counts: Sequence[int]) -> None:
        super().__init__(pool)
        self.counts = counts
        self._placement = placement
        self._before = before
        self._rows = {torch.device("cpu"): placement.skipping(before).rows(counts)}
        self._layouts: dict[tuple[torch.device, int | None], Layout] = {}

    @property
    def positions(self) -> Tensor:
        """Return each new token's place in its sequence, on the host."""
        return Placement(self._before).rows(self.counts)

    def rows(self, device: torch.device) -> Tensor:
        if device not in self._rows:
            self._rows[device] = upload(self._rows[torch.device("cpu")], device)
        return self._rows[device]

    def layout(self, device: torch.device, window: int | None) -> Layout:
        if (device, window) not in self._layouts:
            # Keys that have left every new token's window are not read at all.
            hidden = [max(0, length + 1 - window) if window else 0 for length in self._before]
            seen = [old + new - gone for old, new, gone in zip(self._before, self.counts, hidden, strict=True)]
            place = self._placement.skipping(hidden)
            self._layouts[device, window] = Layout(
                self.counts, [0] * len(seen), device, prefix_lens=seen, placement=place, causal=True, window=window
            )
        return self._layouts[device, window]


class FixedStep(BaseStep):
    """Adds one token to each sequence of a static cache. Every length is in a tensor, so that it compiles once."""

    def __init__(self, pool: Pool, capacities: Sequence[int], slots: Tensor, spans: Tensor) -> None:
        super().__init__(pool)
        self.slots = slots
        self.spans = spans
        self.batches = tuple((len(list(equals)), capacity) for capacity, equals in groupby(capacities))

    def rows(self, device: torch.device) -> Tensor:
        return self.slots.to(device)

    def layout(self, device: torch.device, window: int | None) -> FixedLayout:
        return FixedLayout(self.spans.to(device), self.batches, window)
