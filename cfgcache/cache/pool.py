"""The tensors under a static or paged cache: one row, or slot, for each token."""

import functools
from itertools import chain

import torch
from torch import Tensor

from ..attention.layout import as_count
from ..attention.memory import upload
from ..attention.quantised import Quantised, Rows, check_bits, quantise, row_words
from .layers import as_range, no_such_layer


class Pool:
    """Holds each layer's [slots, kv_heads, head_dim] keys and values, or their words. Unwritten slots hold zeros."""

    def __init__(
        self,
        num_layers: int | range,
        kv_heads: int,
        head_dim: int,
        slots: int,
        dtype: torch.dtype | None,
        device: torch.device | str | None,
        bits: int | None,
    ) -> None:
        check_bits(bits)
        self.shape = as_count(kv_heads, "kv_heads", 1), as_count(head_dim, "head_dim", 1)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
        self.slots = slots
        self.dtype = dtype
        self.device = device
        self.bits = bits
        self.revision = 0  # counts the cache's changes, so that a step knows when its slots are no longer its own
        self.numbers = as_range(num_layers)
        self.layers: list[tuple[Tensor, Tensor] | None] = [None] * len(self.numbers)
        if dtype is not None and device is not None:
            self.layers = [self._allocate(dtype, device, slots) for _ in self.layers]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def stored(self, layer: int) -> tuple[Rows, Rows] | None:
        if not self.numbers.start <= layer < self.numbers.stop:
            raise no_such_layer(layer, self.numbers)
        held = self.layers[layer - self.numbers.start]
        if held is None or self.bits is None or self.dtype is None:
            return held
        keys, values = (Quantised(words, self.bits, self.shape[1], self.dtype) for words in held)
        return keys, values

    def write(self, layer: int, rows: Tensor, k: Tensor, v: Tensor) -> None:
        if not k.shape == v.shape == (len(rows), *self.shape):
            raise ValueError(f"k and v must be {[len(rows), *self.shape]}, got {list(k.shape)} and {list(v.shape)}")
        fresh = self.stored(layer) is None
        index = layer - self.numbers.start
        held = self.layers[index] or self._allocate(self.dtype or k.dtype, self.device or k.device, self.slots)
        if not k.device == v.device == held[0].device:
            raise ValueError(f"k and v are on {k.device} and {v.device}, but layer {layer} is on {held[0].device}")
        if fresh:
            self.layers[index] = held
            if self.bits and self.dtype is None:
                self.dtype = k.dtype  # quantised words do not record it
        for tensor, new in zip(held, (k, v), strict=True):
            tensor[rows] = quantise(new, self.bits).words if self.bits else new.detach().to(tensor.dtype)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """Copies slots in every layer. All the sources are read before any target is written."""
        rows_on = functools.cache(lambda device: (upload(sources, device), upload(targets, device)))
        for tensor in self._tensors() if len(sources) else ():
            here, there = rows_on(tensor.device)
            tensor[there] = tensor[here]

    def clear(self, start: int, stop: int) -> None:
        for tensor in self._tensors() if start < stop else ():
            tensor[start:stop].zero_()

    def resize(self, slots: int, sources: Tensor, targets: Tensor) -> None:
        """Moves the rows at `sources` to `targets` in new tensors. If memory runs out, nothing has changed."""
        layers = [old and self._allocate(old[0].dtype, old[0].device, slots) for old in self.layers]
        for target, source in zip(chain(*filter(None, layers)), self._tensors(), strict=True):
            target[targets.to(target.device)] = source[sources.to(source.device)]
        self.slots = slots
        self.layers = layers

    def _tensors(self) -> list[Tensor]:
        return [tensor for pair in self.layers for tensor in pair or ()]

    def _allocate(self, dtype: torch.dtype, device: torch.device | str, slots: int) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):  # an inference tensor could not be written outside that mode
            heads, width = self.shape
            if self.bits:
                width = row_words(width, self.bits)
                dtype = torch.int32
            keys = torch.zeros(slots, heads, width, dtype=dtype, device=device)
            return keys, torch.zeros_like(keys)
