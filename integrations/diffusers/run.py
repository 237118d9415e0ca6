"""One call of a pipeline. It owns every cache and history, and only the prompt cache outlives it.

pipe(...) -> Run -> Tracker -> budget -> cfg_parallel -> packing -> kv_cache -> tables -> the model's own forward
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from diffusers.utils.torch_utils import empty_device_cache
from torch import nn

from cfgcache.context import Context
from cfgcache.distributed import Group
from cfgcache.patching import Slot, attribute, method, patched, unpatched

from ..common import modules
from ..common.fallback import attempt, is_out_of_memory, retrying
from . import encoders, internals
from .batching import Arguments
from .branches import DenoiserCall, Forward, Tracker
from .evidence import Evidence
from .layers.budget.follower import Follower
from .layers.budget.loop import Budget
from .layers.cfg_parallel import CfgParallel
from .layers.kv_cache import KVCache
from .layers.layer import CountPasses, Layer
from .layers.packing import Packing
from .layers.tables import Tables
from .layers.turns import later_turn
from .plans import compiled
from .prompt_cache import PromptCacheScope
from .spec import DenoiserSpec, parameter_names

NOTHING_TO_SAVE = "there is nothing exact to save in this call: it has no padding and no repeated work to skip"
NO_PASS = "the block called no denoiser in the thread that opened it"
BUDGET_HINT = "budget=0.5 halves the passes of a run of 20 steps or more, and changes the image a little"
WRONGLY_TRUSTED = (
    "this call is discarded: its denoiser's arguments changed late in the loop, as a patched diffusers function may "
    "make them. Call it again, and cfgcache will compare this pipeline's arguments at every step"
)

_runs: ContextVar[tuple["Run", ...]] = ContextVar("cfgcache runs", default=())  # outermost first
_distrusted: weakref.WeakSet[Any] = weakref.WeakSet()  # pipelines


class Run:
    def __init__(
        self,
        pipe: Any,
        context: Context,
        user_code: bool,
        args: tuple[Any, ...] | None,
        keywords: Arguments,
        group: Group | None,
        follower: Follower | None = None,
    ) -> None:
        """A loop written by hand has no `args`. `calibrate` brings a `follower` of its own."""
        self._pipe, self._context, options = pipe, context, context.options
        self._user_code, self._by_hand = user_code, args is None
        self.thread: int | None = None  # while it is open
        self._evidence = Evidence(trusting=not user_code and pipe not in _distrusted)
        self._tracker = Tracker(context, self._evidence)
        self._follower = follower or (Follower(context) if options.profile else None)
        is_budgeted = options.budget < 1 or self._follower
        self._budget = Budget(pipe, context, args, keywords, self._follower) if is_budgeted else None
        self.keywords = self._budget.watch(keywords) if self._budget else keywords  # to call the pipeline with
        self._group = group if group and group.size > 1 else None
        is_stock = not self._by_hand and modules.library_class(type(pipe), "diffusers") is not None
        self._prompts = PromptCacheScope(context, is_stock)
        self.encoders = encoders.Encoders(self._prompts)
        self._kv_cache = KVCache(context, self._prompts)
        models = {model: name for name, model in vars(pipe).items() if isinstance(model, nn.Module)}
        # diffusers' own guiders and blocks hook the model between its passes.
        may_change = user_code or hasattr(pipe, "guider") or bool(internals.modular_blocks(pipe))
        may_change |= modules.is_patched(type(getattr(pipe, "scheduler", None)), "step", "diffusers")
        may_change |= any(table for model in models for table in modules.hook_tables(model))
        watch_all = bool(self._budget or self._group)
        specs = [DenoiserSpec(name, model, may_change, watch_all) for model, name in models.items()]
        self._note_families([spec for spec in specs if spec.is_denoiser])
        self._layers = {spec: layers for spec in specs if (layers := self._layers_for(spec))}
        self._specs = {spec.module: spec for spec in self._layers}
        self._all_layers = {layer: None for layers in self._layers.values() for layer in layers}
        self._patches = ExitStack()
        self._loops = 0
        self._inside = False  # a model's forward

    @contextmanager
    def scope(self) -> Iterator[None]:
        report = self._context.report
        with self._patches:
            try:
                self.thread = threading.get_ident()
                _runs.set((*_runs.get(), self))
                self._install()
                yield
                self._verify()
                if self._by_hand and self._specs and not report.passes:
                    report.notes.append(NO_PASS)
                elif self._budget:
                    self._budget.finish()
                elif not report.applied:
                    report.notes += [BUDGET_HINT] if report.fallbacks else [NOTHING_TO_SAVE, BUDGET_HINT]
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    self._prompts.give_way()
                raise
            finally:
                self.thread = None  # a generator may close it out of order, or in another context
                _runs.set(tuple(run for run in _runs.get() if run.thread is not None))
                if self._budget:
                    self._budget.end_loop()
                if self._follower:
                    self._follower.release()
                self._release()
                self._tracker.release()

    def is_call_of(self, pipe: Any) -> bool:
        return self._pipe is pipe and not self._by_hand

    def forward(self, module: nn.Module, stock: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        spec = self._specs.get(module)
        # A hook added in mid-call buries our patch, which must not act a second time.
        if self._inside or spec is None or len(args) > len(spec.parameters):
            return stock(*args, **kwargs)
        positional = spec.parameters[: len(args)]

        def run_stock(call: DenoiserCall) -> Any:
            named = dict(call.arguments)
            with compiled.with_room_for_graphs() if spec.compiled else nullcontext():
                if call.turn:
                    return later_turn(spec.model, named)
                with compiled.eagerly(spec.compiled and spec.has_modulation_on_host and not compiled.is_tabled.value):
                    return stock(*[named.pop(name) for name in positional], **named)

        outermost = module.forward
        try:
            self._inside = True
            if reason := attempt(spec.refresh, None)[1]:
                del self._specs[module]
                self._context.fall_back(reason)
                return stock(*args, **kwargs)
            return self._answer(spec, dict(zip(positional, args, strict=True), **kwargs), run_stock)
        finally:
            self._inside = False
            if module.forward != outermost:  # streamed offload rewrites `forward` after its first pass
                self._intercept(module)

    def step(self, scheduler: Any, stock: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        if self._inside:
            return stock(scheduler, *args, **kwargs)
        arguments = dict(zip(parameter_names(unpatched(type(scheduler).step)), args, strict=False), **kwargs)
        if self._tracker.in_step:  # a second scheduler, for sound or actions, ends no step
            self._end_step(scheduler, arguments)
        output = stock(scheduler, *args, **kwargs)
        return self._follower.after_step(arguments, output) if self._follower else output

    def decode(self, stock: Callable[[], Any]) -> Any:
        """Decoding is often a call's memory peak, so only a preview has the caches beside it, and only if it fits."""
        if self._inside:
            return stock()

        def release() -> bool:
            self._release()
            if not (self._budget and self._budget.in_loop):  # a preview must not cost the budget its history
                self._tracker.release()
            return True

        self._verify()
        without_prompts = functools.partial(retrying, stock, self._prompts.give_way)
        if self._user_code and self._tracker.in_loop:
            return retrying(without_prompts, release)
        release()
        return without_prompts()

    def _note_families(self, denoisers: list[DenoiserSpec]) -> None:
        # Under a budget or a group, a model with no exact saving is the usual case, and no cause for a warning.
        context = self._context
        unknown = context.note_fallback if self._budget or context.options.group is not None else context.fall_back
        if not denoisers:
            unknown(f"{type(self._pipe).__name__} has no unet or transformer")
        for spec in denoisers:
            if not spec.family:
                unknown(f"{type(spec.model).__name__} is not of a supported family")
        context.report.families = list(dict.fromkeys(spec.family.name for spec in denoisers if spec.family))

    def _layers_for(self, spec: DenoiserSpec) -> list[Layer]:
        options, layers = self._context.options, list[Layer]()
        if self._group and spec.time and not spec.is_controlnet:
            layers.append(CfgParallel(self._context, self._group))
        family = spec.family
        if family and (family.pack or family.in_turns) and options.pack and not options.runs_conditional_alone:
            layers.append(Packing(self._context))
        if family:
            layers.append(self._kv_cache)
        if family and family.modulation and options.tables:
            layers.append(Tables(self._context, self._pipe, family.modulation, self._prompts))
        budget = [self._budget] if self._budget and spec.time else []
        is_watched = budget or layers or (options.prompt_cache and spec.is_denoiser)
        return [*budget, CountPasses(self._context), *layers] if is_watched else []

    def _answer(self, spec: DenoiserSpec, arguments: Arguments, stock: Forward) -> Any:
        self._evidence.trusting &= not spec.hooks
        if self._tracker.opens_step(spec, arguments):
            self._end_step(None, {})
        report = self._context.report
        built = report.caches_built
        call = self._tracker.recognise(spec, arguments)
        if self._user_code and self._loops != self._tracker.loops:  # between loops it may write through `.data`
            self._loops = self._tracker.loops
            self._release()
        output = self._descend(self._layers[spec], stock, call)
        if self._tracker.steady_steps < 3 or report.caches_built > built:
            held = self._tracker.nbytes + sum(layer.nbytes for layer in self._all_layers)
            if held > report.cache_bytes and spec.family:
                self._context.note_cache(held, self._kv_cache.caches)
        return output

    def _descend(self, layers: list[Layer], stock: Forward, call: DenoiserCall) -> Any:
        """A layer that fails is dropped, and the call goes on without it."""
        layers = [layer for layer in layers if layer in self._layers[call.spec]]
        if not layers:
            return stock(call) if self._kv_cache in self._layers[call.spec] else self._with_room(stock, call)
        layer, forward = layers[0], functools.partial(self._descend, layers[1:], stock)
        answer: Forward = functools.partial(layer, forward=forward)
        if layer is self._kv_cache:
            answer = functools.partial(self._with_room, answer)
        if call.is_packed:
            return answer(call)
        # A block cache would count a pass that is run again.
        output, reason = attempt(lambda: answer(call), None if call.spec.block_cache else layer.out_of_memory)
        if reason is None:
            return output
        if layer in self._layers[call.spec]:  # or else a layer below has taken it along, and said why
            dropped = [each for each in self._layers[call.spec] if each is layer or isinstance(layer, each.needs)]
            self._layers[call.spec] = [each for each in self._layers[call.spec] if each not in dropped]
            for each in dropped:
                each.release()
            empty_device_cache()
            layer.fall_back(call, reason)
        return forward(call)

    def _with_room(self, forward: Forward, call: DenoiserCall) -> Any:
        if not self._prompts.cache or call.spec.block_cache or call.turn is not None:
            return forward(call)
        return retrying(lambda: forward(call.with_own_lists()), self._prompts.give_way)

    def _end_step(self, scheduler: Any, arguments: Arguments) -> None:
        self._prompts.is_stock &= not self._user_code
        self._tracker.end_step(scheduler, arguments)
        for layer in self._all_layers:
            layer.end_step(scheduler, arguments)

    def _verify(self) -> None:
        if not self._evidence.held():
            _distrusted.add(self._pipe)
            raise RuntimeError(WRONGLY_TRUSTED)

    def _release(self) -> None:
        for layer in self._all_layers:
            layer.release()

    def _install(self) -> None:
        for module in self._specs:
            self._intercept(module)
        parts = list(vars(self._pipe).values()) if self._specs or self._prompts.cache else []
        decoders = [part for part in parts if isinstance(part, nn.Module) and hasattr(part, "decode")]
        schedulers = [part for part in parts if hasattr(type(part), "step") and hasattr(part, "set_timesteps")]
        slots = [*(attribute(decoder, "decode", _decode) for decoder in decoders), *map(_step_slot, schedulers)]
        for entry in encoders.entries(self._pipe) if self._prompts.cache else ():
            slots.append(attribute(entry.module, entry.method, functools.partial(_encode, entry)))
        self._patches.enter_context(patched(slots))

    def _intercept(self, module: nn.Module) -> None:
        slot = attribute(module, modules.entry_point(module), functools.partial(_forward, module))
        self._patches.enter_context(patched([slot]))


def current_run() -> Run | None:
    """This task's innermost. A run serves one thread, though `to_thread` hands its context on."""
    for run in () if torch.compiler.is_compiling() else reversed(_runs.get()):
        if run.thread == threading.get_ident():
            return run
    return None


def _encode(entry: encoders.Entry, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run.encoders(entry, stock, args, kwargs) if (run := current_run()) else stock(*args, **kwargs)


def _forward(module: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run.forward(module, stock, args, kwargs) if (run := current_run()) else stock(*args, **kwargs)


def _step_slot(scheduler: Any) -> Slot:
    def around(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _step(lambda _, /, *args, **kwargs: stock(*args, **kwargs), scheduler, *args, **kwargs)

    return attribute(scheduler, "step", around) if "step" in vars(scheduler) else method(type(scheduler), "step", _step)


def _step(stock: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run.step(scheduler, stock, args, kwargs) if (run := current_run()) else stock(scheduler, *args, **kwargs)


def _decode(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run.decode(lambda: stock(*args, **kwargs)) if (run := current_run()) else stock(*args, **kwargs)
