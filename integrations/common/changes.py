"""Answers "did the model change?" for all that is kept: K/V, modulation, encodings and a budget's history.

It goes by value, since no count shows a write through `.data` or in inference mode.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cfgcache.patching import unpatched

from . import modules, offload
from .digests import LITERAL, checksum, digest, gathered
from .fallback import as_unsupported

LIBRARIES = "diffusers", "transformers", "accelerate", "kernels"
QUANTISED_BY = "quant_state", "quant_type", "SCB"
SAMPLES = 8  # of each weight, in a glance
MAX_DEPTH = 8  # of the objects that a module's settings hold
# What a forward leaves on its module, where that follows from its inputs or its config.
SCRATCH = re.compile(r"\w+\.rope_deltas|OmniGenSuScaledRotaryEmbedding\.inv_freq|ZImage\w+\.rope_embedder")

Parts = tuple[nn.Module, ...]  # each counts without its children


class State(NamedTuple):
    digest: bytes
    doubt: str | None  # what might change the result while the digest stays, such as a user's hook


def read_state(
    parts: Iterable[nn.Module], model: nn.Module, glance: bool = False, hooked: Parts | None = None
) -> State:
    """Returns a digest of the code, settings and weights of some parts of a model, and of autocast.

    A `glance` reads a few values of each weight, and the adapters' switches. It sees a LoRA or a scaled weight at a
    cost that does not grow with the model's width, and may miss a write through `.data` to a few values.
    `hooked` has the model's modules that may be offloaded, if they are known.
    """
    with as_unsupported(f"cfgcache cannot inspect this {type(model).__name__}"):
        reader = _Reader(offload.weights_on_disk(modules.walk([model]) if hooked is None else hooked), glance, glance)
        described = list(map(reader.glance if glance else reader.module, parts))
        values = gathered(reader.weights) if glance else checksum(reader.weights)
        return State(digest(repr((described, autocasts())), values), reader.doubt)


def fingerprint(model: nn.Module) -> bytes:
    """Returns a glance at a whole model, with such settings as FreeU's, that is the same in every process."""
    with as_unsupported(f"cfgcache cannot inspect this {type(model).__name__}"):
        found = modules.walk([model])
        reader = _Reader(offload.weights_on_disk(found), is_sampling=True, counts_edits=False)
        described = list(filter(None, map(reader.glance, found)))
        described += [item for module in found for item in modules.settings(module) if isinstance(item[1], float)]
        return digest(repr(described), gathered(reader.weights))


def autocasts() -> list[torch.dtype | bool]:
    return [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda", "mps")]


class States:
    """Remembers the states that one call has read.

    Each holds until `forget`, which is for when the user's code has run.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[Parts, bool], State] = {}

    def get(self, parts: Parts, model: nn.Module, glance: bool = False, hooked: Parts | None = None) -> State:
        if (state := self._known.get((parts, glance))) is None:
            state = self._known[parts, glance] = read_state(parts, model, glance, hooked)
        return state

    def forget(self) -> None:
        self._known = {}


class _Reader:
    def __init__(self, on_disk: dict[int, Any], is_sampling: bool, counts_edits: bool) -> None:
        self._on_disk = on_disk
        self._is_sampling = is_sampling
        self._counts_edits = counts_edits
        self.weights: list[Tensor] = []
        self.doubt = "a hook is on every module" if modules.has_users_hook(None) else None
        self._seen: dict[int, tuple[int, Any]] = {}  # objects, which are held so that no identity is used twice
        self._known: set[type] = set()
        self._name = ""

    def glance(self, module: nn.Module) -> Any:
        weights = offload.weights(module, buffers=False)
        return [self._describe(value, 0) for _, value in (*modules.switches(module), *weights)]

    def module(self, module: nn.Module) -> Any:
        kind = type(module)
        self._name = f"its {type(module).__name__}"
        if kind not in self._known:
            self._known.add(kind)
            if not _is_library_class(kind, "forward"):
                self._doubt("has a forward from outside diffusers and transformers")
            if kind.__module__.startswith("torch.ao."):
                self._doubt("has packed weights, which cfgcache cannot read")
        if modules.customised([module]):
            self._doubt(modules.foreign_forward(module) or ("has a hook" if modules.has_users_hook(module) else None))
        described = []
        for key, value in (*modules.settings(module), *offload.weights(module)):
            if _is_scratch(kind.__name__, key):
                continue
            if type(value) in (int, bool, str, type(None)):  # a short cut for most settings
                described.append((key, value))
            elif callable(value) and callable(getattr(kind, key, None)):  # offloading's methods, and our own patches
                self._describe(None if key in ("forward", "extra_repr") else value, 0)
            else:
                described.append((key, self._describe(value, 0)))
        return kind, modules.child_names(module), described

    def _doubt(self, what: str | None) -> None:
        self.doubt = self.doubt or (what and f"{self._name} {what}")

    def _describe(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            return self._weight(value)
        if isinstance(value, float):
            return f"{value:.9g}"  # diffusers scales and unscales LoRA layers in each call
        if isinstance(value := unpatched(value), LITERAL):
            return value
        if depth > MAX_DEPTH:
            return self._doubt("has settings that cfgcache cannot read")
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
                self._doubt(f"holds the function {value.__qualname__}")
            return value.__qualname__
        if callable(value) and not _is_library_class(type(value), "__call__"):
            self._doubt(f"holds a {type(value).__name__}")
            return type(value)
        if id(value) in self._seen:  # every layer holds the model's config
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return type(value), self._describe(vars(value), depth + 1) if hasattr(value, "__dict__") else repr(value)

    def _weight(self, weight: Tensor) -> Any:
        if id(weight) in self._on_disk:
            return self._on_disk[id(weight)]
        described: list[Any] = [*weight.shape, weight.dtype, self._counts_edits and modules.edit_count(weight)]
        if type(weight) not in (Tensor, nn.Parameter):
            if inner := modules.inner_tensors(weight):
                return type(weight), list(map(self._weight, inner))
            # bitsandbytes keeps its scales as attributes.
            described += [self._describe(getattr(weight, name, None), 1) for name in QUANTISED_BY]
            weight = weight.detach().as_subclass(Tensor)
        if not weight.is_meta and (size := weight.numel()):
            count = min(size, SAMPLES)
            stride = (size - 1) // max(count - 1, 1)  # the samples reach from the first value to the last
            self.weights.append(weight.as_strided((count,), (stride,)) if self._is_sampling else weight)
        return described


@functools.lru_cache(maxsize=4096)
def _is_scratch(kind: str, key: str) -> bool:
    return bool(SCRATCH.fullmatch(f"{kind}.{key}"))


def _is_library_class(kind: type, method: str) -> bool:
    return modules.is_library_name(kind.__module__, *LIBRARIES) and not modules.is_patched(kind, method, *LIBRARIES)
