"""Adapts the budget's engine to a pipeline: which call is which branch, and what the user's code has changed.

The scheduler's first `step` tells what the loop is. So the first step runs without an engine, which then starts late.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from cfgcache.budget import Engine, Policy
from cfgcache.budget.planning import QUIET_EXCESS
from cfgcache.budget.policy import Replan
from cfgcache.budget.schedule import CONDITIONAL, FULL, SKIPPED
from cfgcache.context import Context
from cfgcache.distributed import Group
from cfgcache.facts import Fact

from ....common.fallback import as_unsupported, attempt
from ....common.trees import fill, tensors
from ...model import obstacles
from ...model.spec import DenoiserSpec
from ...model.survey import WEIGHTS_CHANGED
from ...passes.batching import Arguments, crop
from ...passes.branches import BRANCH_ADDED, Branch, DenoiserCall, Forward
from ..layer import Layer
from ..self_check import check_rows
from .controlnets import ControlNets
from .edits import LatentEdits, watch_latents
from .history import BranchHistory
from .mix import ONE_BRANCH, ConditionalBranch, check_plain, find_conditional
from .observer import Observer, SchedulerStep
from .planner import Planner
from .sampler import Sampler
from .streams import Streams

NO_STEPS = "the pipeline has no loop in which a scheduler steps after a model that takes a timestep"
STEPPED = frozenset({"sample", "model_output"})  # what a scheduler's `step` must take to be followed


class _Ended(NamedTuple):
    """The step that the schedulers are taking."""

    engine: Engine
    place: int
    kind: str
    restart: str | None
    policy: Policy | None


class Budget(Layer):
    """Serves all the models of a loop. It spends more, and says so, where another layer would be dropped."""

    def __init__(self, context: Context, planner: Planner, observer: Observer | None, group: Group | None) -> None:
        super().__init__(context)
        self._planner = planner
        self._observer = observer
        self._group = group
        self._loops: list[Streams] = []
        self._given_up: set[Any] = set()  # schedulers; None stands for the whole call
        self._checked: set[DenoiserSpec] = set()  # whose conditional rows have run alone
        self._rows_asked = self._rows_run = 0
        self._obstacle: str | None = NO_STEPS  # the reason to give if too little is saved
        self._ended: _Ended | None = None
        self._streams = 0  # that have taken that step
        self.close()

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        history = self._follow(call)
        output = self._answer(history, call, forward)
        if history and history.state is None:  # after the pass, since some quantised layers rearrange themselves in it
            history.state = _glance(call)
        return output

    def _answer(self, history: BranchHistory | None, call: DenoiserCall, forward: Forward) -> Any:
        if call.spec.is_controlnet:
            return self._controlnets.forward(call.branch, lambda: forward(call), skip=self._kind == SKIPPED)
        self._rows_asked += call.rows
        if history is None:
            return self._run(call, forward)
        return (self._computed if self._kind == FULL else self._predicted)(history, call, forward)

    @property
    def in_loop(self) -> bool:
        return bool(self._histories)

    def call_back(self, callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result, is_edited = watch_latents(callback, args, kwargs)
        if is_edited:
            self._restart("a callback edited the latents")
        return result

    def end_step(self, scheduler: Any, arguments: Arguments) -> None:
        if scheduler is None or scheduler in self._given_up or not self._made:
            return self.close()
        if reason := attempt(lambda: self._advance(scheduler, arguments), None)[1]:
            self.close()
            self._give_up(scheduler, reason)

    def before_further_step(self, scheduler: Any, arguments: Arguments) -> None:
        """Reads a second scheduler before its first step, since a dry run goes on from the state that it copies."""
        if self._ended and not self._ended.place and arguments.keys() >= STEPPED:
            self._follow_streams(partial(self._loops[-1].admit, scheduler, arguments, self._streams))

    def after_step(self, arguments: Arguments, output: Any) -> Any:
        """Returns the output of any scheduler's `step`, with its latents where the policy wants them."""
        if self._ended is None or not arguments.keys() >= STEPPED:
            return output
        engine, index, kind, restart, policy = self._ended
        stream = self._streams
        self._streams += 1
        result, *others = tensors(output)
        given = arguments["sample"], crop(arguments["model_output"], arguments["sample"].shape), result
        step = SchedulerStep(index, stream, restart, *given)
        if not self._follow_streams(partial(self._loops[-1].observe, step, kind == FULL)):
            return output
        if self._observer:
            self._observer.on_step(step)
        moved = None
        if policy:
            with engine.on_course():
                moved = policy.move(index, stream, *given)
        if not stream and self._edits:
            self._edits.after_step(result if moved is None else moved)
        return output if moved is None or moved is result else fill(output, [moved, *others])

    def release(self) -> None:
        if not self.in_loop:
            self._ended = None  # a solver's latents, before the decoder needs the memory

    def close(self) -> None:
        """Forgets the loop."""
        self._sampler: Sampler | None = None
        self._engine: Engine | None = None
        self._conditional: ConditionalBranch | None = None
        self._controlnets = ControlNets(self.report)
        self._edits: LatentEdits | None = None
        self._histories: dict[Branch, BranchHistory] = {}  # of this step's branches and the last one's
        self._made: list[Branch] = []
        self._ended = None

    def finish(self, delivered: int | None) -> None:
        """Is told that the call has returned so many samples, if that is known."""
        allowed = min(self.context.options.budget + QUIET_EXCESS, 1)
        if self._obstacle and not self._given_up and self._rows_run >= allowed * self._rows_asked:
            self._overspend(self._obstacle)
        self._planner.estimate([loop.samples for loop in self._loops], delivered)
        if self._observer and self._loops:
            self._observer.on_readings(self._loops[0].read())

    @property
    def _kind(self) -> str:
        return self._engine.kind if self._engine else FULL

    def _overspend(self, reason: str) -> None:
        if self._observer:
            self._observer.on_overspend(reason)
        self.context.state(Fact.OVERSPEND, reason)

    def _give_up(self, scheduler: Any, reason: str) -> None:
        self._given_up.add(scheduler)
        self._made = []
        self._histories = {}
        self._engine = None
        self._planner.give_up()
        self._overspend(reason)

    def _follow_streams(self, action: Callable[[], None]) -> bool:
        """Returns whether the action succeeded. If it did not, the rest of the call runs every pass."""
        if reason := attempt(action, None)[1]:
            self.close()
            self._give_up(None, reason)
        return not reason

    def _follow(self, call: DenoiserCall) -> BranchHistory | None:
        if None not in self._given_up and (reason := obstacles.to_skipping(call.survey)):
            self._give_up(None, reason)
        if None in self._given_up:
            return None
        if self._sampler and self._sampler.scheduler.timesteps is not self._sampler.timesteps:
            self.close()
        engine = self._engine
        if engine and engine.policy and not self._made:
            self._open_step(engine)
        # A profile that was fitted with a restart at this step needs it.
        needs_restart = engine and engine.policy and engine.index in engine.policy.restarts
        if call.recast_from in self._histories and not needs_restart:
            self._histories[call.branch] = self._histories.pop(call.recast_from)
        if (history := self._histories.get(call.branch)) is None:
            self._restart(call.change or BRANCH_ADDED)
            history = self._histories[call.branch] = BranchHistory(call)
        elif history.state is not None and history.state != _glance(call):
            self._restart(WEIGHTS_CHANGED)
        if engine and engine.index == 1 and engine.kind != FULL and history.repeats_first_time(call):
            engine.kind = FULL  # no step has yet shown that the loop follows the timesteps
        if call.user_code.between_steps and not call.spec.is_controlnet:
            self._edits = self._edits or LatentEdits(call.user_code, self._restart)
            self._edits.before_pass(call.latents, self._sampler, engine.index if engine else 0)
        self._made.append(call.branch)
        return history

    def _open_step(self, engine: Engine) -> None:
        """Decides what it computes, now that every scheduler has taken the last one."""
        with engine.on_course():
            self._planner.check_course()
        if engine.begin(self._loops[-1].read) == CONDITIONAL and not self._can_run_alone():
            engine.kind = FULL

    def _restart(self, reason: str) -> None:
        if self._engine:
            self._engine.restart(reason)
            self.report.restarts.setdefault(self._engine.index, reason)
        for history in self._histories.values():
            history.state = None
        self._conditional = None

    def _run(self, call: DenoiserCall, forward: Forward) -> Any:
        self._controlnets.deliver(call.arguments)
        output = forward(call)
        self._rows_run += call.rows
        self.report.spent = self._rows_run / self._rows_asked
        return output

    def _predicted(self, history: BranchHistory, call: DenoiserCall, forward: Forward) -> Any:
        engine = self._engine
        assert engine and engine.policy
        self.context.state(Fact.SAVING, engine.policy.saving)
        self.report.exact = False
        values = engine.predicted(history, call.latents)
        if engine.loop.queryable:
            history.keep_time(call, engine.index)
        conditional = self._conditional if self._kind == CONDITIONAL else None
        if conditional and history is conditional.history:
            conditional.pin(values, tensors(self._run(call.for_rows(conditional.rows), forward)))
            self.report.passes_shrunk += conditional.shares_call
        else:
            self.report.passes_predicted += 1
            self.report.spent = self._rows_run / self._rows_asked
        if conditional:
            conditional.move(history, values)
        return history.output(values)

    def _computed(self, history: BranchHistory, call: DenoiserCall, forward: Forward) -> Any:
        conditional = self._conditional
        engine = self._engine
        alone = None
        # The check costs a pass, so it waits for a step that is followed by one that needs it.
        is_due = engine and not self._can_run_alone() and engine.ahead[1:].lstrip(SKIPPED).startswith(CONDITIONAL)
        if conditional and history is conditional.history and is_due:
            alone = call.for_rows(conditional.rows)  # taken first, since the UNet empties a list that it is given
        output = self._run(self._queried(history, call), forward)
        if reason := attempt(partial(history.keep, output, call, engine is None or engine.loop.noisy), None)[1]:
            self._restart(reason)
            self._obstacle = reason
            return output
        if conditional and alone:
            output = history.output(history.values)  # a CUDA graph writes the next output over the last
            run = partial(self._run, forward=forward)
            expected = conditional.views(history.values)
            if reason := attempt(partial(check_rows, alone, run, expected), None)[1]:
                self._give_up(None, reason)
            else:
                self._checked.add(alone.spec)
                self.report.passes_shrunk += 1
        if self._engine is None:
            return output
        values = self._engine.computed(history, history.latents, history.values)
        if values is history.values:
            return output
        if conditional:
            if history is conditional.history:  # it was never predicted, so it has nothing to make up
                conditional.pin(values, conditional.views(history.values))
            conditional.move(history, values)
        return history.output(values)

    def _queried(self, history: BranchHistory, call: DenoiserCall) -> DenoiserCall:
        """Returns the call that the policy wants made. Its timestep is one that the pipeline itself has passed."""
        if not (self._engine and history.times):
            return call
        step, latents = self._engine.query(history, call.latents)
        time = history.times.get(step.place, call.arguments[call.spec.time])
        return replace(call, arguments=call.arguments | {call.spec.latents: latents, call.spec.time: time})

    def _can_run_alone(self) -> bool:
        conditional = self._conditional
        return conditional is not None and (not conditional.shares_call or conditional.history.spec in self._checked)

    def _advance(self, scheduler: Any, arguments: Arguments) -> None:
        calls = [self._histories[branch] for branch in self._made if not branch.spec.is_controlnet]
        with as_unsupported(f"{type(scheduler).__name__} is not a scheduler that cfgcache can read"):
            mixed = arguments["model_output"]
            sample = arguments["sample"]
            sampler = self._sampler = self._sampler or self._planner.sampler(scheduler, arguments, calls, sample)
        engine = self._engine or self._start(sampler, calls)
        index = engine.index
        sampler.check_step(index, scheduler, arguments)
        if self._edits:
            self._edits.before_step(sample, sampler, index)
        if len(self._histories) > len(self._made):
            self._restart("a branch was dropped")
        self._histories = {branch: self._histories[branch] for branch in self._made}
        self._made = []

        kind = engine.kind
        restart = engine.outcome().restarts.get(index)
        engine.end(calls, sample.shape[1:], partial(self._learn, engine, sampler, calls, mixed, sample))
        policy = engine.policy
        if restart and not (policy and (index in policy.restarts or set(policy.passes) == {FULL})):
            self._obstacle = f"its history kept restarting: {restart}"
        self._planner.note_step(index)
        if self.report.steps and not index:
            self.report.steps += " "  # between two loops
        self.report.steps += kind

        for history in calls:
            history.end_step()
        self._controlnets.end_step()
        if self._conditional:
            self._conditional.end_step()
        if engine.index == len(engine.loop.steps):
            self.close()
        self._ended = _Ended(engine, index, kind, restart, policy)
        self._streams = 0

    def _start(self, sampler: Sampler, calls: list[BranchHistory]) -> Engine:
        """Returns an engine that has been told of the first step's passes."""
        self._engine = Engine(sampler.loop, on_off_course=self._planner.leave_policy)
        for history in calls:
            if history.values:
                self._engine.computed(history, history.latents, history.values)
        is_gauged = self._observer is not None or self.context.options.profile is not None
        self._loops.append(Streams(sampler, calls, is_gauged, self._group))
        return self._engine

    def _learn(
        self, engine: Engine, sampler: Sampler, calls: list[BranchHistory], mixed: Tensor, sample: Tensor
    ) -> None:
        """Learns from a step that was computed in full: the policy, and which branch is the conditional one."""
        if engine.loop.noisy and not all(map(engine.knows, calls)):
            check_plain(calls, mixed, sample)
        if engine.loop.queryable and not all(history.is_queryable for history in calls):  # since a restart
            sampler.loop = engine.loop = replace(engine.loop, queryable=False)
            with engine.on_course():
                raise Replan
        if engine.policy is None:
            engine.policy = self._planner.choose(sampler, engine.index, calls, sample)
            self._obstacle = None if engine.policy else ONE_BRANCH
        if CONDITIONAL in engine.ahead and not self._conditional:  # a later step may tell what this one cannot
            self._conditional, reason = attempt(lambda: find_conditional(calls, mixed, sample), None)
            self._obstacle = reason or self._obstacle


def _glance(call: DenoiserCall) -> bytes | None:
    return call.state_of(lambda: call.survey.everything, glance=True)
