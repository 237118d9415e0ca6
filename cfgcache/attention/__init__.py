"""Attention over packed, variable-length sequences."""

from .dispatch import attend, bias_is_cheap, check_backend, compute_dtype
from .layout import Layout
from .source import KVSource
from .varlen import varlen_attention

__all__ = ["KVSource", "Layout", "attend", "bias_is_cheap", "check_backend", "compute_dtype", "varlen_attention"]
