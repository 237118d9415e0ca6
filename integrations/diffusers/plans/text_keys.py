"""Picks the slots of a padded prompt that cross-attention has to look at."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...common.fallback import Unsupported
from ..passes.batching import TEXT
from ..passes.branches import DenoiserCall

MASK_BIAS = -10000.0  # what stock adds to a masked key's score


class TextKeys(NamedTuple):
    text: Tensor  # [batch, longest, width], each row's kept tokens first
    lengths: list[int]
    bias: Tensor | None  # fp32 [kept tokens]
    masked: int  # slots dropped
    folded: int  # slots merged into an identical neighbour


def padding_mask(call: DenoiserCall) -> Tensor | None:
    """Returns a [batch, slots] mask that is false where packing has padded a branch's text, or None if it has not."""
    lengths = [part.arguments[TEXT].shape[1] for part in call.parts for _ in range(part.rows)]
    if len(set(lengths)) < 2:
        return None
    return torch.arange(max(lengths), device="cpu") < torch.tensor(lengths, device="cpu")[:, None]


def select_keys(text: Tensor, mask: Tensor | None, may_bias: bool) -> TextKeys:
    """Drops masked tokens and folds runs of identical ones: n equal keys act as one with log(n) added to its score.

    Without `may_bias`, only a row that is one token throughout is folded, since there the bias cancels.
    """
    if mask is not None and (mask.shape != text.shape[:2] or not ((mask == 0) | (mask == 1)).all()):
        raise Unsupported("the text mask is not a [batch, tokens] array of 0 and 1")
    if not text.isfinite().all():
        raise Unsupported("the text embeddings hold NaN or infinity")
    keeps = torch.ones(text.shape[:2], dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
    rows = []
    biases = []
    masked = 0
    folded = 0
    for tokens, keep in zip(text, keeps, strict=True):
        hidden = not keep.any()  # stock's bias is finite, so a fully masked row attends to everything
        if not hidden and not keep.all():
            masked += int((~keep).sum())
            tokens = tokens[keep]
        differs = (tokens[1:] != tokens[:-1]).any(1).cpu()
        starts = torch.cat([differs.new_ones(1), differs]).nonzero()[:, 0]
        bias = torch.zeros(len(tokens), dtype=torch.float32, device="cpu")
        if len(starts) == 1 or (may_bias and not hidden):
            counts = starts.diff(append=starts.new_tensor([len(tokens)]))
            folded += len(tokens) - len(starts)
            tokens = tokens[starts]
            bias = counts.float().log() if len(starts) > 1 else bias[:1]
        elif hidden and may_bias:
            bias += MASK_BIAS  # cancels, except that it rounds the scores to 1e-3, which shows in fp32
        rows.append(tokens)
        biases.append(bias)
    key_bias = torch.cat(biases)
    return TextKeys(
        pad_sequence(rows, batch_first=True),
        [len(row) for row in rows],
        key_bias.to(text.device) if key_bias.any() else None,
        masked,
        folded,
    )
