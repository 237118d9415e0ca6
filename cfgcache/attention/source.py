"""Where a layer's keys and values come from."""

from itertools import chain
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .layout import Layout


class Store(Protocol):
    """Per-layer K/V in any storage."""

    def read(self, layer: int) -> tuple[Tensor, Tensor] | None:
        """The layer's keys and values as [rows, kv_heads, head_dim], where the layout places them; None if empty."""


class KVSource(NamedTuple):
    """Fresh keys and values, a cached prefix, or both."""

    fresh: tuple[Tensor, Tensor] | None
    cache: Store | None = None
    layer: int = 0

    def sample(self) -> Tensor:
        """Values of the shape and dtype that a kernel would be given, but of any length."""
        pair = self.fresh or (self.cache.read(self.layer) if self.cache is not None else None)
        if pair is None:
            raise ValueError(f"layer {self.layer} has neither cached nor fresh keys")
        return pair[1]

    def packed(self, layout: Layout, in_place: bool = False) -> tuple[Tensor, Tensor]:
        """Keys and values for a kernel that wants each sequence in one piece: `prefix 0, fresh 0, prefix 1, ...`.

        `in_place` leaves the gaps between them, for a kernel that goes by `layout.groups_in_place`.
        """
        prefix = self.cache.read(self.layer) if self.cache is not None else None
        if prefix is not None and not in_place and (rows := layout.prefix_rows) is not None:
            prefix = prefix[0].index_select(0, rows), prefix[1].index_select(0, rows)
        if prefix is not None and self.fresh is not None:
            return _interleave(prefix[0], self.fresh[0], layout), _interleave(prefix[1], self.fresh[1], layout)
        whole = prefix or self.fresh
        assert whole is not None  # `sample` has said so
        return whole


def _interleave(prefix: Tensor, fresh: Tensor, layout: Layout) -> Tensor:
    pairs = zip(prefix.split_with_sizes(layout.prefix_lens), fresh.split_with_sizes(layout.k_lens), strict=True)
    return torch.cat(list(chain.from_iterable(pairs)))
