"""Pages of slots, handed out from a free list and shared until written."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch

from ..attention.layout import as_count
from ..attention.placement import Placement
from .pool import Pool
from .slots import CacheFullError, SlotCache


class PagedCache(SlotCache):
    """Holds any number of sequences in `num_pages` pages. A copy shares its source's pages until it writes.

        block_tables = {0: [0, 1], 1: [0, 2]}        s s s s | a a . . | b . . .

    A `dtype` or `device` left out is that of each layer's first keys, and the layer is allocated when they come.
    """

    def __init__(
        self,
        num_layers: int | range,
        kv_heads: int,
        head_dim: int,
        num_pages: int,
        page_size: int = 16,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        kv_bits: int | None = None,
    ) -> None:
        self.num_pages = as_count(num_pages, "num_pages")
        self.page_size = as_count(page_size, "page_size", 1)
        super().__init__(Pool(num_layers, kv_heads, head_dim, num_pages * page_size, dtype, device, kv_bits))
        self._free = list(reversed(range(num_pages)))
        self._owners: Counter[int] = Counter()
        self._tables: dict[int, list[int]] = {}

    @classmethod
    def bytes_needed(
        cls,
        num_layers: int | range,
        kv_heads: int,
        head_dim: int,
        num_pages: int,
        page_size: int = 16,
        *,
        dtype: torch.dtype,
        kv_bits: int | None = None,
    ) -> int:
        """Return the `nbytes` of a cache made with these arguments."""
        slots = as_count(num_pages, "num_pages") * as_count(page_size, "page_size", 1)
        return slots * cls.bytes_per_token(num_layers, kv_heads, head_dim, dtype, kv_bits)

    @property
    def block_tables(self) -> dict[int, list[int]]:
        """Return each allocated sequence's pages, in order."""
        return {sequence: list(self._tables[sequence]) for sequence in self._lengths}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def usage(self) -> float:
        return (self.num_pages - self.free_pages) / max(1, self.num_pages)

    def grow(self, tokens: int) -> None:
        added = len(self._lengths) * (self._pages(as_count(tokens, "tokens")) + 1)
        kept = torch.arange(self.pool.slots, device="cpu")
        self.pool.resize((self.num_pages + added) * self.page_size, kept, kept)
        self._free[:0] = reversed(range(self.num_pages, self.num_pages + added))
        self.num_pages += added

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _open(self, sequence: int) -> None:
        self._tables[sequence] = []

    def _reserve(self, lengths: Mapping[int, int]) -> None:
        # A sequence that writes to a shared, half-filled page gets a copy of it. The page's last holder keeps it.
        leavers = []
        left = Counter[int]()
        for sequence, length in lengths.items():
            if length > self._lengths[sequence] and self._lengths[sequence] % self.page_size:
                page = self._tables[sequence][-1]
                if self._owners[page] - left[page] > 1:
                    left[page] += 1
                    leavers.append(sequence)
        missing = {sequence: self._pages(length) - len(self._tables[sequence]) for sequence, length in lengths.items()}
        if (needed := len(leavers) + sum(missing.values())) > len(self._free):
            raise CacheFullError(f"{needed} more pages are needed, but {len(self._free)} of {self.num_pages} are free")

        if leavers:
            shared = [self._tables[sequence][-1] for sequence in leavers]
            own = self._free[: -len(leavers) - 1 : -1]  # the ones that `_take` is about to give
            self.pool.copy(self._slots(shared), self._slots(own))
            for sequence in leavers:
                self._tables[sequence][-1] = self._take()
            self._drop(shared)
        for sequence, count in missing.items():
            self._tables[sequence] += [self._take() for _ in range(count)]

    def _release(self, sequence: int, length: int) -> None:
        table = self._tables[sequence]
        kept = self._pages(length)
        self._drop(table[kept:])
        del table[kept:]

    def _copy(self, sources: Mapping[int, int]) -> None:
        tables = {target: list(self._tables[source]) for target, source in sources.items()}
        for table in tables.values():
            self._owners.update(table)
        for target in tables:
            self._drop(self._tables[target])
        self._tables.update(tables)

    def _place(self, sequences: Sequence[int]) -> Placement:
        return Placement([0] * len(sequences), [self._tables[sequence] for sequence in sequences], self.page_size)

    def _slots(self, pages: Sequence[int]) -> torch.Tensor:
        return Placement([page * self.page_size for page in pages]).rows([self.page_size] * len(pages))

    def _take(self) -> int:
        page = self._free.pop()
        self._owners[page] = 1
        return page

    def _drop(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._owners[page] -= 1
            if not self._owners[page]:
                self._free.append(page)
