"""Picks the back end for a call."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ..report import FallbackWarning
from . import fused, sdpa, triton
from .layout import Layout
from .quantised import Rows, raw
from .source import KVSource
from .triton import first_use

BACKENDS = ("auto", "sdpa", "fused", "triton")
FUSED_DEVICES = {"cuda"}  # where "auto" considers the fused kernel
# From this length on, a launch for each branch costs nothing, and SDPA may have a faster kernel than the varlen call.
LONG_BRANCH = 2048

_warned: set[str] = set()


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, got {backend!r}")


def compute_dtype(tensor: Rows) -> torch.dtype:
    """The dtype in which attention takes this tensor: autocast's, if that is on."""
    kind = tensor.device.type
    has_autocast = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)  # torch 2.11 cannot trace that
    if tensor.dtype != torch.float64 and has_autocast and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def bias_is_cheap(backend: str, like: Tensor) -> bool:
    """Whether a `key_bias` can be had, for tensors like this one, without leaving the fast kernels."""
    return backend == "triton" or (backend != "fused" and sdpa.takes_fp32_bias(like.device, compute_dtype(like)))


def attend(
    q: Tensor,
    source: KVSource,
    layout: Layout,
    *,
    scale: float | None = None,
    key_bias: Tensor | None = None,
    masks: Sequence[Tensor | None] | None = None,
    backend: str = "auto",
    tally: dict[str, int] | None = None,
) -> Tensor:
    """The long form of `varlen_attention`. It trusts its inputs, and counts its calls by back end in `tally`."""
    dtype = compute_dtype(q)
    q = q.to(dtype)
    name = _choose(backend, q, source, layout, key_bias, masks is not None)
    if tally is not None:
        tally[name] = tally.get(name, 0) + 1
    if name == "triton":
        out = triton.attend(q, source, layout, scale, key_bias)
        if first_use.is_verifiable(q):
            first_use.verify(out, q, source, layout, scale, key_bias)
        return out
    sample = source.sample()
    # Reading in place would convert the spare slots too.
    in_place = name == "sdpa" and key_bias is None and raw(sample).dtype == dtype
    groups = layout.groups_in_place if in_place else None
    k, v = source.packed(layout, in_place=groups is not None)
    if not k.dtype == v.dtype == dtype:
        k, v = k.to(dtype), v.to(dtype)
    if name == "fused":
        return fused.attend(q, k, v, layout, scale)
    return sdpa.attend(q, k, v, layout, scale, key_bias, groups, masks)


def refusal(backend: str, q: Tensor, source: KVSource, key_bias: Tensor | None, masked: bool) -> str | None:
    """Why a back end does not serve such a call, or None."""
    if backend in ("auto", "sdpa"):
        return None
    if masked:
        return "it takes no masks"
    if backend == "triton":
        return triton.refusal(q, source, key_bias)
    return fused.refusal(q, source.sample(), key_bias)


def check_serves(
    backend: str, q: Tensor, source: KVSource, key_bias: Tensor | None = None, masked: bool = False
) -> None:
    if reason := refusal(backend, q, source, key_bias, masked) or (backend == "fused" and fused.fault(q.device)):
        raise ValueError(f"backend {backend!r} cannot serve this call: {reason}")


def _choose(backend: str, q: Tensor, source: KVSource, layout: Layout, key_bias: Tensor | None, masked: bool) -> str:
    if backend != "auto":
        check_serves(backend, q, source, key_bias, masked)
        return backend
    if masked or q.device.type not in FUSED_DEVICES or not layout.ragged or fused.refusal(q, source.sample(), key_bias):
        return "sdpa"
    if layout.groups_in_place is not None and len(layout.groups_in_place) <= 2:
        return "sdpa"  # a call for each branch, with no copy of the cache
    if not layout.causal and all(min(group.q_len, group.k_len) >= LONG_BRANCH for group in layout.groups):
        return "sdpa"
    fault = fused.fault(q.device)
    if fault and fault not in _warned:
        _warned.add(fault)
        warnings.warn(f"cfgcache is using sdpa in place of the fused kernel: {fault}", FallbackWarning, stacklevel=2)
    return "sdpa" if fault else "fused"
