"""The GPU backend: one call of torch's varlen flash kernel for all sequences."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import sdpa
from .layout import Layout
from .memory import aligned
from .source import KVSource

_TOO_OLD = "it needs a GPU of compute capability 8.0 or newer"
_NO_KERNEL = "torch has no varlen kernel"


def why_unsupported(q: Tensor, source: KVSource, key_bias: Tensor | None) -> str | None:
    """Returns why the kernel cannot take these inputs, or None."""
    head_dim, v_dim = q.shape[2], source.sample().shape[2]
    if q.dtype not in (torch.float16, torch.bfloat16):
        return f"it needs float16 or bfloat16, got {q.dtype}"
    if key_bias is not None:
        return "it has no key_bias"
    if head_dim % 8 or head_dim > 256 or v_dim != head_dim:
        return f"it needs one head dim, a multiple of 8 up to 256, got {head_dim} (values: {v_dim})"
    return _TOO_OLD if q.is_cuda and _capability(q.device) < (8, 0) else None


def absence(device: torch.device) -> str | None:
    """Returns why this device has no such kernel at all, or None if it has one, even a faulty one."""
    if device.type == "cuda" and _capability(device) < (8, 0):
        return _TOO_OLD
    return reason if (reason := fault(device) or "").startswith(_NO_KERNEL) else None


def fault(device: torch.device) -> str | None:
    """Returns what is wrong with the kernel on this device, or None. The first call compares it with `sdpa`."""
    try:
        return self_check(device)
    except NotImplementedError:
        return f"{_NO_KERNEL} for {device.type}"


def attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float | None) -> Tensor:
    q_offsets, k_offsets, max_q, max_k, q_rows, k_rows = layout.offsets
    if not max_q:
        return q.new_zeros(q.shape)
    if layout.window is not None and layout.window < max_k:
        window = (layout.window - 1, 0)
    else:
        window = (-1, 0 if layout.causal else -1)
    out = _kernel(q.shape[1] != k.shape[1], max_q >= sdpa.FEW_QUERIES)(
        *(_take(q, q_rows), _take(k, k_rows), _take(v, k_rows), q_offsets, k_offsets, max_q, max_k),
        scale=scale,
        window_size=window,
    )
    return out if q_rows is None else q.new_zeros(q.shape).index_copy_(0, q_rows, out)


def _take(packed: Tensor, rows: Tensor | None) -> Tensor:
    return aligned(packed) if rows is None else packed.index_select(0, rows)


_capability = functools.cache(torch.cuda.get_device_capability)


@functools.cache
def _kernel(grouped_heads: bool, many_queries: bool) -> Callable[..., Tensor]:
    from torch.nn.attention.varlen import varlen_attn  # loads the compiler stack, which takes seconds

    options: dict[str, Any] = {}
    if grouped_heads and "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 takes them unasked
        options["enable_gqa"] = True
    # From 2.14 many queries may go to cuDNN, which plans for each new shape, unless `num_splits` is set.
    # Few queries never do, and gain from splitting their keys.
    if many_queries and torch.version.cuda and torch.__version__ >= "2.14":
        options["num_splits"] = 1
    return functools.partial(varlen_attn, **options)  # type: ignore[return-value]


@functools.cache
def self_check(device: torch.device) -> str | None:
    k_lens = (70, 5, 0, 33, 140)
    many, single = (130, 0, 3, 1, 9), (1, 0, 1, 1, 1)  # torch switches kernels past 128 queries, and at 1
    generator = torch.Generator().manual_seed(0)  # the global one decides the user's image
    for q_lens, kv_heads, causal, window in (
        (many, 4, False, None),
        (many, 2, True, None),
        (many, 1, True, 5),
        (single, 2, False, None),
    ):
        layout = Layout(q_lens, k_lens, device, causal=causal, window=window)
        q, k, v = (
            torch.randn(sum(lens), heads, 64, generator=generator, device="cpu").to(device, torch.float16)
            for lens, heads in ((q_lens, 4), (k_lens, kv_heads), (k_lens, kv_heads))
        )
        with torch.autocast(device.type, enabled=False):
            expected = sdpa.attend(q.float(), k.float(), v.float(), layout, None, None)
            try:
                error = (attend(q, k, v, layout, None) - expected).abs().max().item()
            except (NotImplementedError, torch.OutOfMemoryError):
                raise  # neither shows that the kernel is wrong, so nothing is cached
            except (RuntimeError, TypeError, ValueError) as failure:
                return f"its self-check on {device} raised {failure!r}"
        if not error < 1e-2:
            return f"its self-check on {device} differed from sdpa by {error:.2g}"
    return None
