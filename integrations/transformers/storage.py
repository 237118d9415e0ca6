"""Sizes the cache of a call, and hands its contents over to stock's caches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cfgcache.cache import PagedCache, SlotCache, StaticCache
from cfgcache.options import Options

from .attention import Layer
from .request import Request, stock_cache

# A huge `max_new_tokens` is seldom used up, so the room for new tokens starts at the larger of these, and doubles.
FIRST_TOKENS = 256
FIRST_BYTES = 256 * 2**20
STATIC_STEP = 64  # a static capacity is a multiple of this, so that prompts of about one length compile once


def layers(model: Any) -> list[Layer]:
    """Returns the attention layers, with the windows that stock's cache would keep."""
    return [(index, getattr(layer, "sliding_window", None)) for index, layer in enumerate(stock_cache(model).layers)]


def make(
    request: Request, model: Any, lengths: Sequence[int], distinct: Sequence[int], options: Options, largest: list[int]
) -> tuple[SlotCache, int]:
    """Returns a cache for prompts of these lengths, and its room for new tokens in each.

    The prompts that are not `distinct` repeat others.
    """
    config = model.config.get_text_config(decoder=True)
    depth = config.num_hidden_layers
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    room = request.new_tokens
    page_size = options.page_size
    bits = options.kv_bits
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


def read_row(cache: Any, row: int, pad: int, past: int, layer: int) -> tuple[Tensor, Tensor]:
    """Returns one sequence of a stock cache.

    Zeros stand for what has left a sliding window, which nothing reads again.
    """
    held = cache.layers[layer]
    keys, values = (x[row, :, :past].transpose(0, 1) for x in (held.keys, held.values))
    return F.pad(keys, (0, 0, 0, 0, past - len(keys), 0))[pad:], F.pad(values, (0, 0, 0, 0, past - len(keys), 0))[pad:]


def load(cache: SlotCache, sequence: int, length: int, read: Callable[[int], Any]) -> None:
    """Begins a sequence with the first `length` of the keys and values that `read` gives for each layer."""
    step = cache.extend({sequence: length})
    for layer in cache.layers:
        k, v = read(layer)
        if not any(cache.pool.layers):  # under tensor parallelism a rank has only some of the heads
            cache.pool.shape = k.shape[1], cache.pool.shape[1]
        step.write(layer, k[:length], v[:length])


def hand_over(cache: SlotCache, pads: Sequence[int], past: int, targets: Sequence[Any]) -> None:
    """Moves the prompts' rows, from column `past`, into `targets[0]`, and the negatives' into `targets[1]` if any."""
    rows = len(pads) // 2
    for layer in range(len(cache.pool.layers)):
        for branch, target in enumerate(targets):
            padded = [
                [F.pad(tensor.transpose(0, 1), (0, 0, pads[row], 0)) for tensor in cache.read(layer, row) or ()]
                for row in range(branch * rows, (branch + 1) * rows)
            ]
            start = 0 if branch else past
            target.update(*(torch.stack(each)[:, :, start:] for each in zip(*padded, strict=True)), layer)
        cache.pool.layers[layer] = None  # so that the two never need more memory than one
