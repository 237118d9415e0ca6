"""The exact mode: a plan for each condition, which keeps what later steps would compute again."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from cfgcache.attention.quantised import Rows
from cfgcache.cache import NaiveCache
from cfgcache.context import Context
from cfgcache.facts import Fact
from cfgcache.report import Report

from ...common.changes import Parts
from ...common.fallback import Unsupported, as_unsupported
from ...common.trees import copied, map_tensors, tensors
from ..model import obstacles
from ..passes.batching import Arguments
from ..passes.branches import DenoiserCall, Forward
from ..plans.plan import AttentionPlan, Plan
from ..plans.stages import Stages
from ..prompt_cache.scope import Entries, PromptCacheScope
from .layer import Layer
from .self_check import self_check

KV = "the K/V"


@dataclass
class _Kept:
    plan: Plan
    sources: Callable[[], Parts]
    state: bytes | None  # the digest of `sources` when the plan was filled
    step: int  # of its last pass


class KVCache(Layer):
    """Keeps the plans of all of a pipeline's denoisers, so that the second one's caches replace the first one's."""

    out_of_memory = "the cache does not fit in memory"

    def __init__(self, context: Context, prompts: PromptCacheScope) -> None:
        super().__init__(context)
        self._prompts = prompts
        self._plans: dict[Hashable, _Kept] = {}
        self._stages = Stages(context)
        self.rows_saved = 0.0  # an estimate of the arithmetic, in rows of stock's passes

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        plan, is_new = self._plan_for(call)
        if not plan.is_active and not call.parts:
            return forward(call)
        obstacles.require(obstacles.to_planning(call.survey))
        keys = self._restore(call, plan) if is_new else []
        first = not plan.filled
        try:
            output = self._checked_pass(plan, call, forward) if is_new else None
            if output is None:
                output = plan.run(call, forward, self._stages.patches(plan, call))
        except BaseException:
            self.release()  # the cache may be half filled
            raise
        if self._stages.sharing and not call.survey.is_tested:
            output = copied(output)
            self_check(call, forward, self._stages.sharing, lambda _: [output], plan.comparable)
        plan.record(first)
        self.rows_saved += call.rows * (1 - plan.work(first) * (1 - self._stages.saved))
        if keys and first:
            self._keep(call, plan, keys)
        return output

    def fall_back(self, call: DenoiserCall, reason: str) -> None:
        fact = Fact.COMPILED_MODEL if call.survey.compiled and reason != self.out_of_memory else Fact.FALLBACK
        instead = "applying the budget without the exact savings" if self.context.options.predicts else None
        self.context.state(fact, reason, instead)

    def end_step(self, scheduler: Any, arguments: Arguments) -> None:
        self._stages.release()

    def release(self) -> None:
        self._evict(keep=None)
        self._stages.release()

    @property
    def caches(self) -> list[NaiveCache]:
        return [cache for kept in self._plans.values() for cache in kept.plan.caches]

    @property
    def nbytes(self) -> int:
        return self._stages.nbytes + sum(kept.plan.nbytes for kept in self._plans.values())

    def _find(self, call: DenoiserCall) -> _Kept | None:
        """Returns the call's plan, or None if it has none or the weights that filled it have changed."""
        kept = self._plans.get((call.key, obstacles.to_sharing(call.survey)))
        return kept if kept and kept.state == call.state_of(kept.sources) else None

    def _plan_for(self, call: DenoiserCall) -> tuple[Plan, bool]:
        if kept := self._find(call):
            kept.step = call.step
            return kept.plan, False
        with as_unsupported(f"{type(call.spec.model).__name__} or its arguments are not as cfgcache knows them"):
            plan = _new_plan(call)
        if reason := obstacles.to_planning(call.survey) or plan.obstacle(call):
            if plan.saves or call.parts:
                raise Unsupported(reason)
            plan = Plan(call)
        parts = [kept.plan for kept in map(self._find, call.parts) if kept]
        if len(parts) == len(call.parts) > 0:
            plan.adopt(parts)
        self._evict(keep=call.step)  # so that a callback that edits the prompt cannot pile caches up
        key = (call.key, obstacles.to_sharing(call.survey))
        sources = lru_cache(plan.sources)
        self._plans[key] = _Kept(plan, sources, call.state_of(sources), call.step)
        return plan, True

    def _checked_pass(self, plan: Plan, call: DenoiserCall, forward: Forward) -> Any:
        """Runs this pass as the plan's self-check and returns its output, or returns None if the caller must run it."""
        is_quantised = self.context.options.kv_bits is not None

        def compute(extra: Forward) -> list[Any]:
            # Quantising would fail the check, so a plan without it stands in.
            if is_quantised:
                trial = replace(call, context=Context(replace(call.context.options, kv_bits=None), Report(""), None))
                return [_fill_and_run(_new_plan(trial), trial, Stages(trial.context), extra, extra)]
            return [_fill_and_run(plan, call, self._stages, extra, forward)]

        replaces = isinstance(plan, AttentionPlan) and plan.replaces_processor and not call.parts
        layer = next(iter(call.survey.layers)) if replaces else None
        outputs = self_check(call, forward, (type(plan), *plan.applied), compute, plan.comparable, layer)
        return outputs[0] if outputs and not is_quantised else None

    def _restore(self, call: DenoiserCall, plan: Plan) -> list[bytes]:
        """Hands the plan what earlier calls kept. Returns its branches' keys."""
        survey = call.survey
        prompts = self._prompts
        # A prompt that changes in mid-loop may do so at every step, and would flush the cache.
        if not (prompts.keeps_kv and (call.branch.settled or call.batch is None)):
            return []
        if not (values := plan.branch_keys(call)):
            return []
        read = {name: call.arguments[name] for name in call.branch.arguments if survey.shapes_cache(name)}
        shared = {name: value for name, value in read.items() if name not in plan.family.condition}
        settings = shared, survey.backends, self.context.options.kv_bits, [x.dtype for x in tensors(call.latents)[:1]]
        if keys := prompts.keys(KV, plan.sources(), survey.model, settings, values):
            used = plan.restore(prompts.get(keys))
            prompts.count([] if call.parts else used)
            if plan.advice and not all(used):
                self.context.state(Fact.NOTE, plan.advice)
        return keys

    def _keep(self, call: DenoiserCall, plan: Plan, keys: list[bytes]) -> None:
        def entries() -> Entries:
            pairs = zip(keys, plan.branches(), strict=False)
            return {key: (branch, _stored(branch)) for key, branch in pairs}

        self._prompts.put(KV, plan.sources(), call.spec.model, sum(cache.nbytes for cache in plan.caches), entries)

    def _evict(self, keep: int | None) -> None:
        for key, kept in list(self._plans.items()):
            if kept.step != keep:
                del self._plans[key]
                vars(kept.plan).clear()  # a traceback can keep it alive for long


def _new_plan(call: DenoiserCall) -> Plan:
    assert call.spec.family
    return (call.spec.family.plan or Plan)(call)


def _fill_and_run(plan: Plan, call: DenoiserCall, stages: Stages, fill: Forward, forward: Forward) -> Any:
    """Runs the pass after filling the plan at other latents and another time.

    The output is then wrong if what is kept depends on either.
    """
    if plan.keeps_outputs and not plan.filled:
        names = call.spec.latents, call.spec.time
        halved = {name: map_tensors(lambda x: (x / 2).to(x.dtype), call.arguments[name]) for name in names}
        elsewhere = replace(call, arguments=call.arguments | halved)
        plan.run(elsewhere, fill, Stages(call.context).patches(plan, elsewhere))
    return plan.run(call, forward, stages.patches(plan, call))


def _stored(caches: list[NaiveCache]) -> list[Rows]:
    return [rows for cache in caches for layer in cache.layers for rows in cache.stored(layer) or ()]
