"""The portable back end: `scaled_dot_product_attention` on views, one call per group of equal sequences."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import Group, Layout
from .memory import aligned

# Left to choose, SDPA may take cuDNN, which builds a plan for each new shape: 50 to 90 ms on an H200, and each
# prompt length is a new shape. Few keys never earn that back, so they go to SDPA's flash kernel by name.
# `sdpa_kernel` could do the same, but it changes the choice for every thread.
FEW_KEYS = 512
FEW_QUERIES = 32  # the same holds for decoding, where each step is a new shape


Batch = tuple[Group, Tensor | None]  # with the user's mask


def takes_fp32_bias(device: torch.device, dtype: torch.dtype) -> bool:
    """GPU kernels want the bias in the queries' dtype, where a bf16 log-count is off by up to 1.6%."""
    return device.type == "cpu" or dtype.itemsize >= 4


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    scale: float | None,
    key_bias: Tensor | None,
    groups: list[Group] | None = None,
    masks: Sequence[Tensor | None] | None = None,
) -> Tensor:
    """`groups` say where the keys are, if they do not lie end to end. `masks` are [q_len or 1, k_len]."""
    groups = layout.groups if groups is None else groups
    batches: list[Batch] = list(_singly(layout, groups, masks)) if masks else [(group, None) for group in groups]
    if q.is_cuda:
        q, k, v = aligned(q), aligned(k), aligned(v)
    if key_bias is None and all(mask is None or mask.dtype in (torch.bool, q.dtype) for mask in masks or ()):
        return _attend(q, k, v, layout, batches, scale, None)
    wide = torch.promote_types(q.dtype, torch.float32)
    dtype = q.dtype if takes_fp32_bias(q.device, q.dtype) else wide
    key_bias = None if key_bias is None else key_bias.to(wide)
    batches = [(group, mask if mask is None or mask.dtype == torch.bool else mask.to(wide)) for group, mask in batches]
    with torch.autocast(q.device.type, enabled=False):  # autocast would round the bias
        return _attend(q.to(dtype), k.to(dtype), v.to(dtype), layout, batches, scale, key_bias).to(q.dtype)


def attend_masked(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, window: int | None, scale: float | None) -> Tensor:
    """One query for each of k's [sequences, slots, ...], over its first `lengths` slots. No shape depends on those."""
    age = lengths[:, None, None, None] - torch.arange(1, k.shape[1] + 1, device=k.device)
    visible = age >= 0 if window is None else (age >= 0) & (age < window)
    q = q.unflatten(1, (k.shape[2], -1))  # the heads that share keys go in as queries
    return F.scaled_dot_product_attention(q, k.transpose(1, 2), v.transpose(1, 2), visible, scale=scale).flatten(1, 2)


def _singly(layout: Layout, groups: list[Group], masks: Sequence[Tensor | None]) -> Iterator[Batch]:
    lengths = zip(masks, layout.q_lens, layout.k_lens, layout.prefix_lens, strict=True)
    grouped = iter([mask for mask, *counts in lengths if any(counts)])
    for group in groups:
        for index in range(group.size):
            q_start, k_start = group.q_start + index * group.q_len, group.k_start + index * group.k_stride
            yield group._replace(size=1, q_start=q_start, k_start=k_start), next(grouped)


def _both(a: Tensor | None, b: Tensor) -> Tensor:
    """Two masks as one, each boolean or additive."""
    if a is None:
        return b
    if a.dtype == torch.bool:
        return a & b if b.dtype == torch.bool else torch.where(a, b, -torch.inf)
    return torch.where(b, a, -torch.inf) if b.dtype == torch.bool else a + b


def _attend(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, batches: list[Batch], scale: float | None, key_bias: Tensor | None
) -> Tensor:
    parts = [_attend_group(q, k, v, layout, batch, scale, key_bias) for batch in batches if batch[0].q_len]
    if not parts:
        return q.new_zeros(0, q.shape[1], v.shape[2])
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _attend_group(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, batch: Batch, scale: float | None, key_bias: Tensor | None
) -> Tensor:
    (size, q_len, k_len, q_start, k_start, k_stride, blind), own = batch
    if blind == q_len:
        return q.new_zeros(size * q_len, q.shape[1], v.shape[2])
    grouped_heads = q.shape[1] != k.shape[1]
    q = _batch(q, size, q_start, q_len, q_len)
    k, v = _batch(k, size, k_start, k_len, k_stride), _batch(v, size, k_start, k_len, k_stride)
    if blind:
        q, q_len = q[:, :, blind:], q_len - blind

    # A copy, since a slice can start at an address that GPU kernels reject.
    mask = None if key_bias is None else key_bias[k_start : k_start + size * k_len].clone().view(size, 1, 1, k_len)
    if own is not None:
        mask = _both(mask, aligned(own[-q_len:]))
    windowed = layout.window is not None and layout.window < k_len
    # SDPA's own causal flag is aligned top-left, so it serves squares only.
    is_causal = layout.causal and q_len == k_len and not windowed and mask is None
    if layout.causal and not is_causal and (q_len > 1 or windowed):
        mask = _both(mask, layout.causal_mask(q_len, k_len))

    if q_len == 1 and grouped_heads and not blind and q.is_cpu:
        # The heads that share keys go in as queries, so that the keys are read once.
        out = F.scaled_dot_product_attention(q.reshape(size, k.shape[1], -1, q.shape[3]), k, v, mask, scale=scale)
        return out.flatten(1, 2)
    small = k_len < FEW_KEYS or q_len < FEW_QUERIES
    if q.is_cuda and small and mask is None and _flash_serves(q, k, v, is_causal, grouped_heads):
        out = torch._scaled_dot_product_flash_attention(q, k, v, is_causal=is_causal, scale=scale)[0]
    else:
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped_heads)
    if own is not None and mask is not None and not q.is_cpu:  # not every GPU kernel gives these rows zeros
        out = out.masked_fill((~mask if mask.dtype == torch.bool else mask.isneginf()).all(-1, keepdim=True), 0)
    if blind:
        out = F.pad(out, (0, 0, blind, 0))
    return out.transpose(1, 2).flatten(0, 1)


def _flash_serves(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, grouped_heads: bool) -> bool:
    parameters = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, is_causal, grouped_heads)
    return q.shape[3] % 8 == 0 and torch.backends.cuda.can_use_flash_attention(parameters)


def _batch(packed: Tensor, size: int, start: int, length: int, stride: int) -> Tensor:
    """A [size, heads, length, head_dim] view."""
    if (span := (size - 1) * stride + length) != packed.shape[0]:
        packed = packed[start : start + span]
    if stride != length:
        return packed.unfold(0, length, stride).transpose(2, 3)
    return packed.view(size, -1, *packed.shape[1:]).transpose(1, 2)
