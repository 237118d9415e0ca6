"""Both branches in one forward. Sequence i of the cache is prompt i, and sequence `rows + i` its negative."""

import functools
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from cfgcache import sampling
from cfgcache.attention.memory import upload
from cfgcache.cache import CacheFullError, SlotCache, StaticCache
from cfgcache.cache.step import BaseStep, FixedStep
from cfgcache.context import Context
from cfgcache.facts import Fact

from ..common.fallback import Unsupported
from ..common.modules import is_compiled
from . import internals, linear, storage
from .attention import NO_MASK, Packing
from .negatives import Negatives
from .request import IMAGE_INPUTS, Request

Inputs = dict[str, Any]  # what stock's loop would call the model with
Prompt = tuple[Tensor, Tensor]  # its tokens or embeddings, and their positions


class Packed:
    """Runs both branches in each forward, for [2 * rows, window, vocabulary] logits.

    The window is the drafts and one row more.
    """

    def __init__(
        self,
        model: Any,
        context: Context,
        request: Request,
        hooked: str | None,
        compiled: Any,
        largest: list[int],
        stock_cache: Any,
        negatives: Negatives,
    ) -> None:
        self._stock_cache = stock_cache
        self._negatives = negatives
        self._model = model
        self._context = context
        self._request = request
        self._hooked = hooked
        self._compiled = compiled
        self._largest = largest
        # A forward that the user compiled is kept for the steps of one fixed shape.
        self._eager = functools.partial(type(model).forward, model) if is_compiled(model) else model
        self._layers = storage.layers(model)
        self._cache: SlotCache | None = None  # once the prompts are in it
        self._room = 0

    def forward(self, inputs: Inputs, window: int) -> Tensor:
        """Returns both branches' logits for the loop's inputs. If it raises, the cache is as it was."""
        if self._hooked:  # it may count its calls, or edit only in some
            raise Unsupported(f"a hook on {self._hooked} must see each branch's own forward")
        if unknown := internals.unknown_argument(inputs, self._request.known_inputs):
            raise Unsupported(f"the model is given {unknown}, which cfgcache does not handle")
        if self._cache is None:
            return self._prefill(inputs, window)
        cache = self._cache
        lengths = self._cache.lengths
        try:
            return self._decode(cache, inputs)
        except Exception:
            for sequence, length in lengths.items():
                cache.crop(sequence, length)
            raise

    def crop(self, count: int) -> None:
        assert self._cache is not None
        for sequence, length in self._cache.lengths.items():
            self._cache.crop(sequence, length - count)

    def reorder(self, beams: Tensor) -> None:
        assert self._cache is not None
        sources = beams.tolist()
        self._cache.copy(dict(enumerate(sources + [source + len(sources) for source in sources])))

    def keep_negatives(self, replies: Tensor | None) -> None:
        if self._cache is not None:
            self._negatives.keep(self._cache, replies)

    def hand_over(self, targets: Sequence[Any]) -> bool:
        """Empties the cache into stock's. Returns whether it held anything."""
        cache, self._cache = self._cache, None
        if cache is not None and targets:
            storage.hand_over(cache, self._request.pads, self._request.past, targets)
        return cache is not None

    def _prefill(self, inputs: Inputs, window: int) -> Tensor:
        request = self._request
        rows = self._request.rows
        report = self._context.report
        prompts = self._prompts(inputs, window)
        images = {name: inputs[name] for name in IMAGE_INPUTS if inputs.get(name) is not None}
        has_images = "pixel_values" in images or bool(images.get("mm_encoder_outputs"))
        # With images or embeddings, a prompt is more than its tokens, and gets other arguments than a negative.
        embedded = rows if has_images or inputs.get("inputs_embeds") is not None else 0
        seen: dict[Any, int] = {}
        originals = [
            index
            if index < (rows if request.past else embedded)
            else seen.setdefault(tuple(torch.cat(prompt).tolist()), index)
            for index, prompt in enumerate(prompts)
        ]
        distinct = sorted(set(originals))
        known = self._known(prompts, window)
        lengths = [len(tokens) for tokens, _ in prompts]
        for index in range(rows):  # a negative's tokens include its known ones, and a prompt's do not
            lengths[index] += known[index][0]
        for index in range(rows, 2 * rows):
            prompts[index] = prompts[index][0][known[index][0] :], prompts[index][1][known[index][0] :]
        options = self._context.options
        cache, self._room = storage.make(self._request, self._model, lengths, distinct, options, self._largest)
        for _ in prompts:
            cache.allocate()
        for sequence in distinct:
            if known[sequence][0]:
                storage.load(cache, sequence, *known[sequence])

        parts = []
        for sequences, extras in ((distinct[:embedded], images), (distinct[embedded:], {})):
            if sequences:
                step = cache.extend({sequence: len(prompts[sequence][0]) for sequence in sequences})
                offsets = [0, *accumulate(step.counts)]
                drafts = [window - 1] * len(sequences)
                keep = torch.tensor(sampling.row_indices(offsets, draft_lens=drafts), device="cpu")
                tokens, positions = map(torch.cat, zip(*(prompts[sequence] for sequence in sequences), strict=True))
                parts.append(self._run(step, tokens[None], positions[None], keep, extras)[0])
        cache.copy(dict(enumerate(originals)))
        if self._compiled:
            internals.pin(chain(*filter(None, cache.pool.layers)))
        self._cache = cache

        report.caches_built = 1
        self._context.record_cache(cache.nbytes, [cache])
        report.condition_tokens = sum(len(prompts[sequence][0]) for sequence in distinct)
        report.stock_condition_tokens = sum(lengths) + sum(request.pads) - rows * request.past
        if any(length for length, _ in known[rows:]):
            self._context.state(Fact.SAVING, "negative prompt kept from the last turn")
        self._context.state(Fact.SAVING, "both branches in one forward")
        self._context.state(Fact.SAVING, "static cache" if isinstance(cache, StaticCache) else "paged cache")
        if options.kv_bits:
            self._context.record_quantised()
        if len(distinct) < len(prompts):
            self._context.state(Fact.SAVING, "repeated prompts computed once")
        logits = torch.cat(parts).unflatten(0, (len(distinct), window))
        return sampling.select_rows(logits, indices=[distinct.index(original) for original in originals])

    def _known(self, prompts: list[Prompt], window: int) -> list[tuple[int, Any]]:
        """Returns for each sequence how many tokens earlier turns computed, and how to read a layer of their K/V."""
        rows = self._request.rows
        past = self._request.past
        earlier = [
            (max(0, past - pad), functools.partial(storage.read_row, self._stock_cache, row, pad, past))
            for row, pad in enumerate(self._request.pads[:rows])
        ]
        return earlier + [self._negatives.find(tokens[:-window]) for tokens, _ in prompts[rows:]]

    def _prompts(self, inputs: Inputs, window: int) -> list[Prompt]:
        rows = self._request.rows
        pads = self._request.pads
        tokens = inputs["input_ids"] if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        positions = inputs["position_ids"].expand(rows, -1)
        negative = self._request.negative.to(tokens.device)
        if window > 1:
            negative = torch.cat([negative, tokens[:, 1 - window :]], 1)
        places = torch.arange(negative.shape[1], device=tokens.device)
        starts = [0] * rows if self._request.past else pads[:rows]
        prompts = [(tokens[row, start:], positions[row, start:]) for row, start in enumerate(starts)]
        return prompts + [(negative[row, pad:], places[: len(places) - pad]) for row, pad in enumerate(pads[rows:])]

    def _decode(self, cache: SlotCache, inputs: Inputs) -> Tensor:
        ids = inputs["input_ids"]
        rows, window = ids.shape
        lengths = list(cache.lengths.values())
        places = upload([range(length, length + window) for length in lengths[rows:]], ids.device)
        positions = torch.cat([inputs["position_ids"].expand(rows, -1), places])
        # Every sequence has as many new tokens, so they make a plain batch.
        logits = self._run(self._extend(cache, window), torch.cat([ids, ids]), positions, 0, {})
        self._context.report.passes_from_cache += 2
        return logits

    def _extend(self, cache: SlotCache, window: int) -> BaseStep:
        while True:
            try:
                if self._compiled and window == 1 and isinstance(cache, StaticCache):
                    return cache.decode()
                return cache.extend(dict.fromkeys(cache.lengths, window))
            except CacheFullError:
                more = max(window, min(self._room, self._request.new_tokens - self._room))
                cache.grow(more)
                self._room += more
                self._context.record_cache(cache.nbytes, [cache])

    def _run(self, step: BaseStep, tokens: Tensor, positions: Tensor, keep: Tensor | int, extras: Inputs) -> Tensor:
        report = self._context.report
        arguments = extras | {
            "input_ids" if tokens.ndim == 2 else "inputs_embeds": tokens,
            "position_ids": positions,
            "attention_mask": torch.ones(NO_MASK, dtype=torch.bool, device=tokens.device),
            "logits_to_keep": keep,
            "use_cache": False,
            "return_dict": True,
        }
        if getattr(self._model.config, "output_router_logits", False):
            arguments["output_router_logits"] = False  # their loss would read the mask, and `generate` drops both
        if isinstance(step, FixedStep):
            backend = "triton" if self._context.options.backend == "triton" else "sdpa"
            logits = self._compiled(**arguments, cfgcache_packing=(packing := Packing(step, backend))).logits
            if packing.fallback:
                raise Unsupported(packing.fallback)
            report.attention_calls[backend] = report.attention_calls.get(backend, 0) + len(self._layers)
            self._context.state(Fact.SAVING, "compiled decode step")
        else:
            step.tally = report.attention_calls
            expected = iter(self._layers)
            packing = Packing(step, self._context.options.backend, internals.is_tensor_parallel(self._model), expected)
            with linear.flips.set(flipped := list[bool]()):
                logits = self._eager(**arguments, cfgcache_packing=packing).logits
            if missed := next(expected, None):
                raise Unsupported(f"layer {missed[0]} does not use transformers' attention interface")
            if flipped:
                self._context.state(Fact.SAVING, "a faster matmul for few rows")
        report.forwards += 1
        return logits
