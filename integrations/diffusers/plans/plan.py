"""What is kept for one condition, and how a pass runs under it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cfgcache.attention import KVSource, Layout, attend
from cfgcache.cache import NaiveCache
from cfgcache.facts import Fact
from cfgcache.patching import Slot, attribute, patched

from ...common import modules
from ...common.changes import Parts
from ...common.fallback import Unsupported
from ...common.trees import nbytes
from ..model.family import Stage
from ..passes import current
from ..passes.batching import Arguments
from ..passes.branches import DenoiserCall, Forward
from . import compiled

Patches = dict[nn.Module, Callable[..., Any]]  # each is called with the module's forward, then its arguments

BranchKV = list[NaiveCache]  # one branch's K/V: of its text, and of whatever else it attends to


class Plan:
    """Fills a cache in the first pass, which later passes read. This base keeps only text stages."""

    advice = ""  # for a user whose prompt cache misses
    # What compiled code reads of the pass that it is in:
    outputs = 0  # of a layer whose whole processor is served, each shaped as its tensor argument at that place
    natives: dict[type, Any] | None = None  # the processors by class, if only their kernel is served
    real_tokens: tuple[Any, Tensor] | None = None  # the places of the text's tokens among its slots, and back
    image_tokens: Any = None  # the one length that does not vary with the prompt, if others do

    def __init__(self, call: DenoiserCall, text_stages: tuple[Stage, ...] = ()) -> None:
        assert call.spec.family
        self.survey = call.survey
        self.context = call.context
        self.family = call.spec.family
        # A distilled Flux3's text blocks read the timestep that the step jumps to.
        is_timed = any(call.spec.moves(name) and call.arguments.get(name) is not None for name in self.family.condition)
        self.text_stages = () if is_timed else (*self.family.text_stages, *text_stages)
        self.stages: dict[Any, Any] = {}  # the text stages' outputs
        self.applied: list[str] = []  # its savings, in the report's words
        self.filled = False
        self.patches: Patches = {}  # of the stages, during a pass

    @property
    def saves(self) -> bool:
        return bool(self.applied or self.text_stages or self.family.image_inputs)

    @property
    def is_active(self) -> bool:
        """Returns whether the plan changes a pass.

        With no padding to drop, it still drops the mask, under which SDPA cannot use its fastest kernel.
        """
        return self.saves or isinstance(self, AttentionPlan)

    @property
    def keeps_outputs(self) -> bool:
        """Returns whether later passes read something that the first one computed."""
        return bool(self.text_stages) or (isinstance(self, AttentionPlan) and self.replaces_processor)

    @property
    def caches(self) -> list[NaiveCache]:
        return [part for part in vars(self).values() if isinstance(part, NaiveCache)]

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches) + nbytes(vars(self))

    def sources(self) -> Parts:
        """Returns the modules that make what is kept: the text stages, and all that may precede a stack of blocks."""
        if not self.text_stages:
            return ()
        stages = [module for chain in self.survey.chains(self.text_stages) for module in chain]
        before = modules.walk(self.survey.parts(self.family.sources), lambda _, part: isinstance(part, nn.ModuleList))
        return *before, *modules.walk(stages)

    def obstacle(self, call: DenoiserCall) -> str | None:
        """Returns what in the way that the model is run rules this plan out, or None."""
        if self.survey.block_cache:
            return f"the denoiser has a cache of its own ({self.survey.block_cache}), which needs the padded shapes"
        return None

    def adopt(self, parts: list["Plan"]) -> None:
        """Takes over the caches of the branches that this plan packs, if that spares its first pass much."""

    def branch_keys(self, call: DenoiserCall) -> list[Any]:
        """Returns the values that each branch's K/V are made from, or nothing if they cannot outlive the call."""
        return []

    def restore(self, found: list[BranchKV | None]) -> list[BranchKV | None]:
        """Starts from what earlier calls kept, and returns the part that it uses."""
        raise NotImplementedError

    def branches(self) -> list[BranchKV]:
        """Returns each branch's K/V after the first pass, for the prompt cache, or nothing if they are incomplete."""
        raise NotImplementedError

    def prepare(self, arguments: Arguments) -> Arguments:
        """Returns those of the denoiser's arguments that change, with their new values."""
        return {}

    def finish(self, output: Any) -> Any:
        """Returns what stock would have returned, given what the model did."""
        return output

    def comparable(self, output: Any) -> Any:
        """Returns the part of an output that the pipeline reads."""
        return output

    def slots(self) -> list[Slot]:
        """Returns what is patched on the model during a pass."""
        return []

    def run(self, call: DenoiserCall, forward: Forward, patches: Patches) -> Any:
        self.survey = call.survey
        arguments = call.with_own_lists().arguments
        slots = [*self.slots(), *(self.survey.patch(module, _stage, module) for module in patches)]
        # A graph that held the stages would serve only this pass.
        is_once = self.survey.compiled_whole and bool(patches and self.text_stages) and not self.filled
        call = replace(call, arguments=arguments | self.prepare(arguments))
        self.patches = patches
        with current.plan.set(self), patched(slots), compiled.eagerly(is_once):
            output = self.finish(self.forward(call, forward))
        self.filled = True
        self.patches = {}
        return output

    def forward(self, call: DenoiserCall, forward: Forward) -> Any:
        return forward(call)

    def work(self, first: bool) -> float:
        """Estimates a pass's arithmetic as a share of stock's."""
        return 1.0

    def record(self, first: bool) -> None:
        """Puts a pass in the report."""
        if self.stages or self.caches:
            if first:
                self.context.report.caches_built += 1
            else:
                self.context.report.passes_from_cache += 1


