"""Self-attention over text and image together, with no padding and no mask.

The text changes in every layer, so it has no K/V to keep. The saving is in the slots that never enter the model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cfgcache.attention import KVSource, Layout
from cfgcache.patching import Slot, unpatched

from ...common.fallback import Unsupported
from ...common.trees import tensors
from .. import internals
from ..model import obstacles
from ..passes import current
from ..passes.batching import Arguments, check_mask
from ..passes.branches import DenoiserCall, Forward
from .plan import AttentionPlan, Patches, Plan, check_unused


class _Packing(NamedTuple):
    queries: Tensor | None  # rows of the flattened batch; None for all of them, once each
    keys: Tensor | None
    layout: Layout
    real: Tensor  # bool [batch, tokens]


class JointPlan(AttentionPlan):
    """Replaces only the kernel call of stock's processor, which does its own norms and rotations.

    `counts` is [batch, text slots] after `changes`: how many of stock's tokens each slot stands for. Padding has 0.
    A folded run has its length, and its key is repeated that often, which needs no bias and so suits any kernel.
    """

    replaces_processor = False
    outputs = 0

    def __init__(
        self, call: DenoiserCall, changes: Arguments, counts: Tensor, stock_slots: int, text_first: bool = True
    ) -> None:
        super().__init__(call, len(counts) * stock_slots, counts.numel())
        self.changes = changes
        self.counts = counts.cpu().long()
        self._text_first = text_first
        self._packings: dict[tuple[int, int, torch.device], _Packing] = {}
        self._hidden: list[Tensor] = []  # whether a layer's mask hides more than the padding
        self._is_dense = bool((self.counts == 1).all())
        self._is_cropped = self.counts.shape[1] != stock_slots
        is_padded = self.counts.any() and not self.counts.all()
        if self.family.text_stream and is_padded and not obstacles.to_sharing(self.survey):
            self.real_tokens = _real_places(self.counts.to(counts.device) > 0, self.survey.compiled)
        if self.counts.sum() < self.stock_tokens:
            self.applied.append("padding dropped")
        if (self.counts > 1).any():
            self.applied.append("repeated prompt tokens computed once")

    def obstacle(self, call: DenoiserCall) -> str | None:
        return Plan.obstacle(self, call)

    def prepare(self, arguments: Arguments) -> Arguments:
        return self.changes

    def slots(self) -> list[Slot]:
        text_stream = () if self.real_tokens is None else self.survey.matching(self.family.text_stream)
        slots = [self.survey.patch(module, _without_padding) for module in text_stream]
        if self.survey.compiled and self._is_cropped:
            slots += [self.survey.patch(block, _any_length) for block in self.survey.compiled_blocks]
        # With no padding left, a graph runs stock's own attention on the shorter text.
        return slots if self.survey.compiled and self._is_dense else [*slots, *super().slots()]

    def run(self, call: DenoiserCall, forward: Forward, patches: Patches) -> Any:
        self._stock_shapes = {name: x.shape for name, x in call.arguments.items() if isinstance(x, Tensor)}
        return super().run(call, forward, patches)

    def forward(self, call: DenoiserCall, forward: Forward) -> Any:
        if self.survey.compiled and self._is_cropped:
            self._mark_lengths(call.arguments)
            self.image_tokens = self._stock_shapes.get(call.spec.latents, ())[1:2]
        if self.survey.compiled and self._is_dense:
            return forward(call)
        if self.survey.compiled:
            self.natives = {type(each): internals.on_native_backend(each) for each in self.survey.processors}
        return super().forward(call, forward)

    def serve(self, layer: int, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        attn = list(self.survey.layers)[layer]
        self.served.add(id(attn))
        heads_first = (x.transpose(1, 2) for x in args[:3])
        return self._attend(layer, unpatched(attn.processor), *heads_first, *args[3:], **kwargs).transpose(1, 2)

    def _mark_lengths(self, arguments: Arguments) -> None:
        """Marks the dimensions that the plan has cut as dynamic. Unlike stock's, they differ from prompt to prompt."""
        for name, before in self._stock_shapes.items():
            now = arguments[name].shape if isinstance(arguments[name], Tensor) else ()
            for dim in (dim for dim, size in enumerate(now[:2]) if size != before[dim]):
                internals.mark_dynamic(arguments[name], dim)
                for stage in tensors(list(self.stages.values())):
                    internals.mark_dynamic(stage, 1)

    def finish(self, output: Any) -> Any:
        hidden, self._hidden = self._hidden, []
        if hidden and torch.stack([flag.to(hidden[0].device) for flag in hidden]).any():
            raise Unsupported("attention is given a mask that hides more than the text's padding")
        return output

    def attention(self, stock: Any, attn: Any, /, *args: Any, **kwargs: Any) -> Any:
        layer = self.survey.layers[attn]
        # On the native backend its call is caught here. `attend` then goes to the user's.
        processor = internals.on_native_backend(stock) if self.survey.backends[layer] else stock
        with _Kernel(partial(self._attend, layer, stock)) as kernel:
            output = processor(attn, *args, **kwargs)
        if kernel.calls != 1:
            raise Unsupported(f"{type(stock).__name__} does not call scaled_dot_product_attention once")
        return output

    def _attend(
        self, layer: int, stock: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        attn_mask, *rest = args or [kwargs.pop("attn_mask", None)]
        scale = kwargs.pop("scale", None)
        enable_gqa = kwargs.pop("enable_gqa", False)
        check_unused(stock, tuple(x or None for x in rest), {name: x or None for name, x in kwargs.items()})
        batch, _heads, tokens, _width = query.shape
        if key.shape[2] != tokens:
            raise Unsupported(f"{type(stock).__name__} attends over other tokens than its queries")
        shape = batch, tokens, query.device
        if shape not in self._packings:
            self._packings[shape] = self._pack(*shape)
        queries, keys, layout, real = self._packings[shape]
        if not self.filled and attn_mask is not None and not attn_mask.is_meta:
            self._hidden.append(hides_a_token(attn_mask, real))
        if keys is None and self.is_on_sdpa(layer):
            self.count("sdpa")
            return F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=enable_gqa)
        q, k, v = (_rows(*pair) for pair in ((query, queries), (key, keys), (value, keys)))
        out = self.attend(layer, q, KVSource((k, v)), layout, scale=scale)
        if queries is not None:
            out = out.new_zeros(batch * tokens, *out.shape[1:]).index_copy_(0, queries, out)
        return out.unflatten(0, (batch, tokens)).transpose(1, 2)

    def _pack(self, batch: int, tokens: int, device: torch.device) -> _Packing:
        if len(self.counts) not in (1, batch):  # one prompt may be broadcast
            raise Unsupported(f"the denoiser got {batch} latents but {len(self.counts)} prompts")
        rest = tokens - self.counts.shape[1]
        counts = F.pad(self.counts.expand(batch, -1), (0, rest) if self._text_first else (rest, 0), value=1)
        queries = None if counts.all() else counts.flatten().nonzero()[:, 0].to(device)
        keys = None if (counts == 1).all() else torch.repeat_interleave(counts.flatten()).to(device)
        return _Packing(queries, keys, Layout((counts > 0).sum(1), counts.sum(1), device), (counts > 0).to(device))


