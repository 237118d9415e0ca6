"""From packed rows to tokens: which rows to score, the CFG mix, and the greedy pick.

A sequence that ends in n draft tokens has a window of n + 1 rows. Each of the first n gives the target for the draft
token after it, and the last gives the bonus token.

    tokens    p p p d d | p p          offsets = [0, 5, 7], draft_lens = [2, 0]
    windows       t t b |   b
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .attention.layout import as_lengths
from .attention.memory import upload

__all__ = ["Picks", "greedy", "guide", "row_indices", "select_rows"]

Ints = Sequence[int] | Tensor


class Picks(NamedTuple):
    target: Tensor  # one token for each draft token, end to end
    bonus: Tensor  # one for each sequence; with no drafts, its next token


def row_indices(offsets: Ints | None = None, *, draft_lens: Ints | None = None, last_only: bool = False) -> list[int]:
    """Return the rows of each sequence's window, or with `last_only` just its last. With no drafts it has one row.

    Sequence i is rows `offsets[i]` to `offsets[i + 1]`. With no `offsets` the rows are the windows, end to end.
    """
    windows = None if draft_lens is None else [count + 1 for count in as_lengths(draft_lens, "draft_lens")]
    if offsets is None and windows is None:
        raise ValueError("give offsets, draft_lens or both")
    bounds = list(accumulate(windows or (), initial=0) if offsets is None else as_lengths(offsets, "offsets"))
    if bounds[:1] != [0] or bounds != sorted(bounds):
        raise ValueError(f"offsets must start at 0 and never fall, got {bounds}")
    if windows is None:
        windows = [1] * (len(bounds) - 1)
    if len(windows) != len(bounds) - 1:
        raise ValueError(f"offsets has {len(bounds) - 1} sequences but draft_lens has {len(windows)}")
    rows: list[int] = []
    for index, ((start, stop), window) in enumerate(zip(pairwise(bounds), windows, strict=True)):
        if stop - start < window:
            raise ValueError(f"sequence {index} has {stop - start} rows but its window needs {window}")
        rows += range(stop - (1 if last_only else window), stop)
    return rows


def select_rows(
    packed: Tensor,
    offsets: Ints | None = None,
    *,
    indices: Ints | None = None,
    draft_lens: Ints | None = None,
    last_only: bool = False,
) -> Tensor:
    """Return the rows of a [tokens, ...] tensor that `row_indices` names, or those at `indices`."""
    if indices is None:
        rows = row_indices(offsets, draft_lens=draft_lens, last_only=last_only)
        if (covered := rows[-1] + 1 if rows else 0) != len(packed):
            raise ValueError(f"the sequences have {covered} rows but the tensor has {len(packed)}")
    elif offsets is not None or draft_lens is not None or last_only:
        raise ValueError("indices name the rows alone: leave out offsets, draft_lens and last_only")
    else:
        rows = list(as_lengths(indices, "indices"))
        if rows and max(rows) >= len(packed):
            raise ValueError(f"indices name row {max(rows)} but the tensor has {len(packed)} rows")
    return packed[upload(rows, packed.device)]


def guide(conditional: Tensor, negative: Tensor, scale: float) -> Tensor:
    """Mix two branches' [..., vocabulary] logits as transformers does, each normalised in its own dtype.

    A token that both rule out stays at minus infinity.
    """
    if conditional.shape != negative.shape:
        raise ValueError(f"conditional logits are {list(conditional.shape)} but the negative {list(negative.shape)}")
    conditional, negative = conditional.log_softmax(-1), negative.log_softmax(-1)
    ruled_out = conditional.isneginf() & negative.isneginf()
    return (scale * (conditional - negative) + negative).masked_fill(ruled_out, -torch.inf)


def greedy(scores: Tensor, draft_lens: Ints | None = None) -> Picks:
    """Pick the best token in each row of [rows, vocabulary] scores, which are the sequences' windows, end to end."""
    if scores.ndim != 2:
        raise ValueError(f"scores must have 2 dimensions, [rows, vocabulary], got {scores.ndim}")
    tokens = scores.argmax(-1)
    draft_lens = [0] * len(tokens) if draft_lens is None else draft_lens
    bonus = select_rows(tokens, draft_lens=draft_lens, last_only=True)
    last = set(row_indices(draft_lens=draft_lens, last_only=True))
    return Picks(select_rows(tokens, indices=[row for row in range(len(tokens)) if row not in last]), bonus)