class AttentionPlan(Plan):
    """Answers for the processors of the family's attention layers."""

    replaces_processor = True  # rather than only its kernel
    outputs = 1

    def __init__(self, call: DenoiserCall, stock_tokens: int, tokens: int) -> None:
        """Takes two counts of the condition's tokens: stock's in every pass, and this plan's in its first."""
        super().__init__(call)
        self.stock_tokens = stock_tokens
        self.tokens = tokens
        self._image = call.image_tokens
        self.cache = self.new_cache()
        self.served = set[int]()  # the layers that this pass has reached

    def attention(self, stock: Any, attn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Computes one layer's attention in place of `stock`, which is `attn`'s processor."""
        raise NotImplementedError

    def obstacle(self, call: DenoiserCall) -> str | None:
        if self.survey.compiled and self.survey.block_cache:  # a skipped layer would look like one that the graph hid
            return f"the denoiser is compiled and has a cache of its own ({self.survey.block_cache})"
        # Compiled code scales its LoRA layers only within the graph, which our layers run outside of.
        settings = (value or {} for name, value in call.arguments.items() if name.endswith("attention_kwargs"))
        if self.survey.compiled_whole and any(keywords.get("scale", 1) != 1 for keywords in settings):
            return "the denoiser is compiled whole and given a LoRA scale; set it with set_adapters"
        return None

    def new_cache(self) -> NaiveCache:
        return NaiveCache(len(self.survey.layers), kv_bits=self.context.options.kv_bits)

    def slots(self) -> list[Slot]:
        layers = self.survey.layers.items()
        is_traced = self.survey.compiled
        return [attribute(attn, "processor", _attention, compiled.token(n), is_traced=is_traced) for attn, n in layers]

    def forward(self, call: DenoiserCall, forward: Forward) -> Any:
        self.served = set()
        output = forward(call)
        # A graph that went past us gave the plan's arguments to stock's attention.
        if self.survey.compiled and len(self.served) < len(self.survey.layers):
            raise Unsupported("the compiled denoiser does not call cfgcache's attention")
        return output

    def serve(self, layer: int, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Computes one layer's attention for a compiled graph."""
        attn = list(self.survey.layers)[layer]
        return attn.processor(attn, *args, **kwargs)

    def work(self, first: bool) -> float:
        """Estimates a pass's arithmetic by its tokens, for a condition that passes the same layers as the image."""
        return (self._image + self._computed(first)) / (self._image + self.stock_tokens)

    def _computed(self, first: bool) -> int:
        return self.tokens if first or not self.replaces_processor else 0

    def record(self, first: bool) -> None:
        super().record(first)
        self.context.report.stock_condition_tokens += self.stock_tokens
        self.context.report.condition_tokens += self._computed(first)
        for saving in self.applied:
            self.context.state(Fact.SAVING, saving)

    def is_on_sdpa(self, layer: int) -> bool:
        """Returns whether a batch of equal lengths goes to SDPA, so that a plan may call that itself."""
        return not self.survey.backends[layer] and self.context.options.backend in ("auto", "sdpa")

    def count(self, backend: str) -> None:
        tally = self.context.report.attention_calls
        tally[backend] = tally.get(backend, 0) + 1

    def attend(self, layer: int, q: Tensor, source: KVSource, layout: Layout, **options: Any) -> Tensor:
        if self.context.options.kv_bits and source.prefix():
            self.context.record_quantised()
        if (chosen := self.survey.backends[layer]) is None:
            tally = self.context.report.attention_calls
            return attend(q, source, layout, backend=self.context.options.backend, tally=tally, **options)
        self.count(f"diffusers {chosen}")
        return _dispatch(chosen, q, source, layout, options.get("scale"))


def check_unused(processor: Any, args: tuple[Any, ...], kwargs: Arguments) -> None:
    """Raises `Unsupported` if a processor is given any of these further arguments, which a plan does not read."""
    for value in (*args, *kwargs.values()):
        if value is not None:
            what = next((name for name in kwargs if kwargs[name] is value), "a further argument")
            raise Unsupported(f"{type(processor).__name__} is given {what}, which cfgcache does not handle")


def skip_if_empty(owner: nn.Module, name: str, width: int) -> Slot:
    """Returns a slot that skips a child on an input with no tokens.

    Some quantised linear layers fail on one, which stock never gives them.
    """
    return attribute(owner, name, _unless_empty, width)  # a patch of its `forward` would compile anew in each pass


def _unless_empty(width: int, stock: Any, x: Tensor) -> Tensor:
    return stock(x) if x.shape[-2] else x.new_empty(*x.shape[:-1], width)


def _dispatch(backend: str, q: Tensor, source: KVSource, layout: Layout, scale: float | None) -> Tensor:
    """Calls diffusers' kernel on each dense batch. No plan is causal, and none has a bias under such a backend."""
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    k, v = source.packed(layout)
    parts = []
    for group in layout.groups:
        spans = (q, group.q_start, group.q_len), (k, group.k_start, group.k_len), (v, group.k_start, group.k_len)
        queries, *keys = (x[start : start + group.size * n].unflatten(0, (group.size, n)) for x, start, n in spans)
        if group.k_len == 1:  # cuDNN refuses one key, and two equal ones give the same result
            keys = [torch.cat([x, x], 1) for x in keys]
        out = dispatch_attention_fn(queries, *keys, scale=scale, enable_gqa=q.shape[1] != k.shape[1], backend=backend)
        parts.append(out.flatten(0, 1))
    return torch.cat(parts)


def _attention(token: Tensor, stock: Any, attn: Any, /, *args: Any, **kwargs: Any) -> Any:
    plan = current.plan.value
    if not isinstance(plan, AttentionPlan):
        return stock(attn, *args, **kwargs)
    if torch.compiler.is_compiling():
        if plan.natives is not None:
            with compiled.Kernel(token):
                return plan.natives[type(stock)](attn, *args, **kwargs)
        return compiled.call(token, plan.outputs, args, kwargs) if plan.outputs else stock(attn, *args, **kwargs)
    if attn not in plan.survey.layers:
        return stock(attn, *args, **kwargs)
    plan.served.add(id(attn))
    return plan.attention(stock, attn, *args, **kwargs)


def _stage(module: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    patch = None if current.plan.value is None else current.plan.value.patches.get(module)
    return stock(*args, **kwargs) if patch is None else patch(stock, *args, **kwargs)
