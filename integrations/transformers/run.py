"""One call of `generate`. Stock prepares it and runs the decoding loop; we answer the loop's forwards."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import LogitsProcessorList

from cfgcache.context import Begin, Context
from cfgcache.facts import Fact
from cfgcache.patching import patched

from ..common.fallback import Unsupported
from ..common.modules import is_compiled
from . import attention, internals, linear, support
from .branches import Branches
from .internals import CACHE
from .negatives import Negatives
from .packed import Packed
from .request import read_request

_OWN_LOOP = "the call has a decoding loop of its own"


@dataclass
class Carried:
    """Holds what passes from one call of an enabled model to the next."""

    largest: list[int] = field(default_factory=lambda: [0, 0])  # static capacities at which a step has been compiled
    negatives: weakref.WeakKeyDictionary[Any, Any] = field(default_factory=weakref.WeakKeyDictionary)  # by stock cache


def generate(model: Any, stock: Any, begin: Begin, carried: Carried, args: Any, kwargs: Any) -> Any:
    configs = [*args[1:2], kwargs.get("generation_config"), getattr(model, "generation_config", None)]

    def setting(name: str) -> Any:
        return kwargs.get(name, next((v for c in configs if (v := getattr(c, name, None)) is not None), None))

    if setting("is_assistant"):  # a draft for another call, whose report this must not replace
        return stock(*args, **kwargs)
    with begin(model) as context:
        context.is_streamed = kwargs.get("streamer") is not None
        run = _run_for(model, context, carried, setting)
        return run.generate(args, kwargs) if run else stock(*args, **kwargs)


def _run_for(model: Any, context: Context, carried: Carried, setting: Callable[[str], Any]) -> "Run | None":
    run = None
    if setting("guidance_scale") in (None, 1):
        context.state(Fact.LEFT_TO_STOCK, "the call has no guidance_scale other than 1, so there is no CFG to speed up")
    elif context.options.pack is False:
        context.state(Fact.LEFT_TO_STOCK, "pack is False")
    else:
        try:
            if setting("custom_generate") is not None or setting("cache_implementation") == "paged":
                raise Unsupported(f"{_OWN_LOOP} (custom_generate, or continuous batching)")
            run = Run(model, context, carried)
        except Unsupported as error:
            context.state(Fact.FALLBACK, str(error))
    if run is None:
        return None
    if context.options.prompt_cache:
        context.state(
            Fact.NOTE, "prompt_cache is for diffusion pipelines; to reuse a prompt, pass generate's cache back"
        )
    if context.options.predicts:
        context.state(
            Fact.OVERSPEND, "a budget or a psnr is for diffusion pipelines, and generate has no passes to predict"
        )
    if context.options.group is not None:
        context.state(
            Fact.FALLBACK, "group (CFG parallel) is for diffusion pipelines", "running both branches on every rank"
        )
    return run


class Run:
    def __init__(self, model: Any, context: Context, carried: Carried) -> None:
        self._model = model
        self._context = context
        self._carried = carried
        self._family = support.family(model)
        self._hooked = support.hooked_module(model)
        self._view: Any = None

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._context.report.families.append(self._family)
        try:
            self._view = internals.patched_view(self._model, self)
            output = type(self._model).generate(self._view, *args, **kwargs)
        finally:
            self._view = None  # a cycle would keep the model alive
        if (report := self._context.report).passes:
            report.work = report.forwards / report.passes
        elif not report.fallbacks:
            self._context.state(Fact.FALLBACK, _OWN_LOOP)
        return output

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get(CACHE)
        return cache.forward(kwargs) if isinstance(cache, Branches) else self._model(*args, **kwargs)

    def loop(self, stock: Callable[..., Any], drafts: bool, input_ids: Tensor, arguments: dict[str, Any]) -> Any:
        model = self._model
        context = self._context
        config = arguments["generation_config"]
        try:
            request = read_request(self._view, input_ids, arguments, drafts)
            compiled = self._compiled_step(request.static, arguments)
        except Unsupported as error:
            context.state(Fact.FALLBACK, str(error))
            request = None
        if request is None:
            return stock(model, input_ids, **arguments)

        cache = arguments[CACHE]
        outlives = bool(config.return_dict_in_generate or internals.is_users(cache))
        negatives = Negatives(model, context, request, self._carried.negatives, cache if outlives else None)
        packed = Packed(model, context, request, self._hooked, compiled, self._carried.largest, cache, negatives)
        branches = Branches(model, context, request, packed, cache)
        processors = LogitsProcessorList([branches.mix, *arguments["logits_processor"][1:]])
        keep = False
        try:
            # Ranks that measured their matmuls differently could round their way to different tokens.
            flips = () if compiled or internals.is_tensor_parallel(model) else linear.slots(model)
            with patched([attention.slot(), *flips]):
                output = stock(self._view, input_ids, **arguments | {CACHE: branches, "logits_processor": processors})
            sequences = output.sequences if config.return_dict_in_generate else output
            packed.keep_negatives(None if config.num_beams > 1 else sequences[:, input_ids.shape[1] :])
            keep = outlives
        finally:
            branches.close(keep)
        if config.return_dict_in_generate:
            output[CACHE] = cache
        return output

    def _compiled_step(self, static: bool, arguments: dict[str, Any]) -> Callable[..., Any] | None:
        """Returns the compiled model if stock's decode step would be compiled, or else None."""
        model = self._model
        config = arguments["generation_config"]
        by_user = is_compiled(model)
        if by_user and not static:
            raise Unsupported('the model is compiled; pass cache_implementation="static" to compile both branches')
        if not by_user and not internals.would_compile(model, arguments, config):
            return None
        if self._hooked:
            raise Unsupported(f"{self._hooked} has a forward hook, which must see stock's calls")
        return model if by_user else model.get_compiled_call(config.compile_config)
