"""Computes the modulation layers once for the whole schedule, and serves each branch and step from that table.

A branch's first pass is given every timestep that is to come. Only the time embedding and the modulation layers see
those rows: each layer keeps them all, and hands on the rows of this pass. Later passes neither call the layers nor
fetch their weights.
"""

import functools
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from cfgcache.attention.memory import upload
from cfgcache.context import Context
from cfgcache.patching import PerThread, Slot, patched

from ...common.fallback import Unsupported, as_unsupported
from ...common.trees import copied, map_tensors, nbytes, tensors, tree_map
from .. import internals
from ..branches import MAX_BRANCHES, DenoiserCall, Forward
from ..family import Modulation
from ..plans import compiled
from ..prompt_cache import PromptCacheScope
from ..spec import DenoiserSpec
from .layer import Layer, check_result
from .proof import prove_once

MAX_MISSES = 8  # passes in a row
MAX_TIMESTEPS = 256  # in one table
WHAT = "the modulation table"

_current = PerThread[Any](None)  # what stands in for the modulation layers in this pass
_rows_now = PerThread[Tensor | None](None)  # in a first pass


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


class Tables(Layer):
    """For one denoiser. It lies beneath the others, so they see stock's arguments."""

    out_of_memory = "it does not fit in memory"

    def __init__(self, context: Context, pipe: Any, modulation: Modulation, prompts: PromptCacheScope) -> None:
        super().__init__(context)
        self._pipe, self._modulation, self._prompts = pipe, modulation, prompts
        self._pays: bool | None = True if context.options.tables is True else None
        self._misses = 0
        self._is_serving = False  # so that the modulation's weights are not on the device
        self._tables: dict[tuple[Any, ...], Table] = {}

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        spec = call.spec
        if self._pays is None:
            self._pays = spec.is_group_offloaded or any(internals.has_slow_weights(each) for each in spec.modulation)
        is_led_by_stock = bool(call.turn) and not self._is_serving
        if not self._pays or is_led_by_stock or (call.is_packed and spec.why_not(spec.check_tabled)):
            return forward(call)
        spec.check_tabled()
        given, call = call, self._with_a_time_for_each_row(call)
        times = call.arguments[spec.time].tolist()  # the one wait for the device
        times = times[: len(times) // len(call.parts or [call])]
        found = [self._find(part, times) for part in call.parts or [call]]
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
        if self.context.options.tables is True:
            self.context.fall_back(message, "computing modulation in every pass")
        self.context.note_fallback(message)

    def release(self) -> None:
        self._tables = {}

    @property
    def nbytes(self) -> int:
        return nbytes([table.outputs for table in self._tables.values()])

    def _with_a_time_for_each_row(self, call: DenoiserCall) -> DenoiserCall:
        """Some pipelines leave the model to broadcast one."""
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
        """A LoRA's scale is among the `...kwargs`."""
        return [name for name in call.branch.condition if name in self._modulation.inputs or name.endswith("kwargs")]

    def _key(self, call: DenoiserCall) -> tuple[Any, ...]:
        return call.spec.revision, *(call.branch.condition[name] for name in self._inputs(call))

    def _find(self, call: DenoiserCall, times: list[float]) -> Table | None:
        table = self._tables.get(key := self._key(call))
        if table is None or table.rows(times) is None:
            return None
        self._tables[key] = self._tables.pop(key)  # the most recent is last
        return table

    def _plan(self, call: DenoiserCall, times: list[float]) -> Table | None:
        """An empty table for the rest of the schedule, if this pass is on it."""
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
        spec, prompts, rows = call.spec, self._prompts, table.rows(times)
        time, stale = call.arguments[spec.time], self._key(call)
        current = [(key, each) for key, each in self._tables.items() if key[0] == spec.revision and key != stale]
        self._tables = dict(current[1 - MAX_BRANCHES :])
        values = [list(table.places), table.samples, time.dtype, [x.dtype for x in tensors(call.latents)]]
        values += [{name: call.arguments[name] for name in self._inputs(call)}, time.device]
        keys = prompts.keys(WHAT, spec.time_path, None, [values], spec.model) if prompts.cache else []
        prompts.count(kept := prompts.get(keys))
        if any(kept):
            table, output = kept[0], self._serve(call, forward, [(kept[0], rows)])
        else:
            with as_unsupported(f"{type(spec.model).__name__} does not use its timestep as cfgcache knows it"):
                output = self._first_pass(call, forward, table, rows)
            if not spec.is_tested:
                output = copied(output)
                prove_once(call, WHAT, functools.partial(self._compare, call, forward, (table, rows), output))
            if keys:
                size = nbytes(table.outputs)
                prompts.put(WHAT, spec.time_path, size, lambda: {keys[0]: (table, size)})
        self._tables[self._key(call)] = table
        return output

    def _compare(self, call: DenoiserCall, forward: Forward, found: Any, first: Any, failure: str) -> None:
        stock = copied(forward(call))
        check_result(call.spec.model, lambda: (first, self._serve(call, forward, [found])), (stock, stock), failure)

    def _first_pass(self, call: DenoiserCall, forward: Forward, table: Table, rows: Any) -> Any:
        spec, time = call.spec, call.arguments[call.spec.time]
        count, now = len(table.places) * table.samples, upload(rows, time.device)
        schedule = torch.tensor(list(table.places), dtype=time.dtype, device=time.device)
        changes = {spec.time: schedule.repeat_interleave(table.samples)}
        for name in self._modulation.inputs:
            if (x := call.arguments.get(name)) is not None:
                changes[name] = torch.cat([x[: table.samples].expand(table.samples, *x.shape[1:])] * len(table.places))

        def keep(layer: int, stock: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            if layer in table.outputs or len(x) % count:
                raise Unsupported("a modulation layer is called twice in a pass, or on other rows than the timesteps")
            output, is_embedder = stock(x, *args, **kwargs), layer >= len(spec.modulation)
            table.outputs[layer] = map_tensors(lambda y: y.unflatten(0, (len(x) // count, count, -1)).clone(), output)
            return output if is_embedder else _select([(table.outputs[layer], now)])

        slots = [
            *_slots(spec, None),
            *(spec.patch(each, _narrow) for each in spec.matching(self._modulation.also_read_by)),
        ]
        with compiled.eagerly(spec.compiled), patched(slots), _current.set(keep), _rows_now.set(now):
            return forward(replace(call, arguments=call.arguments | changes))

    def _serve(self, call: DenoiserCall, forward: Forward, found: list[tuple[Table, Any]]) -> Any:
        spec, device = call.spec, call.arguments[call.spec.time].device
        indexed = [(table.outputs, upload(rows, device)) for table, rows in found]

        layers = dict(enumerate(spec.modulation))
        due = layers.keys() & indexed[0][0].keys()

        def look_up(layer: int, *_: Any, **__: Any) -> Any:
            due.discard(layer)
            return _select([(outputs[layer], rows) for outputs, rows in indexed])

        with ExitStack() as stack:
            if not self._is_serving:  # in turns, the first branch's pass holds the others'
                stack.enter_context(spec.offloading.without([layers[layer] for layer in due]))
                stack.callback(setattr, self, "_is_serving", False)
                self._is_serving = True
            with patched(_slots(spec, found[0][0])), _current.set(look_up), compiled.tabled(look_up):
                output = forward(call)
        if due:
            raise Unsupported("the denoiser does not call the modulation layers that it did")
        self.context.note("modulation computed ahead")
        return output


def _select(found: list[tuple[Any, Tensor]]) -> Any:
    """Some rows of each of several tables' outputs for one layer, as one batch."""

    def gather(*outputs: Any) -> Tensor | None:
        if outputs[0] is None:
            return None
        parts = [y.index_select(1, rows.to(y.device)) for y, (_, rows) in zip(outputs, found, strict=True)]
        return (torch.cat(parts, 1) if parts[1:] else parts[0]).flatten(0, 2)

    trees = [outputs for outputs, _ in found]
    return gather(*trees) if isinstance(trees[0], Tensor) else tree_map(gather, *trees)


def _slots(spec: DenoiserSpec, table: Table | None) -> list[Slot]:
    slots = []
    for layer, module in enumerate(spec.time_path):
        if table is None or layer in table.outputs:
            is_traced = table and spec.compiled and layer < len(spec.modulation)
            like = map_tensors(lambda y: y[0, 0], table.outputs[layer]) if table and is_traced else None  # one row's
            slots.append(spec.patch(module, functools.partial(_modulate, compiled.token(layer), like)))
    return slots


def _modulate(token: Tensor, like: Any, stock: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        if compiled.is_tabled.value and like is not None:
            return compiled.modulation(token, x, like)
    elif _current.value:
        return _current.value(int(token), stock, x, *args, **kwargs)
    return stock(x, *args, **kwargs)


def _narrow(stock: Any, x: Any, time: Tensor, /, *args: Any) -> Any:
    return stock(x, time if _rows_now.value is None else time[_rows_now.value.to(time.device)], *args)
