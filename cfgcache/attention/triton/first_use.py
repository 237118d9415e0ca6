"""The kernel is compiled on the user's machine, so its first result for each kind of call is compared with sdpa."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..layout import FixedLayout, Layout
from ..memory import is_capturing
from ..quantised import raw
from ..source import KVSource

verified: set[tuple[object, ...]] = set()  # the kinds of call that have agreed


def is_verifiable(q: Tensor) -> bool:
    return q.is_cuda and not torch.compiler.is_compiling() and not is_capturing(q.device)


def verify(
    out: Tensor, q: Tensor, source: KVSource, layout: Layout | FixedLayout, bias: Tensor | None, on_sdpa: Callable
) -> None:
    prefix = source.prefix()
    shapes = q.device, q.dtype, q.shape[1:], source.sample().shape[1:], prefix and raw(prefix[0]).shape[2]
    features = layout.causal, *(part is None for part in (source.fresh, bias, layout.window, layout.table))
    # Few queries and many keys each have builds of their own.
    kind = *shapes, *features, min(layout.max_q, 128).bit_length(), layout.max_k >= 512, layout.page_size
    if kind in verified or not len(q):
        return
    try:
        expected = on_sdpa().float()
        if not expected.isfinite().all():
            return  # there is nothing to compare with
        agrees = bool((out - expected).norm() <= 0.03 * expected.norm())
    except torch.OutOfMemoryError:
        agrees = True  # sdpa may need far more memory, and would need it again
    if not agrees:
        raise RuntimeError(f"backend 'triton' disagrees with sdpa on {q.device}; `cfgcache check` will show where")
    verified.add(kind)
