"""Self-attention over a prefix that never sees the image, and so never changes."""

import torch
from torch import Tensor

from cfgcache.attention import Layout
from cfgcache.cache import NaiveCache

from ...common.changes import Parts
from ...common.trees import nbytes
from ..passes.branches import DenoiserCall
from .plan import AttentionPlan, BranchKV, Plan


class PrefixPlan(AttentionPlan):
    """Runs the first pass as stock's and keeps the prefix's K/V. Later passes run the other tokens alone."""

    def __init__(self, call: DenoiserCall, lengths: list[int], slots: int) -> None:
        super().__init__(call, slots, slots)
        self.cache.key_values_lens = self.lengths = lengths
        self._layouts: dict[tuple[int, torch.device], Layout] = {}
        self._rotaries: dict[tuple[int, torch.device], Rotary] = {}
        self.applied.append("prompt and input images read once")
        if sum(lengths) < slots:
            self.applied.append("padding dropped")

    def obstacle(self, call: DenoiserCall) -> str | None:
        return Plan.obstacle(self, call) if self.survey.block_cache else super().obstacle(call)

    @property
    def nbytes(self) -> int:
        return super().nbytes + nbytes([vars(rotary) for rotary in self._rotaries.values()])

    def sources(self) -> Parts:
        return self.survey.everything

    def adopt(self, parts: list[Plan]) -> None:
        self.cache = NaiveCache.merge([cache for part in parts for cache in part.caches])
        self.filled = True

    def restore(self, found: list[BranchKV | None]) -> list[BranchKV | None]:
        """Restores every branch or none, since a pass that computes one prefix is padded to it in every row."""
        if not all(found):
            return [None] * len(found)
        self.cache = NaiveCache.merge([cache for branch in found for cache in branch or ()])
        self.filled = True
        return found

    def branches(self) -> list[BranchKV]:
        return [[cache] for cache in self.cache.split()]

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        self.cache.key_cache[layer], self.cache.value_cache[layer] = k, v

    def layout(self, q: Tensor) -> Layout:
        """Returns the layout of [tokens, heads, head_dim] queries, where every branch has as many after its prefix."""
        key = len(q), q.device
        if key not in self._layouts:
            lengths = [len(q) // len(self.lengths)] * len(self.lengths)
            self._layouts[key] = Layout(lengths, lengths, q.device, prefix_lens=self.lengths)
        return self._layouts[key]

    def rotary(self, cos: Tensor, sin: Tensor, device: torch.device) -> "Rotary":
        """Returns the rotation of the tokens after the prefix.

        It is kept, since their positions are part of the condition.
        """
        if (key := (len(cos), device)) not in self._rotaries:
            self._rotaries[key] = Rotary(cos.to(device, copy=True), sin.to(device))
        return self._rotaries[key]


class Rotary:
    """Rotates [..., tokens, heads, d] by tables of [tokens, d], in the half-split convention of rotary embedding."""

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        first, second = sin.chunk(2, dim=-1)
        self._cos, self._sin = cos[:, None], torch.cat([-first, second], -1)[:, None]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self._cos, x.roll(x.shape[-1] // 2, -1), self._sin).to(x.dtype)
