"""The per-layer dict inside a cache, and the reading of other libraries' caches."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..attention.quantised import Quantised, Rows, dense, like, quantise, raw

Entries = Mapping[int, Rows | None] | Iterable[Rows | None]


def as_range(num_layers: int | range) -> range:
    """Returns the layers' numbers. A stage of a pipeline-parallel model gives its own range."""
    if not isinstance(num_layers, range):
        if num_layers < 0:
            raise ValueError(f"num_layers must be greater than or equal to zero, got {num_layers}")
        return range(num_layers)
    if num_layers.step != 1 or num_layers.start < 0:
        raise ValueError(f"a range of layers must count up by 1 from 0 or more, got {num_layers}")
    return num_layers


def no_such_layer(layer: int, layers: range) -> IndexError:
    held = f"layers {layers.start} to {layers.stop - 1}" if layers.start else f"{len(layers)} layers"
    return IndexError(f"no layer {layer} in a cache of {held}")


class Layers(dict[int, Any]):
    """Holds tensors by layer number. A slice of a bigger tensor is copied on entry, so that the rest can be freed."""

    bits: int | None = None  # entries are quantised to this

    def __init__(self, entries: Entries = (), bits: int | None = None) -> None:
        self.bits = bits
        self.update(entries if isinstance(entries, Mapping) else enumerate(entries))

    def __setitem__(self, layer: int, tensor: Rows | None) -> None:
        if tensor is not None:
            if not isinstance(tensor, Quantised) and (not isinstance(tensor, Tensor) or tensor.ndim != 3):
                got = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
                raise ValueError(f"layer {layer} must be None or a [tokens, kv_heads, head_dim] tensor, got {got}")
            tensor = self.encode(tensor)
            if torch.compiler.is_compiling() or raw(tensor).untyped_storage().nbytes() > tensor.nbytes:
                tensor = like(tensor, raw(tensor).clone(memory_format=torch.contiguous_format))
        super().__setitem__(layer, tensor)

    def __reduce__(self) -> Any:
        """Pickles through the constructor, since a dict's own way would set the entries before `bits`."""
        return type(self), (dict(self), self.bits)

    def encode(self, rows: Rows) -> Rows:
        if getattr(rows, "bits", None) == self.bits:
            return rows
        return quantise(dense(rows), self.bits) if self.bits else dense(rows)

    def update(self, entries: Any) -> None:
        for layer, tensor in dict(entries).items():
            self[layer] = tensor


def read_foreign(obj: Any) -> tuple[Layers, Layers]:
    """Returns the keys and values of a Bagel-style or transformers cache."""
    if hasattr(obj, "key_cache") and hasattr(obj, "value_cache"):
        keys, values = (
            dict(entries) if isinstance(entries, Mapping) else dict(enumerate(entries))
            for entries in (obj.key_cache, obj.value_cache)
        )
        if len(keys) != len(values):
            raise ValueError(f"key_cache has {len(keys)} layers but value_cache has {len(values)}")
        if not keys.keys() == values.keys() == set(range(len(keys))):
            raise ValueError(f"layers must be numbered from 0, got keys {list(keys)} and values {list(values)}")
        return Layers([_packed(keys[n]) for n in sorted(keys)]), Layers([_packed(values[n]) for n in sorted(keys)])
    if hasattr(obj, "layers") and hasattr(obj, "get_seq_length"):
        pairs = [_read_transformers_layer(layer, index) for index, layer in enumerate(obj.layers)]
        return Layers([key for key, _ in pairs]), Layers([value for _, value in pairs])
    raise TypeError(f"expected an object with key_cache and value_cache, or a transformers cache, got {type(obj)}")


def _read_transformers_layer(layer: Any, index: int) -> tuple[Tensor | None, Tensor | None]:
    if not hasattr(layer, "keys"):
        raise ValueError(f"layer {index} ({type(layer).__name__}) holds no keys and values")
    length = int(layer.get_seq_length())
    if not length:
        return None, None
    if layer.keys.ndim != 4 or layer.keys.shape[2] < length:
        raise ValueError(f"layer {index} ({type(layer).__name__}) does not hold all of its {length} tokens as tensors")
    # A static cache has spare slots at the end.
    return _packed(layer.keys[:, :, :length]), _packed(layer.values[:, :, :length])


def _packed(tensor: Any) -> Any:
    """Turns [1, heads, tokens, head_dim] into [tokens, heads, head_dim]. It copies, since the owner may write to it."""
    if not isinstance(tensor, Tensor) or tensor.ndim != 4:
        return tensor
    if len(tensor) != 1:
        raise ValueError(f"a batched cache must have batch size 1, got {len(tensor)}")
    return tensor[0].transpose(0, 1).clone(memory_format=torch.contiguous_format)
