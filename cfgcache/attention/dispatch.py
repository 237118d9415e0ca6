"""Picks the backend for a call."""

import functools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ..report import FallbackWarning
from . import fused, sdpa, triton
from .layout import FixedLayout, Layout
from .quantised import Rows, raw
from .source import KVSource
from .triton import first_use

BACKENDS = ("auto", "sdpa", "fused", "triton")
FUSED_DEVICES = {"cuda"}  # where "auto" considers the fused kernel
# From this length on, a launch for each branch costs nothing, and SDPA may have a faster kernel than the varlen call.
LONG_BRANCH = 2048
LEAST_SCALE = torch.finfo(torch.float32).tiny

warned_faults: set[str] = set()


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, got {backend!r}")


def compute_dtype(tensor: Rows) -> torch.dtype:
    """Returns the dtype in which attention takes this tensor: autocast's, if that is on."""
    # Reading `device.type` is slow, so the usual devices are asked for by name.
    kind = "cpu" if (held := raw(tensor)).is_cpu else "cuda" if held.is_cuda else held.device.type
    # torch 2.11 cannot trace `is_autocast_available`.
    has_autocast = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    if tensor.dtype != torch.float64 and has_autocast and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def bias_is_cheap(backend: str, like: Tensor) -> bool:
    """Returns whether tensors like this one can take a `key_bias` without leaving the fast kernels."""
    return backend == "triton" or (backend != "fused" and sdpa.takes_fp32_bias(like.device, compute_dtype(like)))


def attend(
    q: Tensor,
    source: KVSource,
    layout: Layout | FixedLayout,
    *,
    scale: float | None = None,
    key_bias: Tensor | None = None,
    masks: Sequence[Tensor | None] | None = None,
    backend: str = "auto",
    tally: dict[str, int] | None = None,
) -> Tensor:
    """Computes attention over a planned layout. It trusts its inputs, and counts its calls by backend in `tally`."""
    dtype = compute_dtype(q)
    if q.dtype != dtype:
        q = q.to(dtype)
    if scale is not None and scale < LEAST_SCALE:  # kernels hide keys with -inf before they scale
        q, scale = (-q, -scale) if -scale >= LEAST_SCALE else (q * scale, 1.0)
    name = _choose(backend, q, source, layout, key_bias, masks is not None)
    if tally is not None:
        tally[name] = tally.get(name, 0) + 1
    if name == "triton":
        out = triton.attend(q, source, layout, scale, key_bias)
        if first_use.is_verifiable(q):
            on_sdpa = functools.partial(attend, q, source, layout, scale=scale, key_bias=key_bias, backend="sdpa")
            first_use.verify(out, q, source, layout, key_bias, on_sdpa)
        return out
    if isinstance(layout, FixedLayout):
        return sdpa.attend_fixed(q, source.prefix() or (), layout, scale)
    groups = layout.groups_in_place
    # Reading in place would convert the spare slots too.
    if groups is not None and (name != "sdpa" or key_bias is not None or raw(source.sample()).dtype != dtype):
        groups = None
    k, v = source.packed(layout, groups is not None)
    if not k.dtype == v.dtype == dtype:
        k, v = k.to(dtype), v.to(dtype)
    if name == "fused":
        return fused.attend(q, k, v, layout, scale)
    return sdpa.attend(q, k, v, layout, scale, key_bias, groups, masks)


def why_unsupported(backend: str, q: Tensor, source: KVSource, key_bias: Tensor | None, masked: bool) -> str | None:
    """Returns why a backend does not serve such a call, or None."""
    if backend in ("auto", "sdpa"):
        return None
    if masked:
        return "it takes no masks"
    return (triton if backend == "triton" else fused).why_unsupported(q, source, key_bias)


def _choose(
    backend: str, q: Tensor, source: KVSource, layout: Layout | FixedLayout, key_bias: Tensor | None, masked: bool
) -> str:
    if backend == "sdpa" or (isinstance(layout, FixedLayout) and backend != "triton"):
        return "sdpa"
    if backend != "auto":
        reason = why_unsupported(backend, q, source, key_bias, masked)
        if reason := reason or (fused.fault(q.device) if backend == "fused" else None):
            raise ValueError(f"backend {backend!r} cannot serve this call: {reason}; backend='auto' serves every call")
        return backend
    assert isinstance(layout, Layout)
    if not layout.ragged or q.device.type not in FUSED_DEVICES or why_unsupported("fused", q, source, key_bias, masked):
        return "sdpa"
    if layout.groups_in_place is not None and len(layout.groups_in_place) <= 2:
        return "sdpa"  # a call for each branch, with no copy of the cache
    if not layout.causal and all(min(group.q_len, group.k_len) >= LONG_BRANCH for group in layout.groups):
        return "sdpa"
    fault = fused.fault(q.device)
    if fault and fault not in warned_faults:
        warned_faults.add(fault)
        warnings.warn(f"cfgcache is using sdpa in place of the fused kernel: {fault}", FallbackWarning, stacklevel=2)
    return "sdpa" if fault else "fused"
