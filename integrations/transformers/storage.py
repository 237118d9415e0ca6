"""Sizes the cache of a call, and hands its contents over to stock's caches."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from cfgcache.cache import PagedCache, SlotCache, StaticCache
from cfgcache.context import Options

from .attention import Layer
from .request import Request, stock_cache

# A huge `max_new_tokens` is seldom used up, so the room for new tokens starts at the larger of these, and doubles.
FIRST_TOKENS, FIRST_BYTES = 256, 256 * 2**20
STATIC_STEP = 64  # a static capacity is a multiple of this, so that prompts of about one length compile once


def layers(model: Any) -> list[Layer]:
    """The attention layers, with the windows that stock's cache would keep."""
    return [(index, getattr(layer, "sliding_window", None)) for index, layer in enumerate(stock_cache(model).layers)]


def make(
    request: Request, model: Any, lengths: Sequence[int], distinct: Sequence[int], options: Options, largest: list[int]
) -> tuple[SlotCache, int]:
    """A cache for prompts of these lengths, of which some repeat others, and its room for new tokens in each."""
    config = model.config.get_text_config(decoder=True)
    depth, heads = config.num_hidden_layers, config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    room, page_size, bits = request.new_tokens, options.page_size, options.kv_bits
    if request.static:
        for branch, part in enumerate((lengths[: request.rows], lengths[request.rows :])):
            needed = max(max(part) + room, request.static_length)
            largest[branch] = max(largest[branch], -(-needed // STATIC_STEP) * STATIC_STEP)
        capacities = [size for size in largest for _ in range(request.rows)]
        return StaticCache(depth, kv_heads, head_dim, capacities, kv_bits=bits), room
    step_bytes = len(lengths) * SlotCache.bytes_per_token(depth, kv_heads, head_dim, model.dtype, bits)
    room = min(room, max(FIRST_TOKENS, FIRST_BYTES // step_bytes))
    if page_size is None:
        return StaticCache(depth, kv_heads, head_dim, [length + room for length in lengths], kv_bits=bits), room
    whole_pages = sum(lengths[index] // page_size for index in distinct)
    own_pages = sum(-(-(length % page_size + room) // page_size) for length in lengths)
    return PagedCache(depth, kv_heads, head_dim, whole_pages + own_pages, page_size, kv_bits=bits), room


def hand_over(cache: SlotCache, pads: Sequence[int], targets: Sequence[Any]) -> None:
    """Move the prompts' rows into `targets[0]`, and the negatives' into `targets[1]` if there is one."""
    rows = len(pads) // 2
    for layer in range(len(cache.pool.layers)):
        for branch, target in enumerate(targets):
            padded = [
                [F.pad(tensor.transpose(0, 1), (0, 0, pads[row], 0)) for tensor in cache.read(layer, row) or ()]
                for row in range(branch * rows, (branch + 1) * rows)
            ]
            target.update(*map(torch.stack, zip(*padded, strict=True)), layer)
        cache.pool.layers[layer] = None  # so that the two never need more memory than one
