"""Where a layer's keys and values come from."""

from itertools import chain
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .layout import Layout


class Store(Protocol):
    """Per-layer K/V in any storage."""

    def read(self, layer: int) -> tuple[Tensor, Tensor] | None:
        """The layer's keys and values, packed as [tokens, kv_heads, head_dim]; None if it has none."""


class KVSource(NamedTuple):
    """Fresh keys and values, a cached prefix, or both."""

    fresh: tuple[Tensor, Tensor] | None
    cache: Store | None = None
    layer: int = 0

    def packed(self, layout: Layout) -> tuple[Tensor, Tensor]:
        """Keys and values for a kernel that wants each sequence in one piece: `prefix 0, fresh 0, prefix 1, ...`."""
        prefix = self.cache.read(self.layer) if self.cache is not None else None
        if prefix is not None and self.fresh is not None:
            return _interleave(prefix[0], self.fresh[0], layout), _interleave(prefix[1], self.fresh[1], layout)
        whole = prefix or self.fresh
        if whole is None:
            raise ValueError(f"layer {self.layer} has neither cached nor fresh keys")
        return whole


def _interleave(prefix: Tensor, fresh: Tensor, layout: Layout) -> Tensor:
    pairs = zip(prefix.split_with_sizes(layout.prefix_lens), fresh.split_with_sizes(layout.k_lens), strict=True)
    return torch.cat(list(chain.from_iterable(pairs)))
