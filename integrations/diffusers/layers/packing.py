"""Runs the branches that a pipeline calls one by one in a single forward, which reads each weight once."""

from dataclasses import replace
from typing import Any

from cfgcache.context import Context

from ...common.fallback import Unsupported, as_unsupported
from ...common.trees import copied, nbytes
from .. import internals
from ..batching import Arguments, repeat_rows, take_rows
from ..branches import Branch, DenoiserCall, Forward, Lookahead
from .kv_cache import KVCache
from .layer import Layer

# The most image tokens in one call for which pack="auto" packs.
UNDERFILLED_TOKENS = 2048  # about 720 px; a larger call fills a GPU by itself
SLOW_WEIGHT_TOKENS = 16384  # 2048 px; beyond that, fetching the weights is a small part of a pass


class Packing(Layer):
    """For one denoiser."""

    out_of_memory = "together they do not fit in memory"
    needs = (KVCache,)  # its plan hides the padding

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._has_slow_weights: bool | None = None
        self.release()

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        if not self._pays(call):
            return forward(call)
        calls, results = self._lookahead.expect(call), self._lookahead.results
        if len(calls) == 1 and call.branch not in results:
            return forward(call)
        call.spec.check_plannable()
        if call.spec.why_not_plain:
            raise Unsupported(call.spec.why_not_plain)
        if len(calls) == 1:
            self.report.passes_packed += 1
            return results.pop(call.branch)

        output, rows = forward(self._pack(calls)), call.rows
        for place, part in enumerate(calls):
            own = take_rows(output, rows * len(calls), slice(place * rows, (place + 1) * rows), call.listed)
            results[part.branch] = copied(own)  # a view would keep the other rows alive
        self.context.note("branches packed")
        return results.pop(call.branch)

    def fall_back(self, call: DenoiserCall, reason: str) -> None:
        options, spec = self.context.options, call.spec
        # "auto" is quiet, unless the way that the model is run has cost the call its only saving.
        is_only_saving = not self.report.applied and options.budget == 1
        is_ruled_out = spec.compiled or spec.block_cache or spec.why_not(spec.check_plannable)
        message = f"the branches cannot be packed, since {reason}"
        if options.pack is True or reason == self.out_of_memory or (is_only_saving and is_ruled_out):
            self.context.fall_back(message, "running branches one by one")
        self.context.note_fallback(message)

    def release(self) -> None:
        self._lookahead = Lookahead()
        self._merged: dict[tuple[Branch, ...], Arguments] = {}  # for the branches that were last packed

    @property
    def nbytes(self) -> int:
        return self._lookahead.nbytes + nbytes(list(self._merged.values()))

    def _pays(self, call: DenoiserCall) -> bool:
        tokens = call.image_tokens
        if self.context.options.pack is True or tokens <= UNDERFILLED_TOKENS:
            return True
        if self._has_slow_weights is None:
            self._has_slow_weights = internals.has_slow_weights(call.spec.model)
        limit = SLOW_WEIGHT_TOKENS if self._has_slow_weights else UNDERFILLED_TOKENS
        if tokens > limit and call.place:
            self.context.explain(
                f"the branches are not packed: {tokens:,} image tokens are above the {limit:,} up to which that pays; "
                "pack=True packs at any size"
            )
        return tokens <= limit

    def _pack(self, calls: list[DenoiserCall]) -> DenoiserCall:
        first, branches = calls[0], tuple(call.branch for call in calls)
        if branches not in self._merged:
            assert first.spec.family and first.spec.family.pack
            with as_unsupported("their arguments are not those that cfgcache knows"):
                self._merged = {branches: first.spec.family.pack([b.arguments for b in branches], first.rows)}
        moving = {name: repeat_rows(x, first.rows, len(calls), first.listed) for name, x in first.moving.items()}
        return replace(first, key=branches, arguments=self._merged[branches] | moving, parts=tuple(calls), is_last=True)
