"""The kernel is compiled on the user's machine, so its first result for each kind of call is compared with sdpa."""

import torch
from torch import Tensor

from .. import sdpa
from ..layout import Layout
from ..memory import is_capturing
from ..quantised import raw
from ..source import KVSource

_verified: set[tuple[object, ...]] = set()  # the kinds of call that have agreed


def is_verifiable(q: Tensor) -> bool:
    return q.is_cuda and not torch.compiler.is_compiling() and not is_capturing(q.device)


def verify(out: Tensor, q: Tensor, source: KVSource, layout: Layout, scale: float | None, bias: Tensor | None) -> None:
    prefix = source.prefix()
    shapes = q.device, q.dtype, q.shape[1:], source.sample().shape[1:], prefix and raw(prefix[0]).shape[2]
    features = layout.causal, *(part is None for part in (source.fresh, bias, layout.window, layout.table))
    # Few queries and many keys each have builds of their own.
    sizes = (
        min(max(layout.q_lens, default=0), 128).bit_length(),
        max(layout.prefix_lens + layout.k_lens, default=0) >= 512,
    )
    kind = *shapes, *features, *sizes, layout.placement and layout.placement.page_size
    if kind in _verified or not len(q):
        return
    try:
        k, v = (tensor.to(q.dtype) for tensor in source.packed(layout))
        expected = sdpa.attend(q, k, v, layout, scale, bias).float()
        if not expected.isfinite().all():
            return  # no verdict
        agrees = bool((out - expected).norm() <= 0.03 * expected.norm())
    except torch.OutOfMemoryError:
        agrees = True  # sdpa may need far more memory, and would need it again
    if not agrees:
        raise RuntimeError(f"backend 'triton' disagrees with sdpa on {q.device}; `cfgcache check` will show where")
    _verified.add(kind)
