"""Runs the branches that a pipeline calls one by one in a single pass over the weights: as one batch, or in turns."""

from dataclasses import replace
from typing import Any

from cfgcache.context import Context

from ...common.fallback import Unsupported, as_unsupported, attempt
from ...common.trees import copied, nbytes
from .. import internals
from ..batching import Arguments, repeat_rows, take_rows
from ..branches import Branch, DenoiserCall, Forward, Lookahead
from .kv_cache import KVCache
from .layer import Layer
from .turns import in_turns

# The most image tokens in one call for which pack="auto" makes one batch.
UNDERFILLED_TOKENS = 2048  # about 720 px; a larger call fills a GPU by itself
SLOW_WEIGHT_TOKENS = 16384  # 2048 px; beyond that, casting or dequantising the weights is a small part of a pass


class Packing(Layer):
    """For one denoiser."""

    out_of_memory = "together they do not fit in memory"
    needs = (KVCache,)  # its plan hides the padding

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._has_slow_weights: bool | None = None
        self.release()

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        turns = self._may_take_turns(call)
        if not turns and not self._batching_pays(call):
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

        outputs = self._run(calls, forward, turns)
        results.update((part.branch, output) for part, output in zip(calls, outputs, strict=True))
        self.context.note("branches packed")
        return results.pop(call.branch)

    def fall_back(self, call: DenoiserCall, reason: str) -> None:
        options, spec = self.context.options, call.spec
        # "auto" is quiet, unless the way that the model is run has cost the call its only saving.
        is_only_saving = not self.report.applied and options.budget == 1
        is_ruled_out = spec.block_cache or spec.why_not(spec.check_plannable)
        message = f"the branches cannot be packed, since {reason}"
        if options.pack is True or reason == self.out_of_memory or (is_only_saving and is_ruled_out):
            self.context.fall_back(message, "running branches one by one")
        self.context.note_fallback(message)

    def release(self) -> None:
        self._lookahead = Lookahead()
        self._merged: dict[tuple[Branch, ...], tuple[Arguments, str | None]] = {}  # the last, or why there is none

    @property
    def nbytes(self) -> int:
        return self._lookahead.nbytes + nbytes(list(self._merged.values()))

    def _may_take_turns(self, call: DenoiserCall) -> bool:
        spec = call.spec
        if not (spec.family and spec.family.in_turns) or spec.compiled_whole:
            return False
        return self.context.options.pack is True or (spec.has_wrapped_forwards and bool(spec.offloading))

    def _batching_pays(self, call: DenoiserCall) -> bool:
        tokens = call.image_tokens
        if not (call.spec.family and call.spec.family.pack):
            return False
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

    def _run(self, calls: list[DenoiserCall], forward: Forward, turns: bool) -> list[Any]:
        """A batch doubles the activations, so offloaded weights serve all but small calls in turns."""
        first, family = calls[0], calls[0].spec.family
        assert family
        is_large = turns and first.image_tokens > UNDERFILLED_TOKENS and bool(first.spec.offloading)
        merged, reason = (None, None) if is_large or not family.pack else self._merge(calls)
        if merged is None:
            if not (turns and family.in_turns and all(family.in_turns(call.arguments) for call in calls)):
                raise Unsupported(reason or "they are given an object that may change between them")
            return in_turns(calls, forward)
        moving = {name: repeat_rows(x, first.rows, len(calls), first.listed) for name, x in first.moving.items()}
        key, rows = tuple(call.branch for call in calls), first.rows
        output = forward(replace(first, key=key, arguments=merged | moving, parts=tuple(calls), is_last=True))
        spans = (slice(place * rows, (place + 1) * rows) for place in range(len(calls)))
        # A view would keep the other rows alive.
        return [copied(take_rows(output, rows * len(calls), span, first.listed)) for span in spans]

    def _merge(self, calls: list[DenoiserCall]) -> tuple[Arguments | None, str | None]:
        family, branches = calls[0].spec.family, tuple(call.branch for call in calls)

        def merge() -> Arguments:
            assert family and family.pack
            with as_unsupported("their arguments are not those that cfgcache knows"):
                return family.pack([branch.arguments for branch in branches], calls[0].rows)

        if branches not in self._merged:
            self._merged = {branches: attempt(merge, None)}
        return self._merged[branches]
