"""The portable backend: `scaled_dot_product_attention` on views, one call per group of equal sequences."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import FixedLayout, Group, Layout
from .memory import aligned
from .quantised import Rows, dense

# Left to choose, SDPA may take cuDNN, which builds a plan for each new shape: 50 to 90 ms on an H200, and each
# prompt length is a new shape. Few keys never earn that back, so they go to SDPA's flash kernel by name.
# `sdpa_kernel` could do the same, but it changes the choice for every thread.
FEW_KEYS = 512
FEW_QUERIES = 32  # the same holds for decoding, where each step is a new shape
# With no mask and fewer keys than one vector holds, the CPU's kernel turns NaN scores into an output of zeros.
CPU_VECTOR = 16
_NO_BIAS = {
    dtype: torch.zeros(1, 1, dtype=dtype, device="cpu")
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}

Batch = tuple[Group, Tensor | None]  # with what to hide from its scores, or add to them


def takes_fp32_bias(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether a float32 bias costs nothing here.

    GPU kernels want it in the queries' dtype, where a bf16 log-count is off by up to 1.6%.
    """
    return dtype.itemsize >= 4 or device.type == "cpu"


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
    """Attends with one SDPA call for each group.

    `groups` say where the keys are, if they do not lie end to end. `masks` are [q_len or 1, k_len].
    """
    groups = groups or layout.groups
    if q.is_cuda:
        q, k, v = aligned(q), aligned(k), aligned(v)
    if key_bias is None and masks is None:
        return _attend(q, k, v, layout, [(group, None) for group in groups], scale, False)
    dtype = q.dtype  # of what is added to the scores
    if key_bias is not None or any(mask is not None and mask.dtype not in (torch.bool, dtype) for mask in masks or ()):
        dtype = dtype if dtype.itemsize >= 4 else torch.float32
    batches: list[Batch] = list(zip(groups, layout.biases(key_bias, dtype), strict=True))
    if masks:
        batches = list(_singly(layout, batches, masks, dtype))
    if dtype == q.dtype:
        return _attend(q, k, v, layout, batches, scale, bool(masks))
    wide = q.dtype if takes_fp32_bias(q.device, q.dtype) else dtype
    with torch.autocast(q.device.type, enabled=False):  # autocast would round the bias
        return _attend(q.to(wide), k.to(wide), v.to(wide), layout, batches, scale, bool(masks)).to(q.dtype)


def attend_fixed(q: Tensor, held: Sequence[Rows], layout: FixedLayout, scale: float | None) -> Tensor:
    """Attends over every slot of the keys and values `held`, with the spare ones masked."""
    parts = []
    first = 0
    slot = 0
    for size, capacity in layout.batches:
        k, v = (_batch(dense(rows[slot : slot + size * capacity]).to(q.dtype), size, capacity) for rows in held)
        age = layout.lengths[first : first + size, None, None, None] - torch.arange(1, capacity + 1, device=q.device)
        visible = age >= 0 if layout.window is None else (age >= 0) & (age < layout.window)
        parts.append(kernel(q[first : first + size, :, None], k, v, visible, False, scale)[:, :, 0])
        first += size
        slot += size * capacity
    return torch.cat(parts)


def _singly(
    layout: Layout, batches: list[Batch], masks: Sequence[Tensor | None], dtype: torch.dtype
) -> Iterator[Batch]:
    """Yields a batch for each sequence, since each has a mask of its own."""
    lengths = zip(masks, layout.q_lens, layout.k_lens, layout.prefix_lens, strict=True)
    grouped = iter([mask for mask, *counts in lengths if any(counts)])
    for group, bias in batches:
        for index in range(group.size):
            q_start, k_start = group.q_start + index * group.q_len, group.k_start + index * group.k_stride
            mask = None if bias is None else aligned(bias[index : index + 1])
            if (own := next(grouped)) is not None:
                own = own[group.blind - group.q_len :]
                mask = _both(mask, aligned(own if own.dtype == torch.bool else own.to(dtype)))
            yield group._replace(size=1, q_start=q_start, k_start=k_start), mask


def _both(a: Tensor | None, b: Tensor) -> Tensor:
    """Combines two masks, each boolean or additive, into one."""
    if a is None:
        return b
    if a.dtype == torch.bool:
        return a & b if b.dtype == torch.bool else torch.where(a, b, -torch.inf)
    return torch.where(b, a, -torch.inf) if b.dtype == torch.bool else a + b


