"""Per-layer K/V storage."""

from .naive import NaiveCache

__all__ = ["NaiveCache"]
