"""Attention over packed, variable-length sequences: the only door to a kernel."""

from .dispatch import attend, bias_is_cheap, check_backend, compute_dtype
from .layout import FixedLayout, Layout
from .placement import Placement
from .source import KVSource
from .varlen import check_inputs, check_keywords, check_tensors, varlen_attention

__all__ = [
    "FixedLayout",
    "KVSource",
    "Layout",
    "Placement",
    "attend",
    "bias_is_cheap",
    "check_backend",
    "check_inputs",
    "check_keywords",
    "check_tensors",
    "compute_dtype",
    "varlen_attention",
]
