"""Hides a plan's attention layers from `torch.compile`, behind one operator that runs them eagerly.

The graph then holds no length, no layer number and no choice between filling the cache and reading it. So one graph
serves every block, step and prompt, and it has no break.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cfgcache.patching import PerThread

from ...common.fallback import Unsupported
from ...common.trees import tree_map

Serve = Callable[[int, tuple[Any, ...], dict[str, Any]], Any]  # (layer, args, kwargs)
# Of a layer; 0 outside a compiled pass. Graphs are guarded on it, so other threads get stock's.
output_count = PerThread(0)
serve = PerThread[Serve | None](None)


@functools.cache
def token(layer: int) -> Tensor:
    """A layer's number as an input of the graph. As an int it would be a constant, and compile each block anew."""
    with torch.inference_mode(False):
        return torch.tensor([layer], device="cpu")


def call(layer: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """This is traced. Each output has the shape and dtype of the tensor argument at its place."""
    tensors: list[Tensor] = []
    nest, kind = _describe((args, kwargs), tensors), tensors[0].device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    outputs = _operator(layer, tensors, nest, output_count.value, autocast)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _describe(value: Any, tensors: list[Tensor]) -> str:
    """As a Python literal, with `...` for each tensor."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return "..."
    if isinstance(value, dict):
        return "{" + "".join([f"'{key}':{_describe(item, tensors)}," for key, item in value.items()]) + "}"
    if isinstance(value, (tuple, list)):
        return "(" + "".join([f"{_describe(item, tensors)}," for item in value]) + ")"
    return f"{value}"


_parse = functools.cache(ast.literal_eval)


@torch.library.custom_op("cfgcache::planned_attention", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _operator(
    layer: Tensor, tensors: list[Tensor], nest: str, outputs: int, autocast: torch.dtype | None
) -> list[Tensor]:
    assert serve.value is not None
    if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise Unsupported("a CUDA graph would replay one call's cache")
    given = iter(tensors)
    args, kwargs = tree_map(lambda leaf: next(given) if leaf is ... else leaf, _parse(nest))
    # A compiled graph runs with autocast off, since its casts are already in it.
    with torch.autocast(tensors[0].device.type, autocast, enabled=autocast is not None):
        result = serve.value(int(layer), args, kwargs)
    results = result if outputs > 1 else [result]
    return [out.to(like.dtype).contiguous() for out, like in zip(results, tensors, strict=False)]


@_operator.register_fake
def _(layer: Tensor, tensors: list[Tensor], nest: str, outputs: int, autocast: torch.dtype | None) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in tensors[:outputs]]
