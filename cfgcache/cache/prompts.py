"""What outlives a call: encodings and K/V, by a digest of all that made them."""

import threading
from collections import OrderedDict
from typing import Any

from ..attention.layout import as_count

LEAST_BYTES = 1024  # that an entry counts for, so that empty ones cannot pile up


class PromptCache:
    """Least recently used first out. Threads share it, and nobody writes to an entry."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.nbytes = capacity, 0
        self._entries: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    @classmethod
    def of_size(cls, size: Any) -> "PromptCache | None":
        """From `enable`'s keyword."""
        if size is None or isinstance(size, cls):
            return size
        if isinstance(size, str):
            from accelerate.utils import convert_file_size_to_int

            try:
                size = convert_file_size_to_int(size.strip())
            except (ValueError, OverflowError):
                raise ValueError(f'prompt_cache must be a size such as "1GB" or "512MiB", got {size!r}') from None
        return cls(capacity) if (capacity := as_count(size, "prompt_cache")) else None

    def get(self, key: bytes) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: bytes, value: Any, nbytes: int) -> None:
        nbytes = max(nbytes, LEAST_BYTES)
        with self._lock:
            if nbytes > self.capacity or key in self._entries:
                return
            while self.nbytes + nbytes > self.capacity:
                self.nbytes -= self._entries.popitem(last=False)[1][1]
            self._entries[key] = value, nbytes
            self.nbytes += nbytes

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.nbytes = 0

    def close(self) -> None:
        """Empty it for good, even if calls are still under way."""
        self.capacity = 0
        self.clear()
