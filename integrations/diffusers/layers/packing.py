"""Runs the branches that a pipeline calls one by one in one pass over the weights, as a batch or block by block."""

from dataclasses import replace
from typing import Any

from cfgcache.context import Context
from cfgcache.facts import Fact

from ...common.fallback import Unsupported, as_unsupported, attempt
from ...common.trees import copied, nbytes, tensors
from .. import internals
from ..model import obstacles
from ..passes.batching import Arguments, repeat_rows, take_rows
from ..passes.branches import Branch, DenoiserCall, Forward, Lookahead
from .blockwise import block_by_block
from .kv_cache import KVCache
from .layer import Layer

# The most image tokens in one call for which pack="auto" makes one batch.
UNDERFILLED_TOKENS = 2048  # about 720 px; a larger call fills a GPU by itself
SLOW_WEIGHT_TOKENS = 16384  # 2048 px; beyond that, casting or dequantising the weights is a small part of a pass
UNWATCHED = (
    "the branches are not packed: your own code runs between them, and seeing that it leaves the weights alone would "
    "cost what packing saves; pack=True packs all the same"
)


class Packing(Layer):
    """Computes a step's later calls of one denoiser along with its first."""

    out_of_memory = "together they do not fit in memory"
    needs = (KVCache,)  # its plan hides the padding

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._has_slow_weights: bool | None = None
        self.release()

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        by_block = self._may_go_by_block(call)
        if not by_block and not self._batching_pays(call):
            return forward(call)
        calls = self._lookahead.expect(call)
        results = self._lookahead.results
        if len(calls) == 1 and call.branch not in results:
            return forward(call)
        obstacles.require(obstacles.to_planning(call.survey) or obstacles.to_sharing(call.survey))
        if len(calls) == 1:
            self.report.passes_packed += 1
            return results.pop(call.branch)

        outputs = self._run(calls, forward, by_block)
        results.update((part.branch, output) for part, output in zip(calls, outputs, strict=True))
        self.context.state(Fact.SAVING, "guidance run in one pass")
        return results.pop(call.branch)

    def fall_back(self, call: DenoiserCall, reason: str) -> None:
        if reason == self.out_of_memory:
            fact = Fact.FALLBACK
        elif call.survey.block_cache or obstacles.to_planning(call.survey):
            fact = Fact.PACKING_RULED_OUT
        else:
            fact = Fact.NOT_PACKED
        self.context.state(fact, f"the branches cannot be packed, since {reason}", "running branches one by one")

    def release(self) -> None:
        self._lookahead = Lookahead()
        # The last branches' merged arguments, or why they cannot be merged.
        self._merged: dict[tuple[Branch, ...], tuple[Arguments, str | None]] = {}

    @property
    def nbytes(self) -> int:
        return self._lookahead.nbytes + nbytes(list(self._merged.values()))

    def _may_go_by_block(self, call: DenoiserCall) -> bool:
        if not (call.spec.family and call.spec.family.blockwise) or call.survey.compiled_whole:
            return False
        return self.context.options.pack is True or bool(call.survey.offloading)

    def _batching_pays(self, call: DenoiserCall) -> bool:
        tokens = call.image_tokens
        if not (call.spec.family and call.spec.family.pack):
            return False
        if self.context.options.pack is True:
            return True
        # On a GPU, a checksum of every weight launches about as many kernels as the pass that packing saves.
        if call.user_code.between_passes and not (call.survey.offloading or tensors(call.latents)[0].is_cpu):
            if call.place:
                self.context.state(Fact.NOTE, UNWATCHED)
            return False
        if tokens <= UNDERFILLED_TOKENS:
            return True
        if self._has_slow_weights is None:
            self._has_slow_weights = internals.has_slow_weights(call.survey.modules)
        limit = SLOW_WEIGHT_TOKENS if self._has_slow_weights else UNDERFILLED_TOKENS
        if tokens > limit and call.place:
            self.context.state(
                Fact.NOTE,
                f"the branches are not packed: {tokens:,} image tokens are above the {limit:,} up to which that pays; "
                "pack=True packs at any size",
            )
        return tokens <= limit

    def _run(self, calls: list[DenoiserCall], forward: Forward, by_block: bool) -> list[Any]:
        """Returns each call's output, computed as one batch or block by block.

        A batch doubles the activations, so offloaded weights serve all but small calls block by block.
        """
        first = calls[0]
        family = first.spec.family
        assert family
        is_large = by_block and first.image_tokens > UNDERFILLED_TOKENS and bool(first.survey.offloading)
        merged, reason = (None, None) if is_large or not family.pack else self._merge(calls)
        if merged is None:
            if not (by_block and family.blockwise and all(family.blockwise(call.arguments) for call in calls)):
                raise Unsupported(reason or "they are given an object that may change between them")
            outputs = block_by_block(calls, forward)
            self.context.state(Fact.SAVING, "weights loaded once a step")
            return outputs
        moving = {name: repeat_rows(x, first.rows, len(calls), first.listed) for name, x in first.moving.items()}
        key = tuple(call.branch for call in calls)
        rows = first.rows
        output = forward(replace(first, key=key, arguments=merged | moving, parts=tuple(calls), is_last=True))
        spans = (slice(place * rows, (place + 1) * rows) for place in range(len(calls)))
        # A view would keep the other rows alive.
        return [copied(take_rows(output, rows * len(calls), span, first.listed)) for span in spans]

    def _merge(self, calls: list[DenoiserCall]) -> tuple[Arguments | None, str | None]:
        family = calls[0].spec.family
        branches = tuple(call.branch for call in calls)

        def merge() -> Arguments:
            assert family and family.pack
            with as_unsupported("their arguments are not those that cfgcache knows"):
                return family.pack([branch.arguments for branch in branches], calls[0].rows)

        if branches not in self._merged:
            self._merged = {branches: attempt(merge, None)}
        return self._merged[branches]
