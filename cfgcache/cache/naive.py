"""Contiguous per-layer K/V for one or more guidance branches."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..attention import KVSource, Layout, attend, compute_dtype
from ..attention.layout import as_lengths
from ..attention.quantised import Rows, check_bits, dense, join, like, raw
from ..attention.varlen import as_masks, check_inputs, check_keywords, check_tensors
from .layers import Entries, Layers, as_range, no_such_layer, read_foreign


class NaiveCache:
    """Holds keys and values by layer, as [tokens, kv_heads, head_dim], like Bagel's and vLLM-Omni's class.

    A merged cache lays its branches end to end, with no padding:

        key_values_lens = [3, 0, 2]
        key_cache[layer] = a a a c c

    With `kv_bits`, entries are quantised as they come in, and `read` gives them back as tensors.
    """

    def __init__(self, num_layers: int | range, *, kv_bits: int | None = None) -> None:
        check_bits(kv_bits)
        empty = dict.fromkeys(as_range(num_layers))
        self._keys = Layers(empty, kv_bits)
        self._values = Layers(empty, kv_bits)
        self.key_values_lens: list[int] | None = None  # None: one branch
        self._planned: dict[torch.device, tuple[tuple[Any, ...], Layout]] = {}  # the last layout on each device

    @property
    def key_cache(self) -> dict[int, Any]:
        return self._keys

    @key_cache.setter
    def key_cache(self, entries: Entries) -> None:
        self._keys = Layers(entries, self.kv_bits)

    @property
    def value_cache(self) -> dict[int, Any]:
        return self._values

    @value_cache.setter
    def value_cache(self, entries: Entries) -> None:
        self._values = Layers(entries, self.kv_bits)

    @property
    def kv_bits(self) -> int | None:
        return self._keys.bits

    @property
    def layers(self) -> range:
        return range(first := min(self._keys, default=0), first + len(self._keys))

    @property
    def num_layers(self) -> int:
        return len(self._keys)

    @property
    def seq_lens(self) -> int:
        """Returns the number of tokens in all branches together."""
        return next((len(keys) for keys in self._keys.values() if keys is not None), 0)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._keys.values(), *self._values.values()) if tensor is not None)

    def __repr__(self) -> str:
        layers = self.layers if self.layers.start else self.num_layers
        return f"NaiveCache(num_layers={layers}, lengths={self._lengths(self.seq_lens)})"

    @classmethod
    def from_object(cls, obj: Any) -> "NaiveCache":
        """Convert anything with `key_cache` and `value_cache` lists or dicts, or a batch-1 transformers cache."""
        if isinstance(obj, NaiveCache):
            return obj
        return cls._of(*read_foreign(obj), getattr(obj, "key_values_lens", None))

    @classmethod
    def merge(cls, caches: Iterable[Any]) -> "NaiveCache":
        """Lay the caches' branches end to end in a new cache. Empty ones keep their place, with length 0."""
        branches = [cls.from_object(cache) for cache in caches]
        if not branches:
            raise ValueError("merge needs at least one cache")
        # An unused transformers cache has no layers yet, and fits with any number.
        leader = next((index for index, branch in enumerate(branches) if branch.num_layers), 0)
        layers = branches[leader].layers
        lengths = []
        for index, branch in enumerate(branches):
            if branch.num_layers not in (0, len(layers)):
                raise ValueError(f"branch {index} has {branch.num_layers} layers but branch {leader} has {len(layers)}")
            if branch.num_layers and branch.layers != layers:
                raise ValueError(f"branch {index} has the layers {branch.layers} but branch {leader} has {layers}")
            lengths += branch._checked_lengths(f"branch {index}")
        filled = {index: branch for index, branch in enumerate(branches) if branch.seq_lens}
        keys = {n: _join({index: branch._keys[n] for index, branch in filled.items()}, n) for n in layers}
        values = {n: _join({index: branch._values[n] for index, branch in filled.items()}, n) for n in layers}
        return cls._of(keys, values, lengths, next(iter(filled.values()), branches[leader]).kv_bits)

    def split(self) -> list["NaiveCache"]:
        """Return one cache for each branch."""
        lengths = self._checked_lengths("the cache")
        empty = dict.fromkeys(self._keys)
        branches = [self._of(empty, empty, None, self.kv_bits) for _ in lengths]
        for layer in self._keys if self.seq_lens else ():
            keys, values = (
                [None if part is None else like(held, part) for part in self.split_with_zeros(raw(held), lengths)]
                for held in self.stored(layer) or ()
            )
            for branch, key, value in zip(branches, keys, values, strict=True):
                branch._keys[layer], branch._values[layer] = key, value
        return branches

    @staticmethod
    def split_with_zeros(tensor: Tensor, lengths: Sequence[int]) -> list[Tensor | None]:
        """Return views of `tensor` along dim 0, with None for each length of 0."""
        sizes = as_lengths(lengths, "lengths")
        if sum(sizes) != len(tensor):
            raise ValueError(f"the lengths sum to {sum(sizes)}, but dim 0 of the tensor is {len(tensor)}")
        return [part if len(part) else None for part in tensor.split_with_sizes(sizes)]

    def to(self, *args: Any, **kwargs: Any) -> "NaiveCache":
        """Return a new cache with `Tensor.to` applied to every entry. `kv_bits=` changes how they are stored.

        A device hook, which moves all of a module's arguments, gets this cache itself. The module then fills the
        caller's cache, and each layer stays on the device that made it.
        """
        if not torch.compiler.is_compiling() and _is_called_by_a_device_hook():
            return self
        check_bits(bits := kwargs.pop("kv_bits", self.kv_bits))
        keys, values = (
            {layer: None if tensor is None else tensor.to(*args, **kwargs) for layer, tensor in entries.items()}
            for entries in (self._keys, self._values)
        )
        return self._of(keys, values, self.key_values_lens, bits)

    def read(self, layer: int) -> tuple[Tensor, Tensor] | None:
        """Return a layer's keys and values, or None while it is empty."""
        held = self.stored(layer)
        return held and (dense(held[0]), dense(held[1]))

    def stored(self, layer: int) -> tuple[Rows, Rows] | None:
        if layer not in self._keys:
            raise no_such_layer(layer, self.layers)
        keys, values = self._keys[layer], self._values[layer]
        if keys is None and values is None:
            return None
        if keys is None or values is None or keys.shape[0] != values.shape[0]:
            raise ValueError(f"layer {layer} has {_tokens(keys)} keys but {_tokens(values)} values")
        return keys, values

    def append(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Add tokens to one layer of a cache that is not merged."""
        if self.key_values_lens is not None:
            raise ValueError("cannot append to a merged cache: split() it, append, and merge again")
        check_tensors(k=k, v=v)
        if k.shape[:2] != v.shape[:2]:
            raise ValueError(f"k and v must be [tokens, kv_heads, head_dim], got {list(k.shape)} and {list(v.shape)}")
        if held := self.stored(layer):
            _check_fresh(held, k, v, layer)
        for index, (entries, fresh) in enumerate(((self._keys, k), (self._values, v))):
            # A copy even of the first tokens, since the caller may reuse its buffers.
            entries[layer] = join([*(held or ())[index : index + 1], entries.encode(fresh)])

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_lens: Sequence[int],
        *,
        causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        masks: Sequence[Tensor | None] | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """Attend each branch's fresh tokens over its cached prefix plus themselves. The cache is not changed.

        `q`, `k` and `v` hold `q_lens[i]` tokens for branch i, end to end. The keywords are `varlen_attention`'s.
        A branch's mask has a column for each of its cached keys, and then for each fresh one.
        """
        check_keywords(causal, window, scale, backend)
        check_tensors(q=q, k=k, v=v)
        held = self.stored(layer)
        tokens = len(held[0]) if held else 0
        prefix_lens = self._lengths(tokens)
        if sum(prefix_lens) != tokens:
            raise ValueError(f"layer {layer} has {tokens} tokens but key_values_lens is {prefix_lens}")
        fresh_lens = as_lengths(q_lens, "q_lens")
        request = (fresh_lens, prefix_lens, causal, window)
        planned = self._planned.get(q.device)
        if planned is None or planned[0] != request:
            layout = Layout(fresh_lens, fresh_lens, q.device, prefix_lens=prefix_lens, causal=causal, window=window)
            planned = self._planned[q.device] = (request, layout)
        check_inputs(q, k, v, planned[1])
        if held:
            _check_fresh(held, k, v, layer)
        masks = None if masks is None else as_masks(masks, planned[1])
        return attend(q, KVSource((k, v), self, layer), planned[1], scale=scale, masks=masks, backend=backend)

    @classmethod
    def _of(
        cls, keys: Entries, values: Entries, lengths: Sequence[int] | None, bits: int | None = None
    ) -> "NaiveCache":
        cache = cls(0)
        cache._keys, cache._values = Layers(keys, bits), Layers(values, bits)
        cache.key_values_lens = None if lengths is None else list(as_lengths(lengths, "key_values_lens"))
        return cache

    def _lengths(self, tokens: int) -> list[int]:
        return [tokens] if self.key_values_lens is None else list(self.key_values_lens)

    def _checked_lengths(self, owner: str) -> list[int]:
        lengths = self._lengths(self.seq_lens)
        for layer in self._keys:
            counts = _tokens(self._keys[layer]), _tokens(self._values.get(layer))
            if set(counts) != {sum(lengths)}:
                raise ValueError(
                    f"{owner} has lengths {lengths}, but its layer {layer} has {counts[0]} keys and {counts[1]} values"
                )
        return lengths


def _is_called_by_a_device_hook() -> bool:
    """Returns whether an offloading hook called `to`.

    accelerate's `send_to_device` calls it on whatever has one, and an argument has no other way to opt out.
    """
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "accelerate.utils.operations":
        frame = frame.f_back
    return frame.f_globals.get("__name__") in ("accelerate.hooks", "diffusers.hooks.group_offloading")


def _tokens(tensor: Rows | None) -> int:
    return 0 if tensor is None else len(tensor)


def _describe(tensor: Rows) -> str:
    bits = "" if isinstance(tensor, Tensor) else f", kv_bits {tensor.bits}"
    return f"{tensor.shape[1]} heads of dim {tensor.shape[2]}, dtype {tensor.dtype}, device {tensor.device}{bits}"


def _join(by_branch: dict[int, Rows | None], layer: int) -> Rows | None:
    parts = [(index, tensor) for index, tensor in by_branch.items() if tensor is not None]
    if not parts:
        return None
    leader = parts[0][0]
    expected = _describe(parts[0][1])
    for index, tensor in parts:
        if _describe(tensor) != expected:
            raise ValueError(
                f"layer {layer}: branch {index} has {_describe(tensor)}, but branch {leader} has {expected}"
            )
    return join([tensor for _, tensor in parts])


def _check_fresh(held: tuple[Rows, Rows], k: Tensor, v: Tensor, layer: int) -> None:
    for name, old, new in (("k", held[0], k), ("v", held[1], v)):
        if (old.shape[1:], compute_dtype(old), old.device) != (new.shape[1:], compute_dtype(new), new.device):
            raise ValueError(f"{name} has {_describe(new)}, but layer {layer} of the cache has {_describe(old)}")
