"""Cross-attention whose keys depend on the prompt alone."""

from collections.abc import Callable
from itertools import accumulate, groupby, zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cfgcache.attention import KVSource, Layout, bias_is_cheap, compute_dtype, sdpa
from cfgcache.cache import NaiveCache
from cfgcache.patching import Slot, attribute

from ...common import modules
from ...common.changes import Parts
from ...common.fallback import Unsupported
from ..passes.batching import MASK, TEXT, Arguments
from ..passes.branches import DenoiserCall
from .plan import AttentionPlan, BranchKV, check_unused
from .text_keys import TextKeys, padding_mask, select_keys

Kernel = Callable[[Tensor], Tensor]  # attention over one layer's cache, of [rows, heads, tokens, head_dim]


class CrossPlan(AttentionPlan):
    """Hands the model only the tokens that matter, and has each layer project them once.

    A row with one key gives the same output for every query. It has length 0 in the cache, and is answered by
    `constants[layer]`, which skips its query and output projections as well as attention.
    """

    answers_by_constant = True

    def __init__(self, call: DenoiserCall) -> None:
        text = call.arguments.get(TEXT)
        if not isinstance(text, Tensor) or text.ndim != 3 or not text.numel():
            raise Unsupported("the denoiser was not given [batch, tokens, width] text embeddings")
        own_kernel = not any(call.survey.backends)  # a backend of the user's gets every row, and need not take a bias
        may_bias = own_kernel and bias_is_cheap(call.context.options.backend, text)
        keys = self.select(text, call.arguments.get(MASK, padding_mask(call)), may_bias)
        super().__init__(call, text.shape[0] * text.shape[1], sum(keys.lengths))
        self.text = keys.text
        self.lengths = keys.lengths
        if call.survey.compiled:  # it builds a graph for each shape, so keep stock's
            self.text = F.pad(self.text, (0, 0, 0, text.shape[1] - self.text.shape[1]))
        self.attends = [length > 1 or not (self.answers_by_constant and own_kernel) for length in keys.lengths]
        self.cache.key_values_lens = [n if asks else 0 for n, asks in zip(keys.lengths, self.attends, strict=True)]
        self._places: dict[tuple[Any, ...], Tensor] = {}
        self.bias = None if keys.bias is None else self._rows(keys.bias)
        self._spans = [(attends, len(list(rows))) for attends, rows in groupby(self.attends)]
        self._sizes = [size for _, size in self._spans]
        self._asking = [place for place, (attends, _) in enumerate(self._spans) if attends]
        self.constants: dict[int, list[Tensor | None]] = {}  # [rows, 1, width] for each span of one-key rows
        self._branches: list[BranchKV] = []  # by row, until the prompt cache has taken them
        self._sizes_seen: list[tuple[int, ...]] = []  # each layer's image tokens, width and text width
        self._works: dict[bool, float] = {}
        self._dense: dict[tuple[int, int], Kernel | None] = {}
        self._biases: dict[torch.device, Tensor] = {}
        self._layouts: dict[tuple[Any, ...], Layout] = {}

        self.applied.append("prompt prepared for attention once")
        if keys.masked:
            self.applied.append("the prompt's padding skipped")
        if keys.folded:
            self.applied.append("repeated prompt tokens read once")
        if not all(self.attends):
            self.applied.append("an empty prompt needed no attention")

    def select(self, text: Tensor, mask: Tensor | None, may_bias: bool) -> TextKeys:
        return select_keys(text, mask, may_bias)

    def sources(self) -> Parts:
        unread = {"to_q", "norm_q", *(["to_out"] if all(self.attends) else [])}
        before = modules.walk(self.survey.parts(self.family.kv_sources or self.family.sources))
        return *before, *modules.walk(self.survey.layers, lambda name, _: name in unread)

    def branch_keys(self, call: DenoiserCall) -> list[Any]:
        return [row[:length] for row, length in zip(self.text, self.lengths, strict=True)]

    def restore(self, found: list[BranchKV | None]) -> list[BranchKV | None]:
        self._branches = [branch or [NaiveCache(len(self.survey.layers)) for _ in self.caches] for branch in found]
        self.tokens -= sum(length for length, branch in zip(self.lengths, found, strict=True) if branch)
        return found

    def branches(self) -> list[BranchKV]:
        branches, self._branches = self._branches, []
        return branches if len(self.served) == len(self.survey.layers) else []  # a block cache may skip some

    def work(self, first: bool) -> float:
        """Estimates a pass's multiplications over stock's.

        It assumes the usual block: self-attention, cross-attention and an MLP four times as wide.
        """
        if first not in self._works:
            rows = len(self.lengths)
            asking = sum(self.attends)
            keys = sum(self.cache.key_values_lens or ())
            ours = stock = 1
            for n, d, text in self._sizes_seen:
                rest = rows * n * d * (6 * d + n)
                stock += rest + rows * n * d * d + self.stock_tokens * d * (n + text)
                ours += rest + asking * n * d * d + keys * d * n
                if first:
                    ours += self.tokens * d * text
            self._works[first] = ours / stock
        return self._works[first]

    def slots(self) -> list[Slot]:
        """Returns the plan's slots, and idle ones on the other processors, which save the host time.

        Each attention layer reads its processor's signature in every pass, and a patch has that ready.
        """
        others = (
            () if self.survey.compiled else (attn for attn in self.survey.attentions if attn not in self.survey.layers)
        )
        return [*super().slots(), *(attribute(attn, "processor", _unchanged) for attn in others)]

    def prepare(self, arguments: Arguments) -> Arguments:
        return {TEXT: self.text, MASK: None} if MASK in arguments else {TEXT: self.text}

    def attention(
        self, stock: Any, attn: Any, /, hidden_states: Tensor, encoder_hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        check_unused(stock, args, kwargs)
        layer = self.survey.layers[attn]
        batch, tokens, _ = hidden_states.shape
        if batch != len(self.lengths):
            raise Unsupported(f"the denoiser got {batch} latents but {len(self.lengths)} prompts")
        if self.cache.key_cache[layer] is None and layer not in self.constants:
            self.fill(layer, stock, attn, encoder_hidden_states)
            self._sizes_seen.append((*hidden_states.shape[1:], encoder_hidden_states.shape[2]))
        if not self.constants:
            return _project_out(attn, self.mix(layer, attn, hidden_states))

        parts = hidden_states.split_with_sizes(self._sizes)
        answers = list[Tensor]()
        if len(self._asking) == 1:
            answers = [_project_out(attn, self.mix(layer, attn, parts[self._asking[0]]))]
        elif self._asking:
            together = _project_out(attn, self.mix(layer, attn, torch.cat([parts[place] for place in self._asking])))
            answers = list(together.split_with_sizes([self._sizes[place] for place in self._asking]))
        return torch.cat([answers.pop(0) if c is None else c.expand(-1, tokens, -1) for c in self.constants[layer]])

    def fill(self, layer: int, stock: Any, attn: Any, context: Tensor) -> None:
        def to_kv(text: Tensor) -> tuple[Tensor, Tensor]:
            is_fused = self.uses_fused_weights(stock, attn)
            k, v = attn.to_kv(text).chunk(2, dim=-1) if is_fused else (attn.to_k(text), attn.to_v(text))
            return k if attn.norm_k is None else attn.norm_k(k), v

        keys, values = self.project(0, layer, attn.heads, context, self.lengths, to_kv)
        if any(self.attends):
            self.cache.key_cache[layer], self.cache.value_cache[layer] = self._rows(keys), self._rows(values)
        if not all(self.attends):
            sizes = [0 if attends else size for attends, size in self._spans]
            # A lone key has a weight of 1, unless it is not finite.
            answers = self._rows(values + 0 * keys, False)
            outputs = _project_out(attn, answers.flatten(1)[:, None]).split_with_sizes(sizes)
            self.constants[layer] = [output if size else None for output, size in zip(outputs, sizes, strict=True)]

    def project(
        self, part: int, layer: int, heads: int, context: Tensor, lengths: list[int], to_kv: Any
    ) -> list[Tensor]:
        """Returns the rows' keys and their values, end to end. Only those that the prompt cache lacked are computed."""
        caches = [branch[part] for branch in self._branches]
        pairs: list[Any] = [cache.read(layer) for cache in caches]
        wanted = [0 if pair else length for pair, length in zip_longest(pairs, lengths)]
        if any(wanted):
            tokens = self._select(context.flatten(0, 1), wanted, [context.shape[1]] * len(wanted))
            fresh = [x.reshape(tokens.shape[0], heads, -1) for x in to_kv(tokens[None])]
            if not caches:
                return fresh
            for place, (k, v) in enumerate(zip(*(x.split_with_sizes(wanted) for x in fresh), strict=True)):
                if wanted[place]:
                    caches[place].key_cache[layer], caches[place].value_cache[layer] = pairs[place] = k, v
        return [torch.cat(rows) for rows in zip(*pairs, strict=True)]

    def uses_fused_weights(self, stock: Any, attn: Any) -> bool:
        return type(stock).__name__ == "FusedAttnProcessor2_0"

    def mix(self, layer: int, attn: Any, hidden_states: Tensor) -> Tensor:
        """Returns attention's result before the output projection, for the rows that attend."""
        q = attn.to_q(hidden_states)
        return self.look_up(layer, attn, q if attn.norm_q is None else attn.norm_q(q))

    def look_up(self, layer: int, attn: Any, q: Tensor) -> Tensor:
        return self.attend_over(self.cache, layer, q, attn.heads, self.bias)

    def attend_over(self, cache: NaiveCache, layer: int, q: Tensor, heads: int, bias: Tensor | None) -> Tensor:
        batch, tokens, _ = q.shape
        if (place := (id(cache), layer)) not in self._dense:
            self._dense[place] = self._as_dense(cache, layer, q, bias)
        if dense := self._dense[place]:
            self.count("sdpa")
            return dense(q.view(batch, tokens, heads, -1).transpose(1, 2)).transpose(1, 2).reshape(batch, tokens, -1)
        key = (id(cache), tokens, q.device)  # a UNet has one query length per resolution
        if key not in self._layouts:
            lengths = [length for length in cache.key_values_lens or () if length]
            self._layouts[key] = Layout([tokens] * batch, [0] * batch, q.device, prefix_lens=lengths)
        if bias is not None:
            if q.device not in self._biases:
                self._biases[q.device] = bias.to(q.device)
            bias = self._biases[q.device]
        q = q.reshape(batch * tokens, heads, -1)
        source = KVSource(None, cache, layer)
        return self.attend(layer, q, source, self._layouts[key], key_bias=bias).reshape(batch, tokens, -1)

    def _as_dense(self, cache: NaiveCache, layer: int, q: Tensor, bias: Tensor | None) -> Kernel | None:
        """Returns a direct SDPA call if all rows have one length, or else None.

        That is the usual case, where the host's time in `attend` would outweigh the saving.
        """
        if not self.is_on_sdpa(layer) or cache.kv_bits or len(set(cache.key_values_lens or ()) - {0}) > 1:
            return None
        k, v = (x.view(q.shape[0], -1, *x.shape[1:]).transpose(1, 2) for x in cache.read(layer) or ())
        if {q.dtype, k.dtype, v.dtype, q.dtype if bias is None else bias.dtype} != {compute_dtype(q)}:
            return None
        mask = None if bias is None else bias.to(q.device, copy=True).view(len(q), 1, 1, -1)
        return lambda queries: sdpa.kernel(queries, k, v, mask, False, None)

    def _rows(self, tokens: Tensor, attends: bool = True) -> Tensor:
        """Returns the tokens of the rows that attend, or of the others. `tokens` has all rows, end to end."""
        wanted = [length if flag == attends else 0 for length, flag in zip(self.lengths, self.attends, strict=True)]
        return self._select(tokens, wanted, self.lengths)

    def _select(self, tokens: Tensor, wanted: list[int], sizes: list[int]) -> Tensor:
        """Returns the first `wanted[i]` tokens of each row, in one operation.

        The rows have `sizes` and lie end to end.
        """
        if wanted == sizes:
            return tokens
        if (key := (*wanted, *sizes, tokens.device)) not in self._places:
            starts = accumulate(sizes, initial=0)
            places = [start + n for count, start in zip(wanted, starts, strict=False) for n in range(count)]
            self._places[key] = torch.tensor(places, dtype=torch.long, device=tokens.device)
        return tokens.index_select(0, self._places[key])


def _unchanged(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs)


def _project_out(attn: Any, mixed: Tensor) -> Tensor:
    linear, dropout = attn.to_out
    # No plan runs while a dropout is in training mode, so a plain one can be skipped.
    return linear(mixed) if type(dropout) is nn.Dropout else dropout(linear(mixed))
