"""One call's use of the prompt cache: its keys, its counts in the report, and giving way when memory runs out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from cfgcache.attention.quantised import Rows, dense, raw
from cfgcache.cache.prompts import PromptCache
from cfgcache.context import Context
from cfgcache.facts import Fact

from ...common.changes import Parts, States, read_state
from ...common.digests import digest, gathered
from ...common.fallback import Unsupported, attempt

Entries = dict[bytes, tuple[Any, list[Rows]]]  # each value, with all that it holds


class PromptCacheScope:
    def __init__(self, context: Context, states: States) -> None:
        self._context = context
        self.states = states
        self._salt = context.options.cache_salt
        self.cache: PromptCache | None = context.options.prompt_cache  # None once memory has run out
        self._glances: dict[Parts, bytes] = {}  # as of their last keys

    @property
    def keeps_kv(self) -> bool:
        return self.cache is not None and not self.cache.is_for_fixed_models

    def keys(self, what: str, parts: Parts, model: nn.Module, shared: Any, each: Iterable[Any]) -> list[bytes]:
        """Returns a key for each value from which these parts of a model make `what`, or nothing if in doubt."""

        def make() -> list[bytes]:
            common = digest(self._state(parts, model), shared)
            return [digest(common, values) for values in each]

        keys, reason = attempt(make, "its key does not fit in memory")
        if reason:
            self.skip(what, reason)
        return keys or []

    def skip(self, what: str, reason: str) -> None:
        self._context.report.prompt_cache_misses += 1
        self._context.state(Fact.NOTE, f"the prompt cache does not keep {what}: {reason}")

    def get(self, keys: Sequence[bytes]) -> list[Any]:
        return [self.cache and self.cache.get(self._salt, key) for key in keys]

    def count(self, found: Sequence[Any]) -> None:
        misses = sum(entry is None for entry in found)
        self._context.report.prompt_cache_misses += misses
        self._context.report.prompt_cache_hits += len(found) - misses

    def put(self, what: str, parts: Parts, model: nn.Module, nbytes: int, make: Callable[[], Entries]) -> None:
        """Stores the entries that `make` copies, of `nbytes` in all, if they fit and the model has not changed."""
        if not (cache := self.cache):
            return
        if nbytes > cache.capacity:
            advice = f"it takes {nbytes:,} bytes, and prompt_cache is {cache.capacity:,}"
            return self._context.state(Fact.NOTE, f"the prompt cache does not keep {what}: {advice}")
        if self._glances[parts] != read_state(parts, model, glance=True).digest:  # another thread's LoRA scale, say
            return

        def store() -> None:
            for key, (value, held) in make().items():
                if _are_finite(held):
                    cache.put(self._salt, key, value, _storage_bytes(held))
                else:  # the fault may pass, and stock would recover in its next call
                    self._context.state(Fact.NOTE, f"the prompt cache does not keep {what}: it holds NaN or infinity")

        if attempt(store, "out of memory")[1]:
            self.give_way()

    def give_way(self) -> bool:
        """Empties the cache, and leaves it alone for the rest of the call. Returns whether it was still in use."""
        cache, self.cache = self.cache, None
        if cache:
            cache.clear()
            self._context.state(Fact.NOTE, "memory ran out, so the prompt cache was emptied")
        return cache is not None

    def _state(self, parts: Parts, model: nn.Module) -> Any:
        # A glance shows what diffusers itself does in mid-call, such as scaling a LoRA.
        glance = read_state(parts, model, glance=True).digest
        if self._glances.get(parts, glance) != glance:
            self.states.forget()
        self._glances[parts] = glance
        if not self.keeps_kv:  # the models are fixed
            return id(parts[0]), glance
        state = self.states.get(parts, model)
        if state.doubt:
            raise Unsupported(state.doubt)
        return state.digest


def _are_finite(held: list[Rows]) -> bool:
    """Returns whether every value is finite. This waits for the device."""
    values = (dense(rows) for rows in held if rows.dtype.is_floating_point and not raw(rows).is_meta)
    return all(flags.all() for flags in gathered([torch.isfinite(each).all()[None] for each in values]))


def _storage_bytes(held: list[Rows]) -> int:
    """Returns the bytes that these tensors keep alive, so that a view counts as its whole storage."""
    storages = [raw(rows).untyped_storage() for rows in held]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
