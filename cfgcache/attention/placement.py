"""Where cached keys lie when a cache is not packed end to end."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Placement(NamedTuple):
    """Key t of sequence i is at place `starts[i] + t`.

    With no `pages` a place is a row of the cache's tensors. Otherwise it counts along the pages `pages[i]`.
    """

    starts: Sequence[int]
    pages: Sequence[Sequence[int]] | None = None
    page_size: int = 0

    def skipping(self, counts: Sequence[int]) -> "Placement":
        return self._replace(starts=[start + count for start, count in zip(self.starts, counts, strict=True)])

    def table(self) -> Tensor:
        """Returns the pages as int32 [sequences, most pages], on the host."""
        pages = self.pages or []
        width = max(map(len, pages), default=0)
        rows = [[*row, *[0] * (width - len(row))] for row in pages]
        return torch.tensor(rows, dtype=torch.int32, device="cpu").view(len(pages), width)

    def rows(self, lengths: Sequence[int]) -> Tensor:
        """Returns the rows of each sequence's first `lengths[i]` keys, end to end, on the host."""
        counts, starts = (torch.tensor(values, dtype=torch.long, device="cpu") for values in (lengths, self.starts))
        owner = torch.repeat_interleave(counts)
        places = torch.arange(len(owner), device="cpu") + (starts + counts - counts.cumsum(0))[owner]
        if self.pages is None:
            return places
        return self.table()[owner, places // self.page_size].long() * self.page_size + places % self.page_size
