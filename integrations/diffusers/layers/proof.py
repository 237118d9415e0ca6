"""In a diffusers that we have not tested, a saving must give stock's result once before it is used."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
from torch import Tensor, nn

from cfgcache.context import Context
from cfgcache.patching import attribute, patched, unpatched
from cfgcache.report import Report

from ...common.fallback import Unsupported, attempt
from ...common.trees import copied, map_tensors, tensors
from ..batching import crop, join_rows
from ..branches import DenoiserCall, Forward
from ..plans import compiled
from ..plans.plan import AttentionPlan, Plan
from ..plans.stages import Stages
from .layer import check_result

# For each kind of call, None or why it failed.
_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[Any, str | None]] = weakref.WeakKeyDictionary()


def prove_plan(call: DenoiserCall, plan: Plan, forward: Forward) -> None:
    """Costs three passes."""
    prove_once(call, (type(plan), *plan.applied), partial(_compare, call, forward))


def prove_sharing(call: DenoiserCall, plan: Plan, forward: Forward, output: Any, how: str) -> None:
    """For the output of a pass that took image stages from another branch. Costs one pass."""
    ours = partial(plan.comparable, output)
    prove_once(call, how, lambda why: check_result(call.spec.model, ours, plan.comparable(_stock(call, forward)), why))


def prove_once(call: DenoiserCall, saving: Any, compare: Callable[[str], None]) -> None:
    spec, version = call.spec, f"diffusers {diffusers.__version__}"
    if spec.block_cache:
        raise Unsupported(f"cfgcache cannot check itself against {version} beside a cache ({spec.block_cache})")
    code = frozenset(type(unpatched(attn.processor)).__call__ for attn in spec.layers)
    given = frozenset(name for name, value in call.arguments.items() if value is not None)
    kind = version, code, saving, given, bool(call.parts), spec.why_not_plain
    verdicts = _verdicts.setdefault(spec.model, {})
    if kind not in verdicts:
        failure = f"cfgcache does not reproduce this {type(spec.model).__name__} in {version}; upgrade cfgcache"
        with compiled.eagerly(spec.compiled):
            verdicts[kind] = attempt(partial(compare, failure), None)[1]
    if reason := verdicts[kind]:
        raise Unsupported(reason)
    call.context.explain(f"cfgcache is not tested with this {version}, so it checked itself against stock")


def _stock(call: DenoiserCall, forward: Forward) -> Any:
    return join_rows([copied(forward(each.with_own_lists())) for each in call.parts or [call]], call.listed)


def _compare(call: DenoiserCall, forward: Forward, failure: str) -> None:
    """At the model's output and, since deep models dilute an error, at the first replaced layer's."""
    spec, context = call.spec, Context(replace(call.context.options, kv_bits=None), Report(""), set())
    assert spec.family
    seen: list[Tensor] = []

    def record(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = stock(*args, **kwargs)
        if threading.current_thread() is thread:
            seen.append(tensors(output)[-1].clone())
        return output

    def run_plan() -> Any:
        # The cache is filled at other latents and another time, which shows if it has come to depend on them.
        moved = {
            name: map_tensors(lambda x: (x / 2).to(x.dtype), call.arguments[name]) for name in (spec.latents, spec.time)
        }
        for each in (replace(trial, arguments=call.arguments | moved), trial):
            output = plan.run(each, forward, Stages(context).patches(plan, each))
        return plan.comparable(output)

    trial, thread = replace(call, context=context), threading.current_thread()
    plan = spec.family.plan(trial)
    replaces = isinstance(plan, AttentionPlan) and plan.replaces_processor and not call.parts
    with patched(attribute(attn, "forward", record) for attn in list(spec.layers)[:replaces]):
        check_result(spec.model, run_plan, plan.comparable(_stock(call, forward)), failure)
    if seen:
        check_result(spec.model, lambda: seen[-1], crop(seen[0], seen[-1].shape, trailing=True), failure, 2e-2)
