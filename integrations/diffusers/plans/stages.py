"""Runs a stage of the denoiser once for each distinct input.

A text stage reads the condition alone, so its output is kept with the plan. An image stage reads only what the
branches have in common, so one branch's output serves the others, in the same batch or in the step's next call.
A stage is a chain of modules that feed each other. Only the last output is kept, and a skipped module returns that.
"""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from cfgcache.context import Context
from cfgcache.facts import Fact

from ...common.fallback import Unsupported, as_unsupported
from ...common.trees import copied, nbytes, tensors
from ..model import obstacles
from ..model.survey import Chain
from ..passes.batching import repeat_rows, take_rows
from ..passes.branches import MAX_BRANCHES, DenoiserCall
from ..passes.comparisons import same
from .plan import Patches, Plan

Kept = dict[Chain, tuple[Any, Any]]  # the inputs, for a registered family, and the output


@dataclass
class _Inputs:
    values: Any
    rows: int
    listed: bool = False
    owner: Hashable = None
    kept: Kept = field(default_factory=dict)  # what the image stages made of them

    def part(self, start: int, rows: int) -> Any:
        chosen = slice(start, start + rows)
        return self.values if rows == self.rows else take_rows(self.values, self.rows, chosen, self.listed)

    def shifted(self, period: int) -> tuple[Any, Any]:
        """Returns two parts that are equal if the rows repeat with this period."""
        return self.part(0, self.rows - period), self.part(period, self.rows - period)


class Stages:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.sharing = ""  # how the last pass shared image stages, if it did
        self.saved = 0.0  # an estimate of the share of that pass that it spared
        self._wanted: set[Chain] = set()  # those that a later call has been seen to need
        self._last: dict[Hashable, _Inputs] = {}  # of the last pass in this step that computed its image stages

    @property
    def nbytes(self) -> int:
        return nbytes([(last.values, list(last.kept.values())) for last in self._last.values()])

    def release(self) -> None:
        self._last = {}

    def patches(self, plan: Plan, call: DenoiserCall) -> Patches:
        survey = call.survey
        self.sharing = ""
        self.saved = 0.0
        offload = "under group offload a module's call moves its neighbours' weights"
        if reason := obstacles.to_sharing(survey) or (survey.is_group_offloaded and offload):
            if plan.saves and not plan.applied:
                self._context.state(Fact.LEFT_TO_STOCK, f"every stage runs, since {reason}")
            return {}
        with as_unsupported(f"{type(survey.model).__name__}'s stages are not as cfgcache knows them"):
            stages = plan.family.image_stages(survey.model, call.arguments)
            text, image = survey.chains(plan.text_stages), survey.chains(stages or ())
        if survey.compiled:  # a block's graph serves all blocks, so it cannot leave a part of one out
            inside = {each for block in survey.compiled_blocks for each in list(block.modules())[1:]}
            text, image = ([chain for chain in chains if inside.isdisjoint(chain)] for chains in (text, image))
        found = {} if stages is None else self._share(call, image, plan.family.image_inputs)
        if self.sharing:
            self._context.state(Fact.SAVING, "image-only layers shared")
        for chain in text:
            self._context.state(Fact.SAVING, "prompt-only layers run once")
            if chain in plan.stages:
                found |= {module: partial(_reuse, plan.stages[chain], chain, module) for module in chain}
            else:
                found[chain[-1]] = partial(_keep, call.spec.is_users, plan.stages, chain, None)
        return found

    def _share(self, call: DenoiserCall, chains: list[Chain], names: str) -> Patches:
        spec = call.spec
        # Where the user's code runs between passes, sharing across them takes a checksum of the whole model.
        is_worth_it = not call.user_code.between_passes or (chains and spec.family and "" in spec.family.sources)
        source = spec, call.survey.revision, call.state_within_step() if is_worth_it else None
        given = {name: x for name, x in sorted(call.arguments.items()) if x is not None and re.fullmatch(names, name)}
        now = _Inputs(given, call.rows, call.listed, (call.branch, call.key))
        last = self._last.get(source)
        if chains and last and (rows := _find(call, now, last)):
            if all(chain in last.kept for chain in chains):
                self.sharing = "between calls"
                self.saved = call.survey.share_of(tuple(chains))
                kept = {chain: take_rows(last.kept[chain], last.rows, rows) for chain in chains}
                return {module: partial(_reuse, kept[chain], chain, module) for chain in chains for module in chain}
            self._wanted.update(chains)

        found: Patches = {}
        if chains and (period := _period(call, now)):
            self.sharing = "in a batch"
            self.saved = call.survey.share_of(tuple(chains)) * (1 - period / now.rows)
            found = {module: partial(_repeat, spec.is_users, now.rows, period) for chain in chains for module in chain}
        if call.is_last or not is_worth_it or call.survey.compiled_whole or call.lane is not None:
            return found
        now.values = copied(given)
        self._last = {source: now}
        return found | {c[-1]: partial(_keep, spec.is_users, now.kept, c, found.get(c[-1])) for c in self._wanted}


def _find(call: DenoiserCall, now: _Inputs, last: _Inputs) -> slice | None:
    """Returns the rows of the last pass that had this pass's inputs, or None."""
    for at in range(0, last.rows - now.rows + 1, now.rows):
        if call.comparisons.same((last.owner, now.owner, at), last.part(at, now.rows), now.values):
            return slice(at, at + now.rows)
    return None


def _period(call: DenoiserCall, now: _Inputs) -> int | None:
    """Returns the number of rows in one branch if the batch holds several with the same inputs, or else None.

    Two samples can start alike and part later, so only copies of the scheduler's whole batch are taken on trust.
    """
    for period in (now.rows // count for count in range(MAX_BRANCHES, 1, -1) if not now.rows % count):
        claim = None if call.batch is None and call.step else (now.owner, period)
        if call.batch in (None, period) and call.comparisons.same(claim, *now.shifted(period)):
            return period
    return None


def _keep(checked: bool, kept: Kept, chain: Chain, inner: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if chain in kept:
        raise Unsupported("a shared stage is called twice in one pass")
    inputs = copied((args, kwargs)) if checked else None
    output = inner(stock, *args, **kwargs) if inner else stock(*args, **kwargs)
    kept[chain] = inputs, copied(output)
    return output


def _reuse(kept: Any, chain: Chain, module: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    inputs, output = kept
    if inputs is not None:
        _check(module, inputs, (args, kwargs))
    return copied(output) if module is chain[-1] else output  # the model may write to what it gets


def _repeat(checked: bool, rows: int, period: int, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if checked:
        _check(getattr(stock, "__self__", stock), *_Inputs((args, kwargs), rows).shifted(period))
    if not any(tensor.shape[:1] == (rows,) for tensor in tensors((args, kwargs))):  # it reads a shared timestep
        return stock(*args, **kwargs)
    args, kwargs = take_rows((args, kwargs), rows, slice(period))
    output = stock(*args, **kwargs)
    if any(tensor.shape[:1] != (period,) for tensor in tensors(output)):
        raise Unsupported("an image stage's output does not have a row for each sample")
    return repeat_rows(output, period, rows // period)


def _check(module: Any, a: Any, b: Any) -> None:
    if not same(a, b):
        raise Unsupported(f"the inputs of a shared {type(module).__name__} differ, against what its family declares")
