"""Hides from `torch.compile` what differs by layer, step and prompt, behind operators that run it eagerly.

The graph then holds no length, no layer number and no choice between filling a cache and reading it. So one graph
serves every block, step and prompt, and it has no break. A thread with no run gets stock's graph, since graphs are
guarded on `current`.
"""

import ast
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cfgcache.undo import Undoing

from ...common.fallback import Unsupported
from ...common.trees import leaves, tree_map
from ..passes import current

GRAPHS_PER_STOCKS = 4

_stance = threading.RLock()  # the compiler's stance is shared by all threads


@contextmanager
def eagerly(is_compiled: bool) -> Iterator[None]:
    """Runs the block without compiling, for a pass that happens once and is not worth a graph."""
    if not is_compiled:
        yield
        return
    with _stance:
        stance = torch.compiler.set_stance("force_eager")
        with Undoing(lambda: stance.__exit__(None, None, None)):
            yield


@contextmanager
def with_room_for_graphs() -> Iterator[None]:
    """Raises torch's limit on graphs for the block.

    Each of stock's graphs may come packed or not, and with or without modulation. Past the limit, torch raises.
    """
    config: Any = torch._dynamo.config  # its `patch` leaks a context variable each time
    limit = config.recompile_limit
    with Undoing(functools.partial(setattr, config, "recompile_limit", limit)):
        config.recompile_limit = min(GRAPHS_PER_STOCKS * limit, config.accumulated_recompile_limit)
        yield


@functools.cache
def token(layer: int) -> Tensor:
    """Returns a layer's number as a tensor.

    As an int it would be a constant of the graph, and compile each block anew.
    """
    with torch.inference_mode(False):
        return torch.tensor([layer], device="cpu")


def call(layer: Tensor, count: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the plan's attention from traced code.

    Each of `count` outputs has the shape and dtype of the tensor argument at its place.
    """
    tensors: list[Tensor] = []
    nest = _describe((args, kwargs), tensors)
    kind = tensors[0].device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    outputs = _operator(layer, tensors, nest, count, autocast)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _describe(value: Any, tensors: list[Tensor]) -> str:
    """Returns the value as a Python literal with `...` for each tensor, and appends those to `tensors`."""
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
    _check_uncaptured(tensors[0])
    given = iter(tensors)
    args, kwargs = tree_map(lambda leaf: next(given) if leaf is ... else leaf, _parse(nest))
    # A compiled graph runs with autocast off, since its casts are already in it.
    with torch.autocast(tensors[0].device.type, autocast, enabled=autocast is not None):
        result = current.plan.value.serve(int(layer), args, kwargs)
    results = result if outputs > 1 else [result]
    return [out.to(like.dtype).contiguous() for out, like in zip(results, tensors, strict=False)]


@_operator.register_fake
def _(layer: Tensor, tensors: list[Tensor], nest: str, outputs: int, autocast: torch.dtype | None) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in tensors[:outputs]]


class Kernel(TorchFunctionMode):
    """Serves only the SDPA call of stock's processor, in traced code, so that the processor keeps its fusions."""

    def __init__(self, layer: Tensor) -> None:
        super().__init__()
        self._layer = layer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            function = self._attend
        elif function is Tensor.unflatten:  # the one method that calls `super()`, which torch before 2.14 cannot trace
            function = torch.unflatten
        return function(*args, **kwargs or {})

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if torch.is_autocast_enabled(kind := query.device.type):
            query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
        # Tokens first, as they lie in memory on both sides of the kernel.
        tensors: list[Tensor] = []
        nest = _describe(((*(x.transpose(1, 2) for x in (query, key, value)), *args), kwargs), tensors)
        return _operator(self._layer, tensors, nest, 1, None)[0].transpose(1, 2)


def modulation(layer: Tensor, x: Tensor, like: Any) -> Any:
    """Looks up a modulation layer's output from traced code. `like` is its output for one row."""
    outputs = _modulation(layer, x, [like] if isinstance(like, Tensor) else list(like))
    return outputs[0] if isinstance(like, Tensor) else tuple(outputs)


@torch.library.custom_op("cfgcache::modulation", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _modulation(layer: Tensor, x: Tensor, like: list[Tensor]) -> list[Tensor]:
    _check_uncaptured(x)
    return leaves(current.modulation.value.answer(int(layer)))


@_modulation.register_fake
def _(layer: Tensor, x: Tensor, like: list[Tensor]) -> list[Tensor]:
    return [row.new_empty(x.shape[0] * row.shape[0], *row.shape[1:]) for row in like]


def _check_uncaptured(tensor: Tensor) -> None:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Unsupported("a CUDA graph would replay one call's cache")