def _attend(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, batches: list[Batch], scale: float | None, may_hide_all: bool
) -> Tensor:
    parts = []
    for (size, q_len, k_len, q_start, k_start, k_stride, blind), mask in batches:
        if not (seeing := q_len - blind):
            if q_len:
                parts.append(q.new_zeros(size * q_len, q.shape[1], v.shape[2]))
            continue
        is_causal = False
        windowed = layout.window is not None and layout.window < k_len
        if windowed or (layout.causal and seeing > 1):
            # SDPA's own causal flag is aligned top-left, so it serves squares only.
            is_causal = seeing == k_len and not windowed and mask is None
            mask = None if is_causal else _both(mask, layout.causal_mask(seeing, k_len))
        keys, values = _batch(k, size, k_len, k_start, k_stride), _batch(v, size, k_len, k_start, k_stride)
        out = kernel(_batch(q, size, seeing, q_start + blind, q_len), keys, values, mask, is_causal, scale)
        if may_hide_all and mask is not None and not q.is_cpu:  # not every GPU kernel gives these rows zeros
            out = out.masked_fill((~mask if mask.dtype == torch.bool else mask.isneginf()).all(-1, keepdim=True), 0)
        parts.append(_packed(F.pad(out, (0, 0, blind, 0)) if blind else out))
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts) if parts else q.new_zeros(0, q.shape[1], v.shape[2])


def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    (size, heads, q_len, head_dim), (_, kv_heads, k_len, _) = q.shape, k.shape
    # Only flash takes grouped heads. With a mask or in fp32, `enable_gqa` gets the math kernel, which keeps all scores.
    grouped = heads != kv_heads
    takes_grouped = mask is None
    if q.is_cuda and mask is None:
        parameters = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, is_causal, grouped)
        takes_grouped = head_dim % 8 == 0 and torch.backends.cuda.can_use_flash_attention(parameters)
        if takes_grouped and (k_len < FEW_KEYS or q_len < FEW_QUERIES):
            return torch._scaled_dot_product_flash_attention(q, k, v, is_causal=is_causal, scale=scale)[0]
    if q.is_cpu and mask is None and not is_causal and k_len < CPU_VECTOR:
        mask = _NO_BIAS[q.dtype]
    if grouped and (not takes_grouped or (q_len == 1 and q.is_cpu)):
        sharing = heads // kv_heads
        grouped = False
        if q_len < FEW_QUERIES and not is_causal:  # the heads that share keys go in as queries, so keys are read once
            mask = mask.tile(sharing, 1) if mask is not None and mask.shape[-2] > 1 else mask
            out = F.scaled_dot_product_attention(q.reshape(size, kv_heads, -1, head_dim), k, v, mask, scale=scale)
            return out.reshape(size, heads, q_len, -1)
        k, v = k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped)


# Each operation costs the host microseconds in every layer, and `as_strided` does in one what takes other views three.
# Compiled code gets those others, since a compiler chooses its own strides.


def _batch(packed: Tensor, size: int, length: int, start: int = 0, stride: int | None = None) -> Tensor:
    """Returns a [size, heads, length, head_dim] view of sequences that begin every `stride` rows."""
    stride = stride or length
    if torch.compiler.is_compiling():
        rows = packed[start : start + (size - 1) * stride + length]
        return rows.unflatten(0, (size, -1)).transpose(1, 2) if stride == length else rows.unfold(0, length, stride).mT
    (_, heads, head_dim), (token, head, dim) = packed.shape, packed.stride()
    offset = packed.storage_offset() + start * token
    return packed.as_strided((size, heads, length, head_dim), (stride * token, head, token, dim), offset)


def _packed(batch: Tensor) -> Tensor:
    """Turns [size, heads, length, head_dim] into [tokens, heads, head_dim]."""
    (size, heads, length, head_dim), (sequence, head, token, dim) = batch.shape, batch.stride()
    if torch.compiler.is_compiling() or (size > 1 and sequence != length * token):
        return batch.transpose(1, 2).flatten(0, 1)
    return batch.as_strided((size * length, heads, head_dim), (token, head, dim))
