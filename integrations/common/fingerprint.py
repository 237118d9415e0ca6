"""Digests for what outlives a call. Where one cannot tell two things apart, it raises `Unsupported`."""

import functools
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfgcache.patching import unpatched

from . import modules, offload
from .fallback import Unsupported

PLAIN = type(None), bool, int, float, str, bytes, slice, range, Enum, PurePath, np.generic, torch.dtype, torch.device
LIBRARIES = "diffusers", "transformers", "accelerate", "kernels"
QUANTISED_BY = "quant_state", "quant_type", "SCB"
ROW_BYTES = 4096  # of a weight whose own rows are tiny or huge, or do not split into 64-bit words
MAX_WHOLE_BYTES = 2**16  # of a vector or a row that is hashed
MAX_DEPTH = 8  # of the objects that a module's settings hold
# What a forward leaves on its module, and the next does not read.
SCRATCH = re.compile(r"\w+\.rope_deltas|OmniGenSuScaledRotaryEmbedding\.inv_freq")


def digest(*values: Any) -> bytes:
    """Of every bit, so that one user of a shared cache cannot make an input pass for another's."""
    hasher, pending = hashlib.sha256(), list(values)
    for value in pending:
        if isinstance(value, Tensor) and not value.is_meta:
            hasher.update(repr((value.shape, value.dtype, value.device)).encode())
            hasher.update(_bytes(value).cpu().numpy().data)
        elif isinstance(value, (Mapping, list, tuple)):
            hasher.update(f"{isinstance(value, Mapping)} {len(value)},".encode())
            pending += value.items() if isinstance(value, Mapping) else value
        elif isinstance(value, PLAIN):
            hasher.update(f"{value!r},".encode())
        else:
            raise Unsupported(f"it is given a {type(value).__name__}")
    return hasher.digest()


def autocast_state() -> list[Any]:
    return [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda", "mps")]


def model_digest(roots: Iterable[nn.Module], whole: nn.Module, hooked: Iterable[nn.Module]) -> bytes:
    """Of the code, settings and weights of some parts of a model.

    It reads every weight, since no count shows a write through `.data`, such as a textual inversion's.
    `hooked` has every module of `whole` that may be offloaded.
    """
    if any(map(modules.is_users_hook, modules.hooks_on(None))):
        raise Unsupported("a hook is on every module")
    reader = _Reader(offload.weights_on_disk(hooked))
    decoder = getattr(whole, "decoder", None) if hasattr(whole, "encode") else None  # an autoencoder's encoding is kept
    named = (each for root in roots for each in root.named_modules({decoder} if decoder else None))
    described = [reader.module(name, module) for name, module in named]
    return digest(repr(described), [torch.cat(parts).cpu() for _, parts in sorted(reader.samples.items())])


class _Reader:
    def __init__(self, on_disk: dict[int, Any]) -> None:
        self._on_disk = on_disk
        self.samples: dict[tuple[str, str], list[Tensor]] = defaultdict(list)  # by dtype and device
        self._seen: dict[int, tuple[int, Any]] = {}  # objects, which are held so that no identity is used twice
        self._known: set[type] = set()

    def module(self, name: str, module: nn.Module) -> Any:
        kind, self._name = type(module), name or type(module).__name__
        if kind not in self._known and not _is_library_class(kind, "forward"):
            raise Unsupported(f"{self._name} has a forward from outside diffusers and transformers")
        if kind.__module__.startswith("torch.ao."):
            raise Unsupported(f"{self._name} has packed weights, which cfgcache cannot read")
        self._known.add(kind)
        if modules.customised([(name, module)]):
            if what := modules.foreign_forward(module):
                raise Unsupported(f"{self._name} {what}")
            if any(map(modules.is_users_hook, modules.hooks_on(module))):
                raise Unsupported(f"{self._name} has a hook")
        described = []
        for key, value in (*modules.settings(module), *offload.weights(module)):
            if callable(value) and callable(getattr(kind, key, None)):  # offloading's methods, and our own patches
                self._describe(None if key in ("forward", "extra_repr") else value, 0)
            elif not SCRATCH.fullmatch(f"{kind.__name__}.{key}"):
                described.append((key, self._describe(value, 0)))
        return name, kind, described

    def _describe(self, value: Any, depth: int) -> Any:
        if isinstance(value, float):
            return f"{value:.9g}"  # diffusers scales and unscales LoRA layers in each call
        if isinstance(value, PLAIN):
            return value
        if isinstance(value := unpatched(value), Tensor):
            return self._weight(value)
        if depth > MAX_DEPTH:
            raise Unsupported(f"{self._name} has settings that cfgcache cannot read")
        if isinstance(value, (list, tuple, np.ndarray)):
            return [self._describe(item, depth + 1) for item in value]
        if isinstance(value, (set, frozenset)):
            return sorted(map(repr, value))
        if isinstance(value, Mapping):
            return [(key, self._describe(item, depth + 1)) for key, item in list(value.items())]
        if isinstance(value, (type, nn.Module)):
            return value if isinstance(value, type) else type(value)
        if isinstance(value, functools.partial):
            return self._describe((value.func, value.args, value.keywords), depth + 1)
        if hasattr(value, "__qualname__"):
            if hasattr(value, "__code__") and not modules.is_library_code(value, *LIBRARIES):
                raise Unsupported(f"{self._name} holds the function {value.__qualname__}")
            return value.__qualname__
        if callable(value) and not _is_library_class(type(value), "__call__"):
            raise Unsupported(f"{self._name} holds a {type(value).__name__}")
        if id(value) in self._seen:  # every layer holds the model's config
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return type(value), self._describe(vars(value), depth + 1) if hasattr(value, "__dict__") else repr(value)

    def _weight(self, weight: Tensor) -> Any:
        """A vector is hashed whole. A matrix gives its first row, and the sum of each row's bits as integers."""
        if id(weight) in self._on_disk:
            return self._on_disk[id(weight)]
        if inner := modules.inner_tensors(weight):
            return type(weight), list(map(self._weight, inner))
        is_quantised = type(weight) not in (Tensor, nn.Parameter)  # bitsandbytes keeps its scales as attributes
        if not weight.is_meta and weight.numel():
            for sample in _samples(weight.detach().as_subclass(Tensor) if is_quantised else weight.detach()):
                self.samples[str(sample.dtype), str(sample.device)].append(sample)
        scales = [self._describe(getattr(weight, name, None), 1) for name in QUANTISED_BY] if is_quantised else None
        return weight.shape, weight.dtype, scales


def _samples(weight: Tensor) -> list[Tensor]:
    if weight.ndim < 2 and weight.nbytes <= MAX_WHOLE_BYTES:
        return [weight if weight.ndim else weight[None]]
    flat, width = _bytes(weight), weight.nbytes // weight.shape[0]
    width = ROW_BYTES if width % 8 or not 64 <= width <= MAX_WHOLE_BYTES else width
    whole = weight.nbytes - weight.nbytes % width
    if not whole:
        return [flat]
    words = (flat.clone() if flat.storage_offset() % 8 else flat)[:whole].view(torch.int64).view(-1, width // 8)
    return [words.sum(1), words[0].clone(), *([flat[whole:]] if whole < weight.nbytes else [])]


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _is_library_class(kind: type, method: str) -> bool:
    return modules.is_library_name(kind.__module__, *LIBRARIES) and not modules.is_patched(kind, method, *LIBRARIES)
