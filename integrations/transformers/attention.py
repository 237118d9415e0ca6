"""The attention function of a packed forward.

It is handed to the layers without a change to the model's config, which other threads read. A forward that does
not carry a `Packing` gets the function that it asked for.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cfgcache.attention import compute_dtype
from cfgcache.cache.step import BaseStep
from cfgcache.patching import Slot

from ..common.fallback import Unsupported
from . import internals

Layer = tuple[int, int | None]  # its number and its window
NO_MASK = (1, 1, 1, 1)  # the shape of a packed forward's mask: a 4D one is passed on as it is, so none gets built


@dataclass
class Packing:
    """Carries a packed forward's step down to each layer, as the keyword `cfgcache_packing`."""

    step: BaseStep
    backend: str
    sharded: bool = False  # this rank has only some of the heads
    expected: Iterator[Layer] | None = None  # the layers yet to come; a compiled step goes unchecked
    fallback: str | None = None  # set by a compiled step, since a graph cannot raise


def slot() -> Slot:
    return internals.attention_slot(_look_up)


def _look_up(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    return functools.partial(_attend, stock(*args, **kwargs))


def _attend(stock: Callable[..., Any], /, *args: Any, cfgcache_packing: Packing | None = None, **kwargs: Any) -> Any:
    if (packing := cfgcache_packing) is None:
        return stock(*args, **kwargs)
    given = dict(zip(("module", "query", "key", "value", "attention_mask"), args, strict=False)) | kwargs
    module, q, k, v = (given.pop(name) for name in ("module", "query", "key", "value"))
    layer = module.layer_idx
    window = given.pop("sliding_window", None)
    scale = given.pop("scaling", None)
    if unknown := "further positional arguments" if len(args) > 5 else _unknown(module, given):
        packing.fallback = f"the attention of layer {layer} is given {unknown}, which cfgcache does not handle"
        if not torch.compiler.is_compiling():
            raise Unsupported(packing.fallback)
    dtype = compute_dtype(q)
    rows = len(q)
    pool = packing.step.pool
    q, k, v = (x.transpose(1, 2).flatten(0, 1).to(dtype) for x in (q, k, v))  # from [rows, heads, tokens, head_dim]
    if packing.sharded and not any(pool.layers):
        pool.shape = k.shape[1], pool.shape[1]  # only the keys tell how many: that depends on the plan
    found = (layer, window), k.shape[1:], v.shape[1:]
    if packing.expected is not None and found != (next(packing.expected, None), pool.shape, pool.shape):
        raise Unsupported(f"the attention of layer {layer} is not as the model's config describes it")
    out = packing.step.attend(layer, q, k, v, window=window, scale=scale, backend=packing.backend)
    return out.unflatten(0, (rows, -1)), None


def _unknown(module: Any, given: dict[str, Any]) -> str | None:
    """Returns which argument asks for more than plain causal attention, or None."""
    mask = given.pop("attention_mask", None)
    causal = given.pop("is_causal", None)
    if not isinstance(mask, Tensor) or mask.shape != NO_MASK or mask.dtype != torch.bool:
        return "an attention_mask of its own"
    if not (getattr(module, "is_causal", True) if causal is None else causal):
        return "is_causal=False"
    return "dropout" if given.pop("dropout", 0) else internals.unknown_argument(given, ("position_ids", "use_cache"))
