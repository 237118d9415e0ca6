"""A CPU's matmul library may take twice as long for two rows as for one. `(W @ x.T).T` often does not."""

import functools
import itertools
import statistics
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cfgcache.patching import PerThread, Slot, attribute, unpatched

MOST_ROWS = 63
LEAST_WEIGHTS = 2**16  # under this the call costs more than the product
MARGIN = 0.9  # the flipped form must take at most this share of the time

is_faster: dict[tuple[Any, ...], bool] = {}  # measured once in a process, so that a call repeats bit for bit
flips = PerThread[list[bool] | None](None)  # in a packed forward, it grows with each use of the flipped form


def slots(model: nn.Module) -> list[Slot]:
    alike: dict[tuple[Any, ...], list[nn.Linear]] = {}
    for module in model.modules():
        if type(module) is nn.Linear and not isinstance(unpatched(vars(module).get("forward")), functools.partial):
            weight = module.weight
            if type(weight) is nn.Parameter and weight.is_cpu and weight.numel() >= LEAST_WEIGHTS:
                alike.setdefault((weight.shape, weight.stride(), weight.dtype), []).append(module)
    return [
        attribute(layer, "forward", _forward, layer, kind, layers) for kind, layers in alike.items() for layer in layers
    ]


def _forward(layer: nn.Linear, kind: tuple[Any, ...], alike: list[nn.Linear], stock: Any, /, input: Tensor) -> Tensor:
    if flips.value is None or not 1 < (rows := input.numel() // layer.in_features) <= MOST_ROWS:
        return stock(input)
    if input.dtype != layer.weight.dtype or torch.is_autocast_enabled("cpu"):
        return stock(input)
    key = (kind, rows.bit_length(), torch.get_num_threads())
    if key not in is_faster:
        is_faster[key] = _measure(input, alike)
    if not is_faster[key]:
        return stock(input)
    flips.value.append(True)
    return _flipped(input, layer.weight, layer.bias)


def _flipped(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    columns = x.reshape(-1, x.shape[-1]).t()
    product = torch.mm(weight, columns) if bias is None else torch.addmm(bias[:, None], weight, columns)
    return product.t().contiguous().view(*x.shape[:-1], -1)


def _measure(x: Tensor, alike: list[nn.Linear]) -> bool:
    """Returns whether the flipped form is faster.

    It times one layer after another, as in a forward, where no weight is in the processor's cache.
    """
    layers = itertools.cycle(alike)
    times = {form: list[float]() for form in (F.linear, _flipped)}
    for _ in range(5):
        for (form, taken), layer in zip(times.items(), layers, strict=False):
            start = time.perf_counter()
            form(x, layer.weight, layer.bias)
            taken.append(time.perf_counter() - start)
    plain, flipped = map(statistics.median, times.values())
    return flipped < MARGIN * plain
