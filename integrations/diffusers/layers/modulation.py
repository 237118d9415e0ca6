"""Computes the modulation layers once for the whole schedule, and serves each branch and step from that table.

A branch's first pass is given every timestep that is to come. Only the time embedding and the modulation layers see
those rows: each layer keeps them all, and hands on the rows of this pass. Later passes neither call the layers nor
fetch their weights.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cfgcache.attention.memory import upload
from cfgcache.context import Context
from cfgcache.facts import Fact
from cfgcache.patching import Slot, patched

from ...common import modules
from ...common.changes import Parts
from ...common.fallback import Unsupported, as_unsupported
from ...common.trees import copied, map_tensors, nbytes, tensors, tree_map
from .. import internals
from ..model import obstacles
from ..model.family import Modulation
from ..model.survey import Survey
from ..passes import current
from ..passes.branches import MAX_BRANCHES, DenoiserCall, Forward
from ..plans import compiled
from ..prompt_cache.scope import PromptCacheScope
from .layer import Layer
from .self_check import self_check

MAX_MISSES = 8  # passes in a row
MAX_TIMESTEPS = 256  # in one table
WHAT = "the modulation table"


class _StandIn(NamedTuple):
    """Answers for the modulation layers during a pass."""

    answer: Callable[..., Any]  # (layer, stock, *args)
    rows: Tensor | None = None  # in a first pass, those that are this pass's own


@dataclass
class Table:
    places: dict[float, int]  # of each timestep
    samples: int  # 1 if all have the same inputs
    # By layer, [copies, timesteps * samples, ...]. Qwen-Image's edit models embed the batch twice, once at time 0.
    outputs: dict[int, Any] = field(default_factory=dict)

    def rows(self, times: list[float]) -> list[int] | None:
        if not all(time in self.places for time in times):
            return None
        return [self.places[time] * self.samples + row % self.samples for row, time in enumerate(times)]


class PrecomputedModulation(Layer):
    """Serves one denoiser's modulation from tables. It lies beneath the other layers, so they see stock's arguments."""

    out_of_memory = "it does not fit in memory"

    def __init__(self, context: Context, pipe: Any, modulation: Modulation, prompts: PromptCacheScope) -> None:
        super().__init__(context)
        self._pipe = pipe
        self._modulation = modulation
        self._prompts = prompts
        self._pays: bool | None = True if context.options.tables is True else None
        self._misses = 0
        self._is_serving = False  # while it is, the modulation's weights are not on the device
        self._tables: dict[tuple[Any, ...], Table] = {}

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        survey = call.survey
        if self._pays is None:
            self._pays = survey.is_group_offloaded or internals.has_slow_weights(modules.walk(survey.modulation))
        is_led_by_stock = bool(call.lane) and not self._is_serving
        if not self._pays or is_led_by_stock:
            return forward(call)
        obstacles.require(obstacles.to_skipping(survey) or obstacles.to_planning(survey))
        given = call
        call = self._with_a_time_for_each_row(call)
        times = call.arguments[call.spec.time].tolist()  # the one wait for the device
        times = times[: len(times) // len(call.parts or [call])]
        found = [self._find(part, times) for part in call.parts or [call]]
        for part, table in zip(call.parts or [call], found, strict=True):
            part.branch.needs_own_pass = call.is_packed and table is None
        if not call.is_packed and found == [None] and (table := self._plan(call, times)):
            return self._fill(call, forward, table, times)
        if None in found:
            self._misses += 1
            if self._is_serving:
                raise Unsupported("only some of them have a modulation table")
            if self._misses > MAX_MISSES and not call.is_packed:
                raise Unsupported("the denoiser's timesteps are not the scheduler's")
            return forward(given)
        self._misses = 0
        return self._serve(call, forward, [(table, table.rows(times)) for table in found if table])

    def fall_back(self, call: DenoiserCall, reason: str) -> None:
        message = f"modulation is not computed ahead, since {reason}"
        self.context.state(Fact.NO_TABLES, message, "computing modulation in every pass")

    def release(self) -> None:
        self._tables = {}

    @property
    def nbytes(self) -> int:
        return nbytes([table.outputs for table in self._tables.values()])

    def _with_a_time_for_each_row(self, call: DenoiserCall) -> DenoiserCall:
        """Returns the call with a timestep for each row, since some pipelines leave the model to broadcast one."""
        time = call.arguments.get(call.spec.time)
        if not isinstance(time, Tensor) or time.ndim != 1:
            raise Unsupported("the timestep is not one number for each sample")
        if call.arguments.get("timestep_r") is not None:
            raise Unsupported("the denoiser takes a second timestep")
        time = time.expand(call.rows) if len(time) == 1 else time
        if any(len(x) not in (1, len(time)) for x in tensors(list(map(call.arguments.get, self._modulation.inputs)))):
            raise Unsupported("its inputs do not have a row for each timestep")
        return replace(call, arguments=call.arguments | {call.spec.time: time})

    def _inputs(self, call: DenoiserCall) -> list[str]:
        """Returns the names of the arguments that a table depends on. A LoRA's scale is among the `...kwargs`."""
        return [name for name in call.branch.condition if name in self._modulation.inputs or name.endswith("kwargs")]

    def _key(self, call: DenoiserCall) -> tuple[Any, ...]:
        state = call.survey.revision, call.state_of(lambda: _sources(call.survey))
        return state, *(call.branch.condition[name] for name in self._inputs(call))

    def _find(self, call: DenoiserCall, times: list[float]) -> Table | None:
        table = self._tables.get(key := self._key(call))
        if table is None or table.rows(times) is None:
            return None
        self._tables[key] = self._tables.pop(key)  # the most recent is last
        return table

    def _plan(self, call: DenoiserCall, times: list[float]) -> Table | None:
        """Returns an empty table for the rest of the schedule, or None if this pass is not on it."""
        time = call.arguments[call.spec.time]
        with as_unsupported("cfgcache cannot read the scheduler's timesteps"):
            schedule = self._modulation.schedule(self._pipe, time.dtype).to(time.dtype).tolist()
        if not set(times) <= set(schedule):
            return None
        to_come = dict.fromkeys([*times, *schedule[min(map(schedule.index, times)) :][:MAX_TIMESTEPS]])
        given = tensors([call.arguments.get(name) for name in self._modulation.inputs])
        samples = len(times) if any((x != x[:1]).any() for x in given) else 1
        return Table({value: place for place, value in enumerate(to_come)}, samples)

    def _fill(self, call: DenoiserCall, forward: Forward, table: Table, times: list[float]) -> Any:
        survey = call.survey
        prompts = self._prompts
        rows = table.rows(times)
        time = call.arguments[call.spec.time]
        stale = self._key(call)
        others = [(key, each) for key, each in self._tables.items() if key[0] == stale[0] and key != stale]
        self._tables = dict(others[1 - MAX_BRANCHES :])
        values = [list(table.places), table.samples, time.dtype, [x.dtype for x in tensors(call.latents)]]
        values += [{name: call.arguments[name] for name in self._inputs(call)}, time.device]
        keys = prompts.keys(WHAT, _sources(survey), survey.model, None, [values]) if prompts.keeps_kv else []
        prompts.count(kept := prompts.get(keys))
        if any(kept):
            table = kept[0]
            output = self._serve(call, forward, [(kept[0], rows)])
        else:
            with as_unsupported(f"{type(survey.model).__name__} does not use its timestep as cfgcache knows it"):
                output = self._first_pass(call, forward, table, rows)
            if not survey.is_tested:
                output = copied(output)
                self_check(call, forward, WHAT, lambda extra: [output, self._serve(call, extra, [(table, rows)])])
            if keys:
                held: list[Any] = tensors(table.outputs)
                prompts.put(WHAT, _sources(survey), survey.model, nbytes(held), lambda: {keys[0]: (table, held)})
        self._tables[self._key(call)] = table
        return output

    def _first_pass(self, call: DenoiserCall, forward: Forward, table: Table, rows: Any) -> Any:
        survey = call.survey
        time = call.arguments[call.spec.time]
        count = len(table.places) * table.samples
        now = upload(rows, time.device)
        schedule = torch.tensor(list(table.places), dtype=time.dtype, device=time.device)
        changes = {call.spec.time: schedule.repeat_interleave(table.samples)}
        for name in self._modulation.inputs:
            if (x := call.arguments.get(name)) is not None:
                changes[name] = torch.cat([x[: table.samples].expand(table.samples, *x.shape[1:])] * len(table.places))

        def keep(layer: int, stock: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            if layer in table.outputs or len(x) % count:
                raise Unsupported("a modulation layer is called twice in a pass, or on other rows than the timesteps")
            output = stock(x, *args, **kwargs)
            is_embedder = layer >= len(survey.modulation)
            table.outputs[layer] = map_tensors(lambda y: y.unflatten(0, (len(x) // count, count, -1)).clone(), output)
            return output if is_embedder else _select([(table.outputs[layer], now)])

        slots = _slots(survey, None)
        slots += [survey.patch(each, _narrow) for each in survey.matching(self._modulation.also_read_by)]
        with compiled.eagerly(survey.compiled), patched(slots), current.modulation.set(_StandIn(keep, now)):
            return forward(replace(call, arguments=call.arguments | changes))

    def _serve(self, call: DenoiserCall, forward: Forward, found: list[tuple[Table, Any]]) -> Any:
        survey = call.survey
        device = call.arguments[call.spec.time].device
        indexed = [(table.outputs, upload(rows, device)) for table, rows in found]

        layers = dict(enumerate(survey.modulation))
        due = layers.keys() & indexed[0][0].keys()

        def look_up(layer: int, *_: Any, **__: Any) -> Any:
            due.discard(layer)
            return _select([(outputs[layer], rows) for outputs, rows in indexed])

        with ExitStack() as stack:
            # Block by block, the other branches' passes run inside the first one's.
            if not self._is_serving:
                stack.enter_context(survey.offloading.without([layers[layer] for layer in due]))
                stack.callback(setattr, self, "_is_serving", False)
                self._is_serving = True
            with patched(_slots(survey, found[0][0])), current.modulation.set(_StandIn(look_up)):
                output = forward(call)
        if due:
            raise Unsupported("the denoiser does not call the modulation layers that it did")
        self.context.state(Fact.SAVING, "timestep layers run ahead")
        return output


def _select(found: list[tuple[Any, Tensor]]) -> Any:
    """Returns some rows of each of several tables' outputs for one layer, as one batch."""

    def gather(*outputs: Any) -> Tensor | None:
        if outputs[0] is None:
            return None
        parts = [y.index_select(1, rows.to(y.device)) for y, (_, rows) in zip(outputs, found, strict=True)]
        return (torch.cat(parts, 1) if parts[1:] else parts[0]).flatten(0, 2)

    trees = [outputs for outputs, _ in found]
    return gather(*trees) if isinstance(trees[0], Tensor) else tree_map(gather, *trees)


def _slots(survey: Survey, table: Table | None) -> list[Slot]:
    slots = []
    for layer, module in enumerate(survey.time_path):
        if table is None or layer in table.outputs:
            is_traced = table and survey.compiled and layer < len(survey.modulation)
            like = map_tensors(lambda y: y[0, 0], table.outputs[layer]) if table and is_traced else None  # one row's
            slots.append(survey.patch(module, _modulate, compiled.token(layer), like))
    return slots


def _sources(survey: Survey) -> Parts:
    return tuple(modules.walk(survey.time_path))


def _modulate(token: Tensor, like: Any, stock: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if (stand_in := current.modulation.value) is None:
        return stock(x, *args, **kwargs)
    if torch.compiler.is_compiling():
        return stock(x, *args, **kwargs) if like is None else compiled.modulation(token, x, like)
    return stand_in.answer(int(token), stock, x, *args, **kwargs)


def _narrow(stock: Any, x: Any, time: Tensor, /, *args: Any) -> Any:
    rows = current.modulation.value and current.modulation.value.rows
    return stock(x, time if rows is None else time[rows.to(time.device)], *args)
