"""Keeps the negative prompts' K/V between the turns of a chat, for as long as the user keeps stock's cache."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from cfgcache.cache import NaiveCache, SlotCache
from cfgcache.context import Context
from cfgcache.facts import Fact

from ..common.changes import read_state
from ..common.digests import digest
from ..common.fallback import Unsupported, attempt
from ..common.modules import walk
from .request import Request

Kept = dict[tuple[int, ...], NaiveCache]  # by their tokens


class Negatives:
    def __init__(
        self, model: Any, context: Context, request: Request, store: MutableMapping[Any, Any], owner: Any
    ) -> None:
        """Takes up what the last turn kept. `owner` is the call's stock cache, or None if that ends with the call."""
        self._request = request
        self._store = store
        self._owner = owner
        self._state: bytes | None = None
        self._kept: Kept = {}
        if owner is None or request.negative.shape[1] < 2:
            return

        def read() -> bytes:
            if (state := read_state(walk([model]), model)).doubt:
                raise Unsupported(state.doubt)
            return digest(state.digest, context.options.kv_bits, model.device)

        self._state, reason = attempt(read, "memory ran out")
        if reason and request.past:
            context.state(Fact.NOTE, f"the negative prompt is computed in every turn: {reason}")
        state, kept = store.pop(owner, (None, {}))
        self._kept = kept if state == self._state else {}

    def find(self, tokens: Tensor) -> tuple[int, Any]:
        """Returns how many of these tokens begin a kept negative, and how to read a layer of it."""
        wanted = tokens.tolist() if self._kept else []
        best: tuple[int, Any] = 0, None
        for known, cache in self._kept.items():
            shared = next((n for n, (a, b) in enumerate(zip(known, wanted, strict=False)) if a != b), None)
            length = min(len(known), len(wanted)) if shared is None else shared
            best = max(best, (length, cache.read), key=lambda found: found[0])
        return best

    def keep(self, cache: SlotCache, replies: Tensor | None) -> None:
        """Keeps the negatives' K/V, and those of the `replies`, which a user may append to the next turn's negative."""
        self._kept = {}
        if self._state is not None:
            kept, reason = attempt(lambda: self._read(cache, replies), "memory ran out")
            self._store[self._owner] = self._state, {} if reason else kept

    def _read(self, cache: SlotCache, replies: Tensor | None) -> Kept:
        request = self._request
        kept = {}
        whole = request.negative if replies is None else torch.cat([request.negative.to(replies.device), replies], 1)
        for sequence, row in enumerate(whole.tolist(), request.rows):
            tokens = tuple(row[request.pads[sequence] :][: cache.lengths[sequence]])
            if tokens not in kept:
                own = kept[tokens] = NaiveCache(cache.layers)
                for layer in cache.layers:
                    own.append(layer, *(x[: len(tokens)] for x in cache.read(layer, sequence) or ()))
        return kept
