"""Picks the back end for a call."""

import warnings

import torch
from torch import Tensor

from ..report import FallbackWarning
from . import fused, sdpa
from .layout import Layout
from .source import KVSource

BACKENDS = ("auto", "sdpa", "fused")
FUSED_DEVICES = {"cuda"}  # where "auto" considers the fused kernel

_warned: set[str] = set()


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKENDS))}, got {backend!r}")


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which attention takes this tensor: autocast's, if that is on."""
    kind = tensor.device.type
    if tensor.dtype != torch.float64 and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def bias_is_cheap(backend: str, like: Tensor) -> bool:
    """Whether a `key_bias` can be had, for tensors like this one, without leaving the fast kernels."""
    return backend != "fused" and sdpa.takes_fp32_bias(like.device, compute_dtype(like))


def attend(
    q: Tensor,
    source: KVSource,
    layout: Layout,
    *,
    scale: float | None = None,
    key_bias: Tensor | None = None,
    backend: str = "auto",
    tally: dict[str, int] | None = None,
) -> Tensor:
    """The long form of `varlen_attention`. It trusts its inputs, and counts its calls by back end in `tally`."""
    dtype = compute_dtype(q)
    q, sample = q.to(dtype), source.sample()
    name = _choose(backend, q, sample, layout, key_bias)
    if tally is not None:
        tally[name] = tally.get(name, 0) + 1
    groups = layout.groups_in_place if name == "sdpa" and key_bias is None and sample.dtype == dtype else None
    k, v = source.packed(layout, in_place=groups is not None)
    if not k.dtype == v.dtype == dtype:
        k, v = k.to(dtype), v.to(dtype)
    if name == "fused":
        return fused.attend(q, k, v, layout, scale)
    return sdpa.attend(q, k, v, layout, scale, key_bias, groups)


def _choose(backend: str, q: Tensor, v: Tensor, layout: Layout, key_bias: Tensor | None) -> str:
    if backend == "fused":
        if reason := fused.refusal(q, v, key_bias) or fused.fault(q.device):
            raise ValueError(f"backend 'fused' cannot serve this call: {reason}")
        return "fused"
    if backend == "sdpa" or q.device.type not in FUSED_DEVICES or not layout.ragged or fused.refusal(q, v, key_bias):
        return "sdpa"
    if layout.groups_in_place is not None and len(layout.groups_in_place) <= 2:
        return "sdpa"  # a call for each branch, with no copy of the cache
    fault = fused.fault(q.device)
    if fault and fault not in _warned:
        _warned.add(fault)
        warnings.warn(f"cfgcache is using sdpa in place of the fused kernel: {fault}", FallbackWarning, stacklevel=2)
    return "sdpa" if fault else "fused"
