"""What a model family declares, and what its plan for one condition must do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from cfgcache.attention import KVSource, Layout, attend
from cfgcache.cache import NaiveCache
from cfgcache.context import Context

from ..common.fallback import Unsupported
from ..common.hooks import tensors

Arguments = dict[str, Any]  # a denoiser call's arguments, by name
# A pattern for module names, where each match is a stage and a ModuleList is a chain; or the names of one chain.
Stage = str | tuple[str, ...]

TEXT, MASK = "encoder_hidden_states", "encoder_attention_mask"
PACKING = "cfgcache packing"  # an argument from a family's `pack` to its plan, which the model never sees


def check_mask(mask: Tensor, text: Tensor) -> None:
    if mask.shape != text.shape[:2]:
        raise Unsupported("the text mask is not a [batch, tokens] array")


class Plan:
    """Everything kept for one condition. The first pass fills the cache, and later passes read it."""

    stock_tokens = 0  # condition tokens that stock computes in every pass
    tokens = 0  # those that the first pass computes here
    recurs = False  # later passes compute them again
    text_stages: tuple[Stage, ...] = ()  # beyond the family's
    # A layer's outputs, each shaped as its tensor argument at that place. 0: the plan cannot serve a compiled model.
    outputs = 0
    keeps_block_shapes = False  # every module that a block cache hooks returns what it would under stock
    chosen: str | None = None  # diffusers' attention back end for the layer at hand, if the user set one

    def __init__(self, call: Context, num_layers: int) -> None:
        self.call = call
        self.cache = NaiveCache(num_layers, kv_bits=call.options.kv_bits)
        self.applied: list[str] = []  # its savings, in the report's words
        self.stages: dict[Any, Any] = {}  # the outputs of the text stages

    def arguments(self, arguments: Arguments, first: bool) -> Arguments:
        """Those of the denoiser's arguments that change, with their new values."""
        return {}

    def hold_shapes(self) -> None:
        """Keep the arguments' shapes as steady as stock's, since a compiled model builds a graph for each."""

    def adopt(self, branches: list["Plan"]) -> bool:
        """Take over the caches of the branches that this plan packs, if that spares its first pass much."""
        return False

    def output(self, output: Any) -> Any:
        """What stock would have returned, given what the model did."""
        return output

    def process(self, layer: int, stock: Any, attn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the attention processor `stock`."""
        return stock(attn, *args, **kwargs)

    @property
    def caches(self) -> list[NaiveCache]:
        return [part for part in vars(self).values() if isinstance(part, NaiveCache)]

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches) + sum(tensor.nbytes for tensor in tensors(vars(self)))

    def attend(self, q: Tensor, source: KVSource, layout: Layout, **options: Any) -> Tensor:
        if self.call.options.kv_bits and source.prefix():
            self.call.note_quantised()
        backend, tally = self.call.options.backend, self.call.report.attention_calls
        if self.chosen is None:
            return attend(q, source, layout, backend=backend, tally=tally, **options)
        tally[f"diffusers {self.chosen}"] = tally.get(f"diffusers {self.chosen}", 0) + 1
        return _dispatch(self.chosen, q, source, layout, options.get("scale"))


def _dispatch(backend: str, q: Tensor, source: KVSource, layout: Layout, scale: float | None) -> Tensor:
    """diffusers' kernel on each dense batch. No plan is causal, and none has a bias under such a back end."""
    k, v = source.packed(layout)
    parts = []
    for size, q_len, k_len, q_start, k_start, *_ in layout.groups:
        spans = (q, q_start, q_len), (k, k_start, k_len), (v, k_start, k_len)
        batch = [x[start : start + size * length].unflatten(0, (size, length)) for x, start, length in spans]
        out = dispatch_attention_fn(*batch, scale=scale, enable_gqa=q.shape[1] != k.shape[1], backend=backend)
        parts.append(out.flatten(0, 1))
    return torch.cat(parts)


def _plain_plan(model: Any, arguments: Arguments, call: Context, num_layers: int) -> Plan:
    return Plan(call, num_layers)


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    model: type[nn.Module]  # matched exactly: a subclass may do anything
    latents: str = "hidden_states"
    time: str = "timestep"

    layers: str = ""  # a pattern for the names of the attention modules that the plan serves
    processors: tuple[type, ...] = ()  # the exact classes that the plan may stand in for
    sources: tuple[str, ...] = ("",)  # modules outside those layers whose weights shape what is kept ("" is all)
    condition: tuple[str, ...] = ()  # arguments that the plan and text stages read; copied, and compared at each pass
    bulky: tuple[str, ...] = ()  # further such arguments, too large to copy, which no callback can reach
    plan: Callable[[Any, Arguments, Context, int], Plan] = _plain_plan  # (model, arguments, call, layers)

    text_stages: tuple[Stage, ...] = ()  # read nothing but `condition` and `bulky`
    # (model, arguments): the stages that read nothing but `image_inputs`, or None if no call like this has any.
    image_stages: Callable[[Any, Arguments], tuple[Stage, ...] | None] = lambda model, arguments: None
    image_inputs: tuple[str, ...] = ()
    checked: bool = False  # compare each stage's own inputs too, at the price of a copy and a wait for the device

    # Joins sibling calls' arguments, other than latents and time, given the rows of one call.
    pack: Callable[[list[Arguments], int], Arguments] | None = None
    # Some rows of the batched arguments that are neither stacked nor listed by row, to run them alone.
    take_rows: Callable[[Arguments, slice], Arguments] | None = None
