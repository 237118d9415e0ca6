"""The public short form, and the checks on what users pass."""

import math
from collections.abc import Collection, Sequence
from numbers import Real

import torch
from torch import Tensor

from .dispatch import attend, check_backend, compute_dtype
from .layout import Layout, as_count
from .source import KVSource


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_lens: Sequence[int],
    k_lens: Sequence[int],
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    key_bias: Tensor | None = None,
    masks: Sequence[Tensor | None] | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attends within each of several sequences that lie end to end in [tokens, heads, head_dim] tensors.

    Any length may be 0, and a query that sees no key gives zeros. `k` and `v` may have fewer heads than `q`.
    `causal` is aligned bottom-right. `window=n` is causal too, and keeps the last n keys, the query's own included.
    `key_bias` is [k_tokens], added to the scaled scores. `scale` defaults to `head_dim ** -0.5`.
    `masks` has, for each sequence, None or a [q_len, k_len] mask for all heads: True where a query may look, or
    values to add to the scores.
    """
    check_keywords(causal, window, scale, backend)
    check_tensors(q=q, k=k, v=v)
    layout = Layout(q_lens, k_lens, q.device, causal=causal, window=window)
    check_inputs(q, k, v, layout)
    if key_bias is not None:
        if not isinstance(key_bias, Tensor):
            raise TypeError(f"key_bias must be a tensor or None, got {type(key_bias).__name__}")
        if key_bias.shape != k.shape[:1] or key_bias.device != k.device or not key_bias.is_floating_point():
            raise ValueError(
                f"key_bias must be a floating-point [{len(k)}] tensor on {k.device}, "
                f"got {key_bias.dtype} {list(key_bias.shape)} on {key_bias.device}"
            )
    masks = None if masks is None else as_masks(masks, layout)
    return attend(q, KVSource((k, v)), layout, scale=scale, key_bias=key_bias, masks=masks, backend=backend)


def as_masks(masks: Sequence[Tensor | None], layout: Layout) -> list[Tensor | None] | None:
    """Checks the masks and returns each as [q_len or 1, k_len], or None if no sequence has one."""
    if isinstance(masks, Tensor) or not isinstance(masks, Collection):
        raise TypeError(f"masks must be a list with an entry for each sequence, got {type(masks).__name__}")
    if len(masks) != len(layout.q_lens):
        raise ValueError(f"masks has {len(masks)} entries but q_lens has {len(layout.q_lens)} sequences")
    shaped = list(masks)
    for index, (mask, q_len, k_len) in enumerate(zip(masks, layout.q_lens, layout.totals, strict=True)):
        if mask is None:
            continue
        if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
            got = getattr(mask, "dtype", type(mask).__name__)
            raise TypeError(f"masks[{index}] must be None, or a boolean or floating-point tensor, got {got}")
        *outer, rows, columns = 1, 1, *mask.shape
        if set(outer) - {1} or rows not in (1, q_len) or columns not in (1, k_len) or mask.device != layout.device:
            raise ValueError(
                f"masks[{index}] must broadcast to [{q_len}, {k_len}] on {layout.device}, "
                f"got {list(mask.shape)} on {mask.device}"
            )
        shaped[index] = mask.reshape(rows, columns).expand(rows, k_len)
    return shaped if any(mask is not None for mask in shaped) else None


def check_keywords(causal: bool, window: int | None, scale: float | None, backend: str) -> None:
    check_backend(backend)
    if causal not in (True, False, None):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    if window is not None:
        as_count(window, "window", 1)
    if scale is not None:
        if isinstance(scale, bool) or not (isinstance(scale, Real) or (isinstance(scale, Tensor) and not scale.ndim)):
            raise TypeError(f"scale must be a number or None, got {scale!r}")
        if not abs(scale) < math.inf:
            raise ValueError(f"scale must be finite, got {scale}")


def check_tensors(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a [tokens, heads, head_dim] tensor, got {type(tensor).__name__}")
        if tensor.ndim != 3 or 0 in tensor.shape[1:] or not tensor.is_floating_point():
            got = f"{tensor.dtype} {list(tensor.shape)}"
            raise ValueError(f"{name} must be floating-point [tokens, heads, head_dim], got {got}")


def check_inputs(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> None:
    """Raises unless tensors that have passed `check_tensors` fit the layout and each other."""
    for name, tensor, lengths in (("q", q, layout.q_lens), ("k", k, layout.k_lens), ("v", v, layout.k_lens)):
        if len(tensor) != sum(lengths):
            raise ValueError(f"{name} has {len(tensor)} tokens in dim 0, but its lengths sum to {sum(lengths)}")
        if compute_dtype(tensor) != compute_dtype(q) or tensor.device != q.device:
            raise ValueError(f"{name} is {tensor.dtype} on {tensor.device}, but q is {q.dtype} on {q.device}")
    if (heads := k.shape[1]) != v.shape[1] or q.shape[1] % heads:
        raise ValueError(f"k and v need as many heads, a divisor of q's {q.shape[1]}, got {heads} and {v.shape[1]}")
    if q.shape[2] != k.shape[2]:
        raise ValueError(f"q has head dim {q.shape[2]} but k has {k.shape[2]}")
