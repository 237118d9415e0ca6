"""Keys or values in 8 or 4 bits. A value is `code * scale + offset`, with a scale and an offset for each group.

One head of one token is a row of int32 words: the codes, lowest bits first, and then a word for each group.

    head_dim 72, 8 bits        18 words of codes | dims 0 to 31 | dims 32 to 71

A group's word holds its scale in the high half and its offset in the low half, both as bfloat16, which unlike
float16 has the range of any input. Tokens do not depend on each other, so rows can be cut, joined and gathered.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32  # dims; the last group takes the remainder too, so that no group costs more than a bit a value
_HIGH_HALF = -0x10000


def check_bits(bits: int | None) -> None:
    if bits is not None and (type(bits) is not int or bits not in (8, 4)):
        raise ValueError(f"kv_bits must be 8, 4 or None, got {bits!r}")


def code_words(head_dim: int, bits: int) -> int:
    return -(-head_dim * bits // 32)


def row_words(head_dim: int, bits: int) -> int:
    return code_words(head_dim, bits) + max(1, head_dim // GROUP)


@dataclass(frozen=True, eq=False)
class Quantised:
    """Stands for a [tokens, kv_heads, head_dim] tensor of `dtype`."""

    words: Tensor
    bits: int
    head_dim: int
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.words.shape[:2], self.head_dim))

    @property
    def device(self) -> torch.device:
        return self.words.device

    @property
    def nbytes(self) -> int:
        return self.words.nbytes

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, rows: slice | Tensor) -> "Quantised":
        return Quantised(self.words[rows], self.bits, self.head_dim, self.dtype)

    def to(self, *args: Any, **kwargs: Any) -> "Quantised":
        like = self.words.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        return replace(self, words=self.words.to(like.device), dtype=like.dtype)

    def dequantise(self) -> Tensor:
        count = code_words(self.head_dim, self.bits)
        codes, groups = self.words[..., :count].view(torch.uint8), self.words[..., count:]
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        scale, offset = (_per_dim(half, self.head_dim) for half in (groups & _HIGH_HALF, groups << 16))
        return offset.addcmul_(codes[..., : self.head_dim], scale).to(self.dtype)


Rows = Tensor | Quantised


def quantise(values: Tensor, bits: int) -> Quantised:
    """Returns the values in `bits` bits each. None moves by more than half of its group's scale."""
    head_dim = values.shape[-1]
    wide = values.detach().float()
    if values.dtype == torch.float16:  # rounding outwards must not pass 65,504
        wide = torch.where(wide.isfinite(), wide.clamp(-64000, 64000), wide)
    whole = max(0, head_dim // GROUP - 1)
    parts = wide[..., : whole * GROUP].unflatten(-1, (whole, GROUP)), wide[..., None, whole * GROUP :]
    low, high = (torch.cat([end(part, -1) for part in parts], -1) for end in (torch.amin, torch.amax))
    # Rounded outwards on their bits, which `torch.compile` cannot skip as it may a cast.
    offset = (low.view(torch.int32) + (low < 0).int() * 0xFFFF) & _HIGH_HALF
    scale = (((high - offset.view(torch.float32)) / (2**bits - 1)).view(torch.int32) + 0xFFFF) & _HIGH_HALF
    steps = (wide - _per_dim(offset, head_dim)) / _per_dim(scale, head_dim)
    codes = steps.nan_to_num(0).round().clamp(0, 2**bits - 1).to(torch.uint8)
    codes = F.pad(codes, (0, -head_dim % (32 // bits)))
    if bits == 4:
        codes = codes[..., ::2] | (codes[..., 1::2] << 4)
    words = torch.cat([codes.contiguous().view(torch.int32), scale | ((offset >> 16) & 0xFFFF)], -1)
    return Quantised(words, bits, head_dim, values.dtype)


def dense(rows: Rows) -> Tensor:
    return rows.dequantise() if isinstance(rows, Quantised) else rows


def raw(rows: Rows) -> Tensor:
    return rows.words if isinstance(rows, Quantised) else rows


def like(model: Rows, tensor: Tensor) -> Rows:
    """Wraps a tensor in the form that `model` has, which undoes `raw`."""
    return replace(model, words=tensor) if isinstance(model, Quantised) else tensor


def join(parts: Sequence[Rows]) -> Rows:
    return like(parts[0], torch.cat([raw(part) for part in parts]))


def _per_dim(bits: Tensor, head_dim: int) -> Tensor:
    """Spreads one float32 for each group, given as its bits, over that group's dims."""
    owners = (torch.arange(head_dim, device=bits.device) // GROUP).clamp(max=bits.shape[-1] - 1)
    return bits.view(torch.float32).index_select(-1, owners)
