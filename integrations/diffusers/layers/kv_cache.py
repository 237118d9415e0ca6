"""The exact mode: a plan for each condition, which keeps what later steps would compute again."""

from collections.abc import Hashable
from typing import Any

from cfgcache.cache import NaiveCache
from cfgcache.context import Context

from ...common.fallback import Unsupported, as_unsupported
from ..batching import Arguments
from ..branches import DenoiserCall, Forward
from ..plans.plan import Plan
from ..plans.stages import Stages
from .layer import Layer
from .proof import prove_plan, prove_sharing


class KVCache(Layer):
    """For all of a pipeline's denoisers, so that the second one's caches take the place of the first one's."""

    out_of_memory = "the cache does not fit in memory"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._plans: dict[Hashable, tuple[Plan, int]] = {}  # with the step of its last pass
        self._stages = Stages(context)

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        key = call.key, call.spec.why_not_plain
        plan = self._plans[key][0] if key in self._plans else self._build(call, forward)
        self._plans[key] = plan, call.step
        if not plan.is_active and not call.parts:
            return forward(call)
        call.spec.check_plannable()
        first = not plan.filled
        try:
            output = plan.run(call, forward, self._stages.patches(plan, call))
        except BaseException:
            self.release()  # the cache may be half filled
            raise
        if self._stages.sharing and not call.spec.is_tested:
            prove_sharing(call, plan, forward, output, self._stages.sharing)
        plan.record(first)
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

    def _evict(self, keep: int | None) -> None:
        for key, (plan, step) in list(self._plans.items()):
            if step != keep:
                del self._plans[key]
                vars(plan).clear()  # a traceback can keep it alive for long
