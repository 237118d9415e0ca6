"""Follows a pipeline's denoising loops, and has a policy answer the denoiser calls that are not to run.

The scheduler's first `step` tells how long the loop is. Until then, and for as long as it has no policy, all run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from cfgcache.budget import OffCourse, Policy
from cfgcache.budget.schedule import CONDITIONAL, FULL, SKIPPED
from cfgcache.context import Context
from cfgcache.distributed import Group
from cfgcache.facts import Fact

from ....common.fallback import Unsupported, as_unsupported, attempt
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
from .sampler import OFF_SCHEDULE, Sampler
from .streams import Streams

QUIET_EXCESS = 0.15  # over the budget, which covers a restart or two
NO_STEPS = "the pipeline has no loop in which a scheduler steps after a model that takes a timestep"


class _Ended(NamedTuple):
    """The step that the schedulers are taking."""

    place: int
    kind: str
    restart: str | None
    policy: Policy | None


class Budget(Layer):
    """For all the models of a loop. It spends more, and says so, where another layer would be dropped."""

    def __init__(self, context: Context, planner: Planner, observer: Observer | None, group: Group | None) -> None:
        super().__init__(context)
        self._planner, self._observer, self._group = planner, observer, group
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

    def after_step(self, scheduler: Any, arguments: Arguments, output: Any) -> Any:
        """The output of any scheduler's `step`, with its latents where the policy wants them."""
        if self._ended is None or not {"sample", "model_output"} <= arguments.keys():
            return output
        (index, kind, restart, policy), stream, self._streams = self._ended, self._streams, self._streams + 1
        result, *others = tensors(output)
        given = arguments["sample"], crop(arguments["model_output"], arguments["sample"].shape), result
        step = SchedulerStep(index, stream, restart, *given)
        if reason := attempt(partial(self._loops[-1].observe, scheduler, arguments, step, kind == FULL), None)[1]:
            self.close()
            self._give_up(None, reason)
            return output
        if self._observer:
            self._observer.on_step(step)
        moved = self._on_course(partial(policy.move, index, stream, *given)) if policy else None
        if not stream and self._edits:
            self._edits.after_step(result if moved is None else moved)
        return output if moved is None or moved is result else fill(output, [moved, *others])

    def release(self) -> None:
        if not self.in_loop:
            self._ended = None  # a solver's latents, before the decoder needs the memory

    def close(self) -> None:
        """Forget the loop."""
        self._sampler: Sampler | None = None
        self._policy: Policy | None = None
        self._conditional: ConditionalBranch | None = None
        self._controlnets = ControlNets(self.report)
        self._edits: LatentEdits | None = None
        self._histories: dict[Branch, BranchHistory] = {}  # of this step's branches and the last one's
        self._made: list[Branch] = []
        self._index, self._kind = 0, FULL  # of this step
        self._kind_before = FULL
        self._restarted: str | None = None  # in this step, and why
        self._has_restarted = False
        self._ended = None

    def finish(self, delivered: int | None) -> None:
        """The call has returned so many samples, if that is known."""
        allowed = min(self.context.options.budget + QUIET_EXCESS, 1)
        if self._obstacle and not self._given_up and self._rows_run >= allowed * self._rows_asked:
            self._overspend(self._obstacle)
        self._planner.estimate([loop.samples for loop in self._loops], delivered)
        if self._observer and self._loops:
            self._observer.on_readings(self._loops[0].read())

    @property
    def _ahead(self) -> str:
        """The passes that are planned from this step on."""
        return self._policy.passes[self._index :] if self._policy else ""

    def _overspend(self, reason: str) -> None:
        if self._observer:
            self._observer.on_overspend(reason)
        self.context.state(Fact.OVERSPEND, reason)

    def _give_up(self, scheduler: Any, reason: str) -> None:
        self._given_up.add(scheduler)
        self._kind, self._made, self._histories, self._policy = FULL, [], {}, None
        self._planner.give_up()
        self._overspend(reason)

    def _on_course(self, follow_policy: Any) -> Any:
        try:
            return follow_policy()
        except OffCourse as error:
            self._policy, self._kind = None, FULL
            for history in self._histories.values():
                history.notes = None
            return self._planner.leave_policy(error)

    def _follow(self, call: DenoiserCall) -> BranchHistory | None:
        if None not in self._given_up and (reason := obstacles.to_skipping(call.survey)):
            self._give_up(None, reason)
        if None in self._given_up:
            return None
        if self._sampler and self._sampler.scheduler.timesteps is not self._sampler.timesteps:
            self.close()
        if self._policy and not self._made:
            self._open_step(self._policy)
        # A profile that was fitted with a restart at this step needs it.
        if call.recast_from in self._histories and not (self._policy and self._index in self._policy.restarts):
            self._histories[call.branch] = self._histories.pop(call.recast_from)
        if (history := self._histories.get(call.branch)) is None:
            self._restart(call.change or BRANCH_ADDED)
            history = self._histories[call.branch] = BranchHistory(call)
        elif history.state is not None and history.state != _glance(call):
            self._restart(WEIGHTS_CHANGED)
        if self._index == 1 and self._kind != FULL and history.repeats_first_time(call):
            self._kind = FULL  # no step has yet shown that the loop follows the timesteps
        if call.user_code.between_steps and not call.spec.is_controlnet:
            self._edits = self._edits or LatentEdits(call.user_code, self._restart)
            self._edits.before_pass(call.latents, self._sampler, self._index)
        self._made.append(call.branch)
        return history

    def _open_step(self, policy: Policy) -> None:
        """Decide what it computes, now that every scheduler has taken the last one."""
        if self._kind_before == FULL:
            policy.review(self._index - 1, self._loops[-1].read)
        self._on_course(self._planner.check_course)
        self._on_course(partial(policy.begin, self._index))
        needs = policy.needs if self._has_restarted else 1  # the passes were placed for an unbroken run
        is_ready = all(len(each.computed) >= needs for each in self._histories.values() if not each.spec.is_controlnet)
        kind = self._ahead[:1] if is_ready and self._policy else FULL
        self._kind = FULL if kind == CONDITIONAL and not self._can_run_alone() else kind

    def _restart(self, reason: str) -> None:
        """Forget every branch's past, since a mix of predicted and computed branches would amplify the error."""
        if self._sampler:
            self._restarted, self._has_restarted = self._restarted or reason, True
            self.report.restarts.setdefault(self._index, reason)
        for history in self._histories.values():
            history.forget()
            history.state = None
        self._kind, self._conditional = FULL, None

    def _run(self, call: DenoiserCall, forward: Forward) -> Any:
        self._controlnets.deliver(call.arguments)
        output = forward(call)
        self._rows_run += call.rows
        self.report.spent = self._rows_run / self._rows_asked
        return output

    def _predicted(self, history: BranchHistory, call: DenoiserCall, forward: Forward) -> Any:
        assert self._sampler and self._policy
        self.context.state(Fact.SAVING, self._policy.saving)
        self.report.exact = False
        values = history.estimate(self._policy, self._sampler.steps[self._index], self._sampler, call.latents)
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
        conditional, sampler, alone = self._conditional, self._sampler, None
        # The check costs a pass, so it waits for a step that is followed by one that needs it.
        is_due = not self._can_run_alone() and self._ahead[1:].lstrip(SKIPPED).startswith(CONDITIONAL)
        if conditional and history is conditional.history and is_due:
            alone = call.for_rows(conditional.rows)  # taken first, since the UNet empties a list that it is given
        output = self._run(call, forward)
        if reason := attempt(lambda: history.keep(output, call, sampler), None)[1]:
            self._restart(reason)
            self._obstacle = reason
            return output
        if conditional and alone:
            output = history.output(history.values)  # a CUDA graph writes the next output over the last
            run, expected = partial(self._run, forward=forward), conditional.views(history.values)
            if reason := attempt(partial(check_rows, alone, run, expected), None)[1]:
                self._give_up(None, reason)
            else:
                self._checked.add(alone.spec)
                self.report.passes_shrunk += 1
        if sampler is None or self._policy is None:
            return output
        values = self._policy.correct(history, sampler.steps[self._index], history.values)
        if values is history.values:
            return output
        if conditional:
            if history is conditional.history:  # it was never predicted, so it has nothing to make up
                conditional.pin(values, conditional.views(history.values))
            conditional.move(history, values)
        return history.output(values)

    def _can_run_alone(self) -> bool:
        conditional = self._conditional
        return conditional is not None and (not conditional.shares_call or conditional.history.spec in self._checked)

    def _advance(self, scheduler: Any, arguments: Arguments) -> None:
        with as_unsupported(f"{type(scheduler).__name__} is not a scheduler that cfgcache can read"):
            sampler = self._sampler = self._sampler or self._planner.sampler(scheduler, arguments)
            timestep, mixed, sample = arguments["timestep"], arguments["model_output"], arguments["sample"]
        if scheduler is not sampler.scheduler or not sampler.is_at(self._index, timestep):
            raise Unsupported(OFF_SCHEDULE)
        if self._edits:
            self._edits.before_step(sample, sampler, self._index)
        if len(self._histories) > len(self._made):
            self._restart("a branch was dropped")
        self._histories, self._made = {branch: self._histories[branch] for branch in self._made}, []
        calls = [history for history in self._histories.values() if not history.spec.is_controlnet]
        index, restart, self._restarted = self._index, self._restarted, None
        if not index:
            is_gauged = self._observer is not None or self.context.options.profile is not None
            self._loops.append(Streams(sampler, calls, is_gauged, self._group))
        if self._policy:
            self._on_course(partial(self._policy.check, index, restart))
        if calls and all(history.values for history in calls):
            self._learn(sampler, calls, mixed, sample)
        is_expected = self._policy and (index in self._policy.restarts or set(self._policy.passes) == {FULL})
        if restart and not is_expected:
            self._obstacle = f"its history kept restarting: {restart}"
        self._planner.note_step(index)
        self.report.steps += " " * bool(self.report.steps and not index) + self._kind

        self._controlnets.end_step()
        if self._conditional:
            self._conditional.end_step()
        ended, self._index = _Ended(index, self._kind, restart, self._policy), index + 1
        self._kind_before, self._kind = self._kind, FULL
        if self._index == len(sampler.steps):
            self.close()
        self._ended, self._streams = ended, 0

    def _learn(self, sampler: Sampler, calls: list[BranchHistory], mixed: Tensor, sample: Tensor) -> None:
        """From a step that was computed in full: the policy, which branch is the conditional one, and the history."""
        if sampler.noisy and not all(history.computed for history in calls):
            check_plain(calls, mixed, sample)
        if self._policy is None:
            self._policy = self._planner.choose(sampler, self._index, calls, sample)
            self._obstacle = None if self._policy else ONE_BRANCH
        if CONDITIONAL in self._ahead and not self._conditional:  # a later step may tell what this one cannot
            self._conditional, reason = attempt(lambda: find_conditional(calls, mixed, sample), None)
            self._obstacle = reason or self._obstacle
        for history in calls:
            history.settle(sampler.steps[self._index], sampler, sample, self._policy.memory if self._policy else 2)


def _glance(call: DenoiserCall) -> bytes | None:
    return call.state_of(lambda: call.survey.everything, glance=True)
