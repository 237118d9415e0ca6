"""Where a layer's keys and values come from."""

from itertools import chain
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from .layout import Layout
from .quantised import Rows, dense, like, raw


class Store(Protocol):
    """Holds each layer's K/V, in any storage."""

    def stored(self, layer: int) -> tuple[Rows, Rows] | None:
        """Returns the layer's keys and values as [rows, kv_heads, head_dim], or None if it is empty.

        The layout says which rows belong to which sequence.
        """


class KVSource(NamedTuple):
    """Gives a kernel fresh keys and values, a cached prefix, or both."""

    fresh: tuple[Tensor, Tensor] | None
    cache: Store | None = None
    layer: int = 0

    def prefix(self) -> tuple[Rows, Rows] | None:
        return None if self.cache is None else self.cache.stored(self.layer)

    def sample(self) -> Rows:
        """Returns values of the shape and dtype that a kernel would be given, but of any length."""
        return (self.fresh or self.prefix() or self._neither())[1]

    def packed(self, layout: Layout, in_place: bool = False) -> tuple[Tensor, Tensor]:
        """Returns keys and values with each sequence in one piece: `prefix 0, fresh 0, prefix 1, ...`.

        `in_place` leaves the gaps between them, for a kernel that goes by `layout.groups_in_place`.
        """
        prefix = self.prefix()
        if prefix is None:
            return self.fresh or self._neither()
        keys, values = prefix
        if not in_place and (rows := layout.prefix_rows) is not None:
            keys, values = (like(held, raw(held).index_select(0, rows)) for held in prefix)
        if self.fresh is None:
            return dense(keys), dense(values)
        return _interleave(dense(keys), self.fresh[0], layout), _interleave(dense(values), self.fresh[1], layout)

    def _neither(self) -> NoReturn:
        raise ValueError(f"layer {self.layer} has neither cached nor fresh keys")


def _interleave(prefix: Tensor, fresh: Tensor, layout: Layout) -> Tensor:
    if len(layout.k_lens) == 1:
        return torch.cat([prefix, fresh])
    pairs = zip(prefix.split_with_sizes(layout.prefix_lens), fresh.split_with_sizes(layout.k_lens), strict=True)
    return torch.cat(list(chain.from_iterable(pairs)))
