"""Self-attention over a prefix that never sees the image, and so never changes."""

from typing import Any

import torch
from torch import Tensor

from cfgcache.attention import KVSource, Layout
from cfgcache.cache import NaiveCache
from cfgcache.context import Context

from ..family import Plan


class PrefixPlan(Plan):
    """The first pass is stock's own, and leaves the prefix's K/V behind. Later passes run the other tokens alone."""

    outputs = 1

    def __init__(self, call: Context, num_layers: int, lengths: list[int], slots: int) -> None:
        super().__init__(call, num_layers)
        self.cache.key_values_lens = self.lengths = lengths
        self.stock_tokens = self.tokens = slots
        self._layouts: dict[tuple[Any, ...], Layout] = {}
        self.applied.append("prefix K/V computed once")
        if sum(lengths) < slots:
            self.applied.append("padding dropped")

    def adopt(self, branches: list[Plan]) -> bool:
        self.cache = NaiveCache.merge([branch.cache for branch in branches])
        return True

    def filled(self, layer: int) -> bool:
        return self.cache.key_cache[layer] is not None

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        self.cache.key_cache[layer], self.cache.value_cache[layer] = k, v

    def attend_after_prefix(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each row of [batch, tokens, heads, head_dim] attends over its prefix and all of its own `k` and `v`."""
        key = (q.shape[1], k.shape[1], q.device)
        if key not in self._layouts:
            self._layouts[key] = Layout([key[0]] * len(q), [key[1]] * len(q), q.device, prefix_lens=self.lengths)
        source = KVSource((k.flatten(0, 1), v.flatten(0, 1)), self.cache, layer)
        return self.attend(q.flatten(0, 1), source, self._layouts[key]).unflatten(0, q.shape[:2])


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding, in the half-split convention, of [..., tokens, heads, d] by tables of [tokens, d]."""
    first, second = x.chunk(2, dim=-1)
    turned = torch.cat([-second, first], dim=-1)
    return torch.addcmul(x * cos[:, None], turned, sin[:, None]).to(x.dtype)
