"""The tensors under a static or paged cache: one row, or slot, for each token."""

from itertools import chain

import torch
from torch import Tensor

from ..attention.layout import as_count


class Pool:
    """Per layer, [slots, kv_heads, head_dim] keys and values. A slot that was never written holds zeros."""

    def __init__(
        self,
        num_layers: int,
        kv_heads: int,
        head_dim: int,
        slots: int,
        dtype: torch.dtype | None,
        device: torch.device | str | None,
    ) -> None:
        self.shape = as_count(kv_heads, "kv_heads", 1), as_count(head_dim, "head_dim", 1)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
        self.slots, self.dtype, self.device = slots, dtype, device
        self.layers: list[tuple[Tensor, Tensor] | None] = [None] * as_count(num_layers, "num_layers")
        if dtype is not None and device is not None:
            self.layers = [self._allocate(dtype, device, slots) for _ in self.layers]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def read(self, layer: int) -> tuple[Tensor, Tensor] | None:
        if not 0 <= layer < len(self.layers):
            raise IndexError(f"no layer {layer} in a cache of {len(self.layers)} layers")
        return self.layers[layer]

    def write(self, layer: int, rows: Tensor, k: Tensor, v: Tensor) -> None:
        if not k.shape == v.shape == (len(rows), *self.shape):
            raise ValueError(f"k and v must be {[len(rows), *self.shape]}, got {list(k.shape)} and {list(v.shape)}")
        held = self.read(layer) or self._allocate(self.dtype or k.dtype, self.device or k.device, self.slots)
        if not k.device == v.device == held[0].device:
            raise ValueError(f"k and v are on {k.device} and {v.device}, but layer {layer} is on {held[0].device}")
        if self.layers[layer] is None:
            self.layers[layer] = held
        for tensor, fresh in zip(held, (k, v), strict=True):
            tensor[rows] = fresh.detach().to(tensor.dtype)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """In every layer. All the sources are read before any target is written."""
        for tensor in self._tensors() if len(sources) else ():
            sources, targets = (rows.to(tensor.device, non_blocking=True) for rows in (sources, targets))
            tensor[targets] = tensor[sources]

    def clear(self, start: int, stop: int) -> None:
        for tensor in self._tensors() if start < stop else ():
            tensor[start:stop].zero_()

    def resize(self, slots: int, sources: Tensor, targets: Tensor) -> None:
        """Move to new tensors. If memory runs out, nothing has changed."""
        layers = [old and self._allocate(old[0].dtype, old[0].device, slots) for old in self.layers]
        for target, source in zip(chain(*filter(None, layers)), self._tensors(), strict=True):
            target[targets.to(target.device)] = source[sources.to(source.device)]
        self.slots, self.layers = slots, layers

    def _tensors(self) -> list[Tensor]:
        return [tensor for pair in self.layers for tensor in pair or ()]

    def _allocate(self, dtype: torch.dtype, device: torch.device | str, slots: int) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):  # an inference tensor could not be written outside that mode
            keys = torch.zeros(slots, *self.shape, dtype=dtype, device=device)
            return keys, torch.zeros_like(keys)
