"""Per-layer K/V storage."""

from .naive import NaiveCache
from .paged import PagedCache
from .slots import CacheFullError, SlotCache
from .static import StaticCache

__all__ = ["CacheFullError", "NaiveCache", "PagedCache", "SlotCache", "StaticCache"]
