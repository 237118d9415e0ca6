"""The calls that are checked and timed, and their random inputs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..attention import KVSource, Layout
from ..cache import NaiveCache, PagedCache, SlotCache, StaticCache


@dataclass(frozen=True)
class Case:
    q_lens: tuple[int, ...]
    k_lens: tuple[int, ...] | None = None  # of the fresh keys
    prefix_lens: tuple[int, ...] | None = None
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    causal: bool = False
    window: int | None = None
    bias: bool = False
    masks: bool = False
    page_size: int | None = None  # None is a NaiveCache, and 0 a static one
    kv_bits: int | None = None

    @property
    def key_counts(self) -> list[int]:
        return [sum(counts) for counts in zip(*filter(None, (self.prefix_lens, self.k_lens)), strict=True)]

    def shrunk(self, factor: int) -> "Case":
        names = [name for name in ("q_lens", "k_lens", "prefix_lens") if getattr(self, name)]
        lengths: dict[str, Any] = {name: tuple(-(-n // factor) for n in getattr(self, name)) for name in names}
        return replace(self, **lengths)


_QUERIES, _KEYS, _ONES = (3, 70, 0, 9, 131, 5), (0, 1, 7, 63, 129, 2000), (1, 1, 0, 1, 1, 1)
PLAIN = {  # checked in every dtype
    "ragged": Case(_QUERIES, _KEYS, kv_heads=4, head_dim=128),
    "causal, grouped heads": Case(_QUERIES, _KEYS, causal=True),
}
CHECKS = PLAIN | {
    "window, head dim 256": Case(_QUERIES, _KEYS, head_dim=256, window=50),
    "key bias, head dim 112": Case(_QUERIES, None, _KEYS, head_dim=112, bias=True),
    "masks": Case(_QUERIES, _KEYS, masks=True),
    "prefix, head dim 96": Case(_QUERIES, _QUERIES, _KEYS, head_dim=96),
    "8-bit prefix, head dim 72": Case(_QUERIES, _QUERIES, _KEYS, head_dim=72, kv_bits=8),
    "static decode, head dim 40": Case(_ONES, None, _KEYS, head_dim=40, causal=True, page_size=0),
    "paged decode": Case(_ONES, None, _KEYS, head_dim=128, causal=True, page_size=16),
    "4-bit paged decode": Case(_ONES, None, _KEYS, head_dim=128, causal=True, page_size=16, kv_bits=4),
}
# One layer each, at 1024 px. The decode is 8 prompts of 8,192 tokens with their negatives, on an 8B model.
WORKLOADS = {
    "OmniGen edit": Case((4097,) * 3, (4097,) * 3, (4160, 20, 4130), heads=32, kv_heads=32, head_dim=96),
    "Sana cross-attention": Case((1024, 1024), None, (120, 8), heads=20, kv_heads=20, head_dim=112),
    "Qwen-Image joint": Case((4216, 4102), (4216, 4102), heads=24, kv_heads=24, head_dim=128),
    "guided decode": Case((1,) * 16, None, (8192,) * 8 + (64,) * 8, 32, 8, 128, causal=True, page_size=0),
}


class Inputs:
    """Holds the arguments of `attend`, and beside them each sequence's keys and values as plain tensors."""

    def __init__(self, case: Case, device: torch.device, dtype: torch.dtype) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device)

        def keys_and_values(lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
            k, v = noise(sum(lengths), case.kv_heads, 2 * case.head_dim).to(dtype).chunk(2, -1)  # not contiguous
            return k, v

        self.case = case
        self.q = noise(sum(case.q_lens), case.heads, case.head_dim).to(dtype)
        self.key_bias = 3 * noise(sum(case.key_counts)) if case.bias else None
        shapes = zip(case.q_lens, case.key_counts, strict=True)
        self.masks = [noise(*shape) > 0 for shape in shapes] if case.masks else None

        fresh = keys_and_values(case.k_lens) if case.k_lens else None
        store = None
        placement = None
        parts = []
        if case.prefix_lens:
            store, placement, held = _cache(case, case.prefix_lens, *keys_and_values(case.prefix_lens))
            parts.append([tensor.split_with_sizes(case.prefix_lens) for tensor in held])
        if fresh and case.k_lens:
            parts.append([tensor.split_with_sizes(case.k_lens) for tensor in fresh])
        self.keys, self.values = (
            [torch.cat(pieces) for pieces in zip(*(part[which] for part in parts), strict=True)] for which in (0, 1)
        )
        self.source = KVSource(fresh, store)
        self.layout = Layout(
            case.q_lens,
            case.k_lens or [0] * len(case.q_lens),
            device,
            prefix_lens=case.prefix_lens,
            placement=placement,
            causal=case.causal,
            window=case.window,
        )


def _cache(case: Case, lengths: tuple[int, ...], k: Tensor, v: Tensor) -> tuple[Any, Any, Any]:
    """Returns a store that holds these keys and values, their placement in it, and what it gives back for them."""
    if case.page_size is None:
        naive = NaiveCache(1, kv_bits=case.kv_bits)
        naive.append(0, k, v)
        return naive, None, naive.read(0)
    shape = 1, case.kv_heads, case.head_dim
    cache: SlotCache
    like: dict[str, Any] = {"dtype": k.dtype, "device": k.device, "kv_bits": case.kv_bits}
    if case.page_size:
        cache = PagedCache(*shape, sum(lengths) // case.page_size + len(lengths), case.page_size, **like)
    else:
        cache = StaticCache(*shape, [length + 3 for length in lengths], **like)
    for tensor in cache.pool.layers[0] or ():
        tensor.view(torch.uint8).fill_(255)  # NaN in the spare slots
    step = cache.extend({cache.allocate(): length for length in lengths})
    step.write(0, k, v)
    held = zip(*filter(None, (cache.read(0, sequence) for sequence in cache.lengths)), strict=True)
    return cache.pool, step.layout(k.device, None).placement, [torch.cat(tensors) for tensors in held]
