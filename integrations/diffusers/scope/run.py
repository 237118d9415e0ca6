"""One call of a pipeline. It owns every cache and history, and only the prompt cache outlives it.

pipe(...) -> Run -> Tracker -> budget -> cfg_parallel -> packing -> kv_cache -> modulation -> the model's own forward
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from diffusers.utils import BaseOutput
from torch import nn

from cfgcache.context import Context
from cfgcache.distributed import Group
from cfgcache.facts import Fact
from cfgcache.patching import unpatched

from ...common import modules
from ...common.changes import States
from ...common.fallback import as_unsupported, attempt, is_out_of_memory, retrying
from ..audits.target import Target
from ..families import specs_of
from ..internals import is_interrupted
from ..layers import blockwise
from ..layers.budget.loop import Budget
from ..layers.budget.observer import Observer
from ..layers.budget.planner import ChoosePolicy, Planner
from ..layers.budget.setting import named_arguments
from ..layers.stack import LayerStack
from ..model.spec import DenoiserSpec, parameter_names
from ..model.survey import Survey
from ..passes import current
from ..passes.batching import Arguments
from ..passes.branches import DenoiserCall, Tracker
from ..passes.comparisons import Comparisons
from ..plans import compiled
from ..prompt_cache.encoders import Encoders
from ..prompt_cache.scope import PromptCacheScope
from .advice import next_step
from .callbacks import watch_for_edits
from .interception import Interception
from .user_code import UserCode

NOTHING_TO_SAVE = "there is nothing exact to save in this call: it has no padding and no repeated work to skip"
NO_PASS = "the block called no denoiser in the thread that opened it"


class Run:
    def __init__(
        self,
        pipe: Any,
        context: Context,
        user_code: UserCode,
        args: tuple[Any, ...] | None,
        keywords: Arguments,
        group: Group | None,
        comparisons: Comparisons,
        policy: ChoosePolicy | None = None,
        observer: Observer | None = None,
    ) -> None:
        """Sets up the layers for one call.

        A loop written by hand has no `args`. A tool may bring a `policy` and an `observer`.
        """
        self.pipe = pipe
        self.by_hand = args is None
        options = context.options
        self._context = context
        self._user_code = user_code
        self._comparisons = comparisons
        self._states = States()
        self._tracker = Tracker(context, comparisons, user_code, self._states)
        ranks = group if group and group.size > 1 else None
        self.target = self._budget = None
        if options.psnr:
            self.target = Target(pipe, context, named_arguments(pipe, args, keywords), user_code, ranks)
        if options.predicts or policy:
            planner = Planner(pipe, context, args, keywords, policy, self.target)
            self._budget = Budget(context, planner, observer, ranks)
        self._prompts = PromptCacheScope(context, self._states)
        self.encoders = Encoders(self._prompts, user_code)
        self._stack = LayerStack(pipe, context, self._prompts, self._budget, ranks, observer)
        specs = list({spec.module: spec for spec in specs_of(pipe)}.values())  # one model may have two names
        self._note_families([spec for spec in specs if spec.is_denoiser])
        self._specs = {spec.module: spec for spec in specs if self._stack.add(spec)}
        # A survey finds the hooks within those models. A ControlNet runs between their passes.
        others = [spec.module for spec in specs if spec.time and spec.module not in self._specs]
        in_loop = any(map(modules.has_users_hook, [*self._specs, *modules.walk(others)]))
        if in_loop or any(modules.has_users_hook(spec.module) for spec in specs):
            user_code.note_hook(in_loop)
        self._edit_watch = None
        if user_code.between_steps and not user_code.may_edit_model:
            self._edit_watch = watch_for_edits(pipe, list(self._specs), keywords)
            user_code.may_edit_model = self._edit_watch is None
        self._surveys: dict[DenoiserSpec, Survey] = {}
        self._interception = Interception(self)
        self._inside = False  # true during a model's forward
        self._rows = 0  # how many the pipeline has asked its denoisers for
        self._delivered: int | None = None  # how many samples the call returned

    @contextmanager
    def scope(self) -> Iterator[None]:
        report = self._context.report
        try:
            with self._interception.installed(list(self._specs), self._prompts.cache):
                yield
            if self.by_hand and self._specs and not report.passes:
                self._context.state(Fact.NOTE, NO_PASS)
            elif self._budget:
                self._budget.finish(self._delivered)
            elif not (report.applied or report.fallbacks):
                self._context.state(Fact.NOTE, NOTHING_TO_SAVE)
            report.next_step = self._next_step()
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                self._prompts.give_way()
            raise
        finally:
            report.cancelled = not self.by_hand and is_interrupted(self.pipe)
            rows_saved = self._stack.kv_cache.rows_saved - self._context.rows_checked
            report.work = max(report.spent - rows_saved / max(self._rows, 1), 0)
            if self._budget:
                self._budget.close()
            self._release()
            del self._interception  # a cycle would keep the pipeline alive

    def note_result(self, result: Any) -> None:
        first: Any = result[0] if isinstance(result, (tuple, BaseOutput)) and len(result) else None
        self._delivered = len(first) if isinstance(first, list) or getattr(first, "ndim", 0) > 0 else None

    def forward(self, module: nn.Module, stock: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        spec = self._specs.get(module)
        # A hook added in mid-call buries our patch, which must not act a second time.
        if self._inside or spec is None or len(args) > len(spec.parameters):
            return stock(*args, **kwargs)
        outermost = module.forward
        positional = spec.parameters[: len(args)]
        try:
            self._inside = True
            arguments = dict(zip(positional, args, strict=True), **kwargs)
            if self._tracker.opens_step(spec, arguments):
                self._end_step(None, {})
            survey, reason = attempt(partial(self._survey, spec), None)
            if reason:
                del self._specs[module]
                self._context.state(Fact.FALLBACK, reason)
                return stock(*args, **kwargs)
            return self._answer(survey, arguments, partial(_run_stock, stock, positional))
        finally:
            self._inside = False
            if module.forward != outermost:  # streamed offload rewrites `forward` after its first pass
                self._interception.intercept(module)

    def step(self, scheduler: Any, stock: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        if self._inside:
            return stock(scheduler, *args, **kwargs)
        self._user_code.note_caller()
        arguments = dict(zip(parameter_names(unpatched(type(scheduler).step)), args, strict=False), **kwargs)
        if self._tracker.in_step:  # a second scheduler, for sound or actions, ends no step
            self._end_step(scheduler, arguments)
        elif self._budget:
            self._budget.before_further_step(scheduler, arguments)
        output = stock(scheduler, *args, **kwargs)
        return self._budget.after_step(arguments, output) if self._budget else output

    def call_back(self, callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        watched = partial(self._watched, callback)
        if self._budget:
            watched = partial(self._budget.call_back, watched)
        if self.target:
            watched = partial(self.target.call_back, watched)
        return watched(*args, **kwargs)

    def decode(self, stock: Callable[[], Any]) -> Any:
        """Frees the caches and decodes.

        Decoding is often a call's memory peak, so only a preview has the caches beside it, and only if it fits.
        """
        if self._inside:
            return stock()
        without_prompts = partial(retrying, stock, self._prompts.give_way)
        if self._user_code.between_steps and self._tracker.in_loop:
            return retrying(without_prompts, self._release)
        self._release()
        self._comparisons.settle()
        return without_prompts()

    def _watched(self, callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a callback and watches it for edits. The model goes unchecked until one may have edited it."""
        user_code = self._user_code
        user_code.may_have_run = True
        if user_code.may_edit_model or self._edit_watch is None:
            result = callback(*args, **kwargs)
        else:
            result, may_have_edited = self._edit_watch.run(partial(callback, *args, **kwargs), (args, kwargs))
            user_code.may_edit_model |= may_have_edited
        if user_code.may_edit_model:
            self._distrust_models()
        self._interception.intercept_schedulers()
        return result

    def _distrust_models(self) -> None:
        self._states.forget()
        for survey in self._surveys.values():
            survey.is_stale = True

    def _note_families(self, denoisers: list[DenoiserSpec]) -> None:
        context = self._context
        if not denoisers:
            context.state(Fact.UNKNOWN_MODEL, f"{type(self.pipe).__name__} has no unet or transformer")
        for spec in denoisers:
            if not spec.family:
                context.state(Fact.UNKNOWN_MODEL, f"{type(spec.model).__name__} is not of a supported family")
        context.report.families = list(dict.fromkeys(spec.family.name for spec in denoisers if spec.family))

    def _next_step(self) -> str | None:
        if not self._tracker.step or any(each.block_cache for each in self._surveys.values()):
            return None
        return next_step(self._context.report, self._tracker.step)

    def _survey(self, spec: DenoiserSpec) -> Survey:
        """Returns the model's survey, taken anew if the user's code may have changed it since the last pass."""
        user_code = self._user_code
        survey = self._surveys.get(spec)
        user_code.note_caller()
        if user_code.between_passes:
            self._states.forget()
        if survey and survey.is_stale:
            self._interception.intercept_schedulers()
        if survey is None or user_code.between_passes or user_code.is_modular or survey.is_stale:
            with as_unsupported(f"cfgcache cannot inspect this {type(spec.model).__name__}"):
                survey = self._surveys[spec] = Survey(spec, survey)
        if survey.has_hooks:
            user_code.note_hook(in_loop=True)
        self._comparisons.trusting &= not user_code.between_steps
        return survey

    def _answer(self, survey: Survey, arguments: Arguments, stock: Callable[[DenoiserCall], Any]) -> Any:
        report = self._context.report
        built = report.caches_built
        call = self._tracker.recognise(survey, arguments)
        if not survey.spec.is_controlnet:
            self._rows += call.rows
        output = self._stack(call, stock)
        if self._tracker.steady_steps < 3 or report.caches_built > built:
            held = self._tracker.nbytes + sum(layer.nbytes for layer in self._stack.all)
            if held > report.cache_bytes and survey.spec.family:
                self._context.record_cache(held, self._stack.kv_cache.caches)
        return output

    def _end_step(self, scheduler: Any, arguments: Arguments) -> None:
        self._tracker.end_step(scheduler, arguments)
        for layer in self._stack.all:
            layer.end_step(scheduler, arguments)
        if self._user_code.between_steps:
            self._user_code.may_have_run = True
        if self._user_code.may_edit_model:
            self._distrust_models()

    def _release(self) -> bool:
        for layer in self._stack.all:
            layer.release()
        if not (self._budget and self._budget.in_loop):  # a preview must not cost the budget its history
            self._tracker.release()
        return True


def _run_stock(stock: Any, positional: list[str], call: DenoiserCall) -> Any:
    named = dict(call.arguments)
    survey = call.survey
    with compiled.with_room_for_graphs() if survey.compiled else nullcontext():
        if call.lane:
            return blockwise.later_branch(survey.model, named)
        is_unserved = survey.compiled and survey.has_modulation_on_host and current.modulation.value is None
        with compiled.eagerly(is_unserved):
            return stock(*[named.pop(name) for name in positional], **named)
