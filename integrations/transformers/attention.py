"""The attention function of a packed forward.

It is handed to the layers without a change to the model's config, which other threads read. A forward that does
not carry a `Packing` gets the function that it asked for.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cfgcache.attention import compute_dtype
from cfgcache.cache.step import FixedStep, Step
from cfgcache.patching import Slot

from ..common.fallback import Unsupported
from . import internals

Layer = tuple[int, int | None]  # its number and its window


@dataclass
class Packing:
    """Goes down to each layer as the keyword `cfgcache_packing`."""

    step: Step | FixedStep
    backend: str
    sharded: bool = False  # this rank has only some of the heads
    expected: Iterator[Layer] | None = None  # the layers yet to come; a compiled step goes unchecked


def slot() -> Slot:
    return internals.attention_slot(_look_up)


def _look_up(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    return functools.partial(_attend, stock(*args, **kwargs))


def _attend(stock: Callable[..., Any], /, *args: Any, cfgcache_packing: Packing | None = None, **kwargs: Any) -> Any:
    if cfgcache_packing is None:
        return stock(*args, **kwargs)
    return _attend_packed(cfgcache_packing, *args, **kwargs), None


def _attend_packed(packing: Packing, module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **keywords: Any) -> Tensor:
    dtype, layer, rows = compute_dtype(q), module.layer_idx, len(q)
    q, k, v = (x.transpose(1, 2).flatten(0, 1).to(dtype) for x in (q, k, v))  # from [rows, heads, tokens, head_dim]
    window, scale = keywords.get("sliding_window"), keywords.get("scaling")
    pool = packing.step.pool
    if packing.sharded and not any(pool.layers):
        pool.shape = k.shape[1], pool.shape[1]  # only the keys tell how many: that depends on the plan
    if packing.expected is not None and (next(packing.expected, None), pool.shape) != ((layer, window), k.shape[1:]):
        raise Unsupported(f"the attention of layer {layer} is not as the model's config describes it")
    out = packing.step.attend(layer, q, k, v, window=window, scale=scale, backend=packing.backend)
    return out.unflatten(0, (rows, -1))
