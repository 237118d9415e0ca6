"""The exact mode: a plan for each condition, which keeps what later steps would compute again."""

from collections.abc import Hashable
from typing import Any

from cfgcache.cache import NaiveCache
from cfgcache.context import Context

from ...common.fallback import Unsupported, as_unsupported
from ...common.trees import tensors
from ..batching import Arguments
from ..branches import DenoiserCall, Forward
from ..plans.plan import Plan
from ..plans.stages import Stages
from ..prompt_cache import PromptCacheScope
from .layer import Layer
from .proof import prove_plan, prove_sharing

KV = "the K/V"


class KVCache(Layer):
    """For all of a pipeline's denoisers, so that the second one's caches take the place of the first one's."""

    out_of_memory = "the cache does not fit in memory"

    def __init__(self, context: Context, prompts: PromptCacheScope) -> None:
        super().__init__(context)
        self._prompts = prompts
        self._plans: dict[Hashable, tuple[Plan, int]] = {}  # with the step of its last pass
        self._stages = Stages(context)

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        key = call.key, call.spec.why_not_plain
        is_new = key not in self._plans
        plan = self._build(call, forward) if is_new else self._plans[key][0]
        self._plans[key] = plan, call.step
        if not plan.is_active and not call.parts:
            return forward(call)
        call.spec.check_plannable()
        keys = self._restore(call, plan) if is_new else []
        first = not plan.filled
        try:
            output = plan.run(call, forward, self._stages.patches(plan, call))
        except BaseException:
            self.release()  # the cache may be half filled
            raise
        if self._stages.sharing and not call.spec.is_tested:
            prove_sharing(call, plan, forward, output, self._stages.sharing)
        plan.record(first)
        if keys and first:
            self._keep(call, plan, keys)
        return output

    def fall_back(self, call: DenoiserCall, reason: str) -> None:
        if self.context.options.budget == 1:
            self.context.fall_back(reason)
        elif call.spec.compiled and reason != self.out_of_memory:  # a usual choice, and the budget is the gain
            self.context.note_fallback(reason)
        else:
            self.context.fall_back(reason, "applying the budget without the exact savings")

    def end_step(self, scheduler: Any, arguments: Arguments) -> None:
        self._stages.release()

    def release(self) -> None:
        self._evict(keep=None)
        self._stages.release()

    @property
    def caches(self) -> list[NaiveCache]:
        return [cache for plan, _ in self._plans.values() for cache in plan.caches]

    @property
    def nbytes(self) -> int:
        return self._stages.nbytes + sum(plan.nbytes for plan, _ in self._plans.values())

    def _build(self, call: DenoiserCall, forward: Forward) -> Plan:
        spec = call.spec
        assert spec.family
        with as_unsupported(f"{type(spec.model).__name__} or its arguments are not as cfgcache knows them"):
            plan = spec.family.plan(call)
        if reason := spec.why_not(spec.check_plannable) or plan.obstacle(call):
            if plan.saves or call.parts:
                raise Unsupported(reason)
            plan = Plan(call)
        if not spec.is_tested and (plan.is_active or call.parts):
            prove_plan(call, plan, forward)
        parts = [self._plans[key][0] for part in call.parts if (key := (part.key, spec.why_not_plain)) in self._plans]
        if len(parts) == len(call.parts) > 0:
            plan.adopt(parts)
        self._evict(keep=call.step)  # so that a callback that edits the prompt cannot pile caches up
        return plan

    def _restore(self, call: DenoiserCall, plan: Plan) -> list[bytes]:
        """Hands the plan what earlier calls kept. Returns its branches' keys."""
        spec, prompts = call.spec, self._prompts
        # A prompt that changes in mid-loop may do so at every step, and would flush the cache.
        if not (prompts.cache and (call.branch.settled or call.batch is None) and (values := plan.branch_keys(call))):
            return []
        read = {name: call.arguments[name] for name in call.branch.arguments if spec.shapes_cache(name)}
        shared = {name: value for name, value in read.items() if name not in plan.family.condition}
        settings = shared, spec.backends, self.context.options.kv_bits, [x.dtype for x in tensors(call.latents)[:1]]
        if keys := prompts.keys(KV, spec.cache_sources, settings, values, spec.model):
            used = plan.restore(prompts.get(keys))
            prompts.count([] if call.parts else used)
            if plan.advice and not all(used):
                self.context.explain(plan.advice)
        return keys

    def _keep(self, call: DenoiserCall, plan: Plan, keys: list[bytes]) -> None:
        def entries() -> dict[bytes, tuple[Any, int]]:
            pairs = zip(keys, plan.branches(), strict=False)
            return {key: (branch, sum(cache.nbytes for cache in branch)) for key, branch in pairs}

        self._prompts.put(KV, call.spec.cache_sources, sum(cache.nbytes for cache in plan.caches), entries)

    def _evict(self, keep: int | None) -> None:
        for key, (plan, step) in list(self._plans.items()):
            if step != keep:
                del self._plans[key]
                vars(plan).clear()  # a traceback can keep it alive for long
