"""Fits the kernel's tiles and splits to a GPU, and launches it. Importing this file imports Triton."""

import functools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from . import kernel

MOST_SPLITS = 32
KEYS_PER_SPLIT = 256
DECODE_ROWS = 64  # with up to this many (token, query head) pairs, a sequence is one tile and its keys may be split


class GPU(NamedTuple):
    shared_bytes: int  # for one program
    processors: int


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Problem(NamedTuple):
    """Holds the arguments of the operator."""

    q: Tensor
    k: Tensor | None
    v: Tensor | None
    k_cache: Tensor | None
    v_cache: Tensor | None
    bias: Tensor | None
    spans: Tensor
    table: Tensor | None
    v_dim: int
    max_q: int
    max_k: int
    page_size: int
    bits: int
    causal: bool
    window: int
    scale: float

    @property
    def kv_heads(self) -> int:
        return next(keys.shape[1] for keys in (self.k, self.k_cache) if keys is not None)

    @property
    def rows(self) -> int:
        return self.max_q * self.q.shape[1] // self.kv_heads


def run(problem: Problem, out: Tensor) -> None:
    gpu = _gpu(out.device)
    splits = split_count(problem, gpu)
    parts, stats = buffers(out, splits)
    with torch.cuda.device(out.device) if out.is_cuda else nullcontext():
        for tiles in fitting_tiles(problem, gpu):
            programs, named = arguments(problem, tiles, splits, parts, stats)
            try:
                kernel.attention[(programs,)](**named, num_warps=tiles.warps, num_stages=tiles.stages)
                break
            except triton.OutOfResources:  # another compiler may need more than `fitting_tiles` reckons
                continue
        else:
            raise ValueError(f"backend 'triton' has no tile that fits {gpu.shared_bytes} bytes of shared memory")
        if stats is not None:
            kernel.combine[(out.shape[0] * out.shape[1],)](**combine_arguments(problem, parts, stats, out))


def fitting_tiles(problem: Problem, gpu: GPU) -> Iterator[Tiles]:
    """Yields the tile sizes that should fit the GPU's shared memory, the likely fastest first."""
    width = max(_block(problem.q.shape[2]), _block(problem.v_dim)) * problem.q.itemsize  # bytes
    rows, keys = (32, 16) if problem.q.dtype == torch.float32 else (128, 64) if width <= 256 else (64, 32)
    rows = min(rows, max(16, triton.next_power_of_2(problem.rows)))
    if problem.bits and rows > 16:
        keys = min(keys, 32)  # dequantising takes registers
    while True:
        for stages in (3, 2, 1):
            # The queries, the stages of keys and values in flight, and room to change a tile's layout.
            if (rows + 2 * stages * keys) * width + rows * keys * problem.q.itemsize <= gpu.shared_bytes:
                yield Tiles(rows, keys, 8 if rows * width >= 128 * 128 else 4, stages)
            if stages == 2 and keys > 32:
                break  # smaller tiles do better than none in flight
        if rows == keys == 16:
            return
        rows, keys = (rows // 2, keys) if keys <= 32 and rows > 16 else (rows, keys // 2)


def split_count(problem: Problem, gpu: GPU) -> int:
    """Returns how many ways to split the keys, so that there are enough programs to keep the GPU busy.

    The kernel cuts each sequence by its real length, whatever `max_k` is.
    """
    if problem.rows > DECODE_ROWS:
        return 1
    keys = min(problem.max_k, problem.window or problem.max_k)
    wanted = triton.cdiv(8 * gpu.processors, len(problem.spans) * problem.kv_heads)
    return max(1, min(wanted, keys // KEYS_PER_SPLIT, MOST_SPLITS))


def buffers(out: Tensor, splits: int) -> tuple[Tensor, Tensor | None]:
    """Returns what the kernel writes to: the output, or each split's weighted sum with its peak score and weight."""
    if splits == 1:
        return out, None
    parts, stats = (out.new_empty(splits, *out.shape[:2], width, dtype=torch.float32) for width in (out.shape[2], 2))
    return parts, stats


def arguments(problem: Problem, tiles: Tiles, splits: int, out: Tensor, stats: Tensor | None) -> tuple[int, Any]:
    """Returns the number of programs, and the kernel's arguments by name."""
    named: dict[str, Any] = {"bias": problem.bias, "spans": problem.spans, "table": problem.table}
    for unit, names in (("ALIGN", ("q", "k", "v")), ("CACHE_ALIGN", ("k_cache", "v_cache"))):
        tensors = {name: getattr(problem, name) for name in names}
        strides = {name: (0, 0) if tensor is None else tensor.stride()[:2] for name, tensor in tensors.items()}
        named |= tensors | {unit: (align := math.gcd(8, *(stride for pair in strides.values() for stride in pair)))}
        for name, (token, head) in strides.items():
            named |= {f"{name}_token": token // align, f"{name}_head": head // align}
    tokens, heads, k_dim = problem.q.shape
    count = triton.cdiv(problem.rows, tiles.rows)
    named |= {"out": out, "stats": stats, "table_width": 0 if problem.table is None else problem.table.shape[1]}
    named |= {"tokens": tokens, "kv_heads": problem.kv_heads, "SHARING": heads // problem.kv_heads}
    named |= {"tiles": count, "splits": splits, "ROWS": tiles.rows, "KEYS": tiles.keys}
    named |= {"K_DIM": k_dim, "V_DIM": problem.v_dim, "K_BLOCK": _block(k_dim), "V_BLOCK": _block(problem.v_dim)}
    named |= {"CAUSAL": problem.causal, "window": problem.window, "WINDOWED": int(problem.window > 0)}
    named |= {"scale": problem.scale, "PAGE": problem.page_size, "BITS": problem.bits}
    return len(problem.spans) * problem.kv_heads * splits * count, named


def combine_arguments(problem: Problem, parts: Tensor, stats: Tensor, out: Tensor) -> dict[str, Any]:
    named = {"parts": parts, "stats": stats, "out": out, "rows": out.shape[0] * out.shape[1], "splits": len(parts)}
    widths = {"V_DIM": problem.v_dim, "V_BLOCK": _block(problem.v_dim), "SPLITS": MOST_SPLITS}
    return named | widths | {"BIASED": problem.bias is not None}


def _block(dim: int) -> int:
    return max(16, triton.next_power_of_2(dim))


@functools.cache
def _gpu(device: torch.device) -> GPU:
    if kernel.INTERPRETED:
        return GPU(shared_bytes=227 * 1024, processors=4)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return GPU(properties["max_shared_mem"], properties["multiprocessor_count"])
