"""What outlives a call: encodings and K/V, by a digest of all that made them."""

import threading
from typing import Any

from ..attention.layout import as_count

LEAST_BYTES = 1024  # that an entry counts for, so that empty ones cannot pile up

Salt = str | None  # a call shares entries only with those that have the same one


class PromptCache:
    """Drops the least recently used entry first. Threads share it, and nobody writes to an entry.

    One that `is_for_fixed_models` serves a tool, which knows that no weight changes. It keeps only encodings.
    """

    def __init__(self, capacity: int, is_for_fixed_models: bool = False) -> None:
        from cachetools import LRUCache  # `import cfgcache` needs only torch

        self.capacity = capacity
        self.is_for_fixed_models = is_for_fixed_models
        self._entries: LRUCache[tuple[Salt, bytes], tuple[Any, int]] = LRUCache(capacity, lambda entry: entry[1])
        self._lock = threading.Lock()

    @classmethod
    def of_size(cls, size: Any) -> "PromptCache | None":
        """Returns the cache that `enable`'s keyword asks for, or None."""
        if size is None or isinstance(size, cls):
            return size
        if isinstance(size, str):
            from accelerate.utils import convert_file_size_to_int

            try:
                size = convert_file_size_to_int(size.strip())
            except (ValueError, OverflowError):
                raise ValueError(f'prompt_cache must be a size such as "1GB" or "512MiB", got {size!r}') from None
        return cls(capacity) if (capacity := as_count(size, "prompt_cache")) else None

    def nbytes(self, salt: Salt) -> int:
        """Returns the bytes held under one salt. The total would tell one user how long the others' prompts are."""
        from cachetools import Cache

        with self._lock:  # `Cache` reads an entry without counting that as a use
            return sum(Cache.__getitem__(self._entries, key)[1] for key in self._entries if key[0] == salt)

    def get(self, salt: Salt, key: bytes) -> Any:
        with self._lock:
            return self._entries.get((salt, key), (None, 0))[0]

    def put(self, salt: Salt, key: bytes, value: Any, nbytes: int) -> None:
        with self._lock:
            if (nbytes := max(nbytes, LEAST_BYTES)) <= self.capacity:
                self._entries[salt, key] = value, nbytes

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def close(self) -> None:
        """Empties it for good, even if calls are still under way."""
        self.capacity = 0
        self.clear()
