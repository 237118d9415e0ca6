"""One call's use of the prompt cache: its keys, its counts in the report, and giving way when memory runs out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn

from cfgcache.cache.prompts import PromptCache
from cfgcache.context import Context

from ..common.fallback import as_unsupported, attempt
from ..common.fingerprint import autocast_state, digest, model_digest
from ..common.modules import diffusers_hooks
from . import internals

Models = tuple[nn.Module, ...]


class PromptCacheScope:
    def __init__(self, context: Context, is_stock: bool) -> None:
        """`is_stock`: only diffusers' code has run so far, so nothing has written to weights unseen."""
        self._context, self.is_stock = context, is_stock
        self.cache: PromptCache | None = context.options.prompt_cache  # None once memory has run out
        self._digests: dict[Models, tuple[list[Any], bytes, Models]] = {}  # marks, digest and the hooked modules

    def keys(self, what: str, models: Models, shared: Any, each: Iterable[Any], whole: nn.Module) -> list[bytes]:
        """A key for each of some values, from which these parts of `whole` make `what`. Empty if in doubt."""

        def make() -> list[bytes]:
            with as_unsupported("cfgcache cannot inspect it"):
                common = digest(self._state(models, whole), autocast_state(), shared)
                return [digest(common, values) for values in each]

        keys, reason = attempt(make, "its key does not fit in memory")
        if reason:
            self.skip(what, reason)
        return keys or []

    def skip(self, what: str, reason: str) -> None:
        self._context.report.prompt_cache_misses += 1
        self._context.explain(f"the prompt cache does not keep {what}: {reason}")

    def get(self, keys: Sequence[bytes]) -> list[Any]:
        return [self.cache and self.cache.get(key) for key in keys]

    def count(self, found: Sequence[Any]) -> None:
        misses = sum(entry is None for entry in found)
        self._context.report.prompt_cache_misses += misses
        self._context.report.prompt_cache_hits += len(found) - misses

    def put(self, what: str, models: Models, nbytes: int, make: Callable[[], dict[bytes, tuple[Any, int]]]) -> None:
        """`make` copies entries of `nbytes` in all, and gives each with its size."""
        if not (cache := self.cache):
            return
        if nbytes > cache.capacity:
            advice = f"it takes {nbytes:,} bytes, and prompt_cache is {cache.capacity:,}"
            return self._context.explain(f"the prompt cache does not keep {what}: {advice}")
        marks, _, hooked = self._digests[models]
        if marks != list(internals.weight_marks(models, hooked)):  # another thread's LoRA scale, say
            return
        entries, reason = attempt(make, "out of memory")
        if reason:
            self.give_way()
        for key, (value, size) in (entries or {}).items():
            cache.put(key, value, size)

    def give_way(self) -> bool:
        """Empty the cache, and leave it alone for the rest of the call. Returns whether that is news."""
        cache, self.cache = self.cache, None
        if cache:
            cache.clear()
            self._context.explain("memory ran out, so the prompt cache was emptied")
        return cache is not None

    def _state(self, models: Models, whole: nn.Module) -> bytes:
        if self.is_stock and models in self._digests:
            marks, state, hooked = self._digests[models]
            if marks == list(internals.weight_marks(models, hooked)):
                return state
        hooked = tuple(filter(diffusers_hooks, whole.modules()))
        marks, state = list(internals.weight_marks(models, hooked)), model_digest(models, whole, hooked)
        self._digests[models] = marks, state, hooked
        return state
