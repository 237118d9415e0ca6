"""Attention over packed, variable-length sequences: the only door to a kernel."""

from .dispatch import attend, bias_is_cheap, check_backend, check_serves, compute_dtype
from .layout import Layout
from .placement import Placement
from .source import KVSource
from .varlen import check_inputs, varlen_attention

__all__ = [
    "KVSource",
    "Layout",
    "Placement",
    "attend",
    "bias_is_cheap",
    "check_backend",
    "check_inputs",
    "check_serves",
    "compute_dtype",
    "varlen_attention",
]