def _real_places(keep: Tensor, is_compiled: bool) -> tuple[Any, Tensor]:
    """Returns the real tokens' places among the slots, and each slot's place among those.

    Padding repeats a neighbour.
    """
    rows, slots = (index.clone() for index in keep.nonzero(as_tuple=True))
    back = (keep.flatten().cumsum(0) - 1).clamp(min=0).view(keep.shape).clone()
    for index in (rows, slots, back) if is_compiled else ():
        internals.mark_dynamic(index, index.ndim - 1)
    return (rows, slots), back


def _without_padding(stock: Any, x: Tensor) -> Tensor:
    if (plan := current.plan.value) is None or plan.real_tokens is None:
        return stock(x)
    real, back = plan.real_tokens
    return stock(x[real])[back]


def _any_length(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Marks each size that is a number of tokens as dynamic, unless it is the image's alone, and calls the block."""
    if (plan := current.plan.value) and plan.image_tokens is not None:
        given = tensors((args, kwargs))
        lengths = {x.shape[1] for x in given if x.ndim == 3} - {1, *plan.image_tokens}
        for x in given:
            for dim in (dim for dim, size in enumerate(x.shape) if size in lengths):
                internals.mark_dynamic(x, dim)
    return stock(*args, **kwargs)


class _Kernel(TorchFunctionMode):
    """Replaces SDPA for this thread."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self._attend = attend
        self.calls = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        self.calls += 1
        return self._attend(*args, **kwargs or {})


def hides_a_token(mask: Tensor, real: Tensor) -> Tensor:
    """Returns whether SDPA's mask hides or weights a real key for a real query."""
    hidden = (~mask if mask.dtype == torch.bool else mask != 0) & real[:, None, None]
    return (hidden.any(-1) & real[:, None]).any()


def _rows(heads_first: Tensor, rows: Tensor | None) -> Tensor:
    flat = heads_first.transpose(1, 2).flatten(0, 1)
    return flat if rows is None else flat.index_select(0, rows)


def compact(keep: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Returns each [batch, slots, ...] tensor with every row's kept slots first.

    It is cut to the longest row, and keeps at least one slot.
    """
    for tensor in tensors:
        check_mask(keep, tensor)
    order = (~keep).byte().argsort(stable=True)[:, : max(1, int(keep.sum(1).max()))]
    rows = torch.arange(len(keep), device=order.device)[:, None]
    return [tensor[rows.to(tensor.device), order.to(tensor.device)] for tensor in tensors]


def used_slots(mask: Tensor) -> int:
    """Counts the slots up to the last that any row uses, for models that number their text by its place."""
    return max([1, *(mask.any(0).nonzero()[-1:, 0] + 1).tolist()])


def fold(text: Tensor) -> tuple[Tensor, Tensor]:
    """Returns one token for each run of identical ones, and the runs' lengths. The text must have no positions."""
    starts = F.pad((text[:, 1:] != text[:, :-1]).any(2), (1, 0), value=True)
    counts = torch.zeros_like(starts, dtype=torch.long)
    counts.scatter_add_(1, starts.cumsum(1) - 1, torch.ones_like(counts))
    (folded,) = compact(starts, text)
    return folded, counts[:, : folded.shape[1]]
