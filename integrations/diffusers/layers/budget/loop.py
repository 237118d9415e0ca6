"""Follows a pipeline's denoising loops, and decides for each denoiser call whether it runs.

The scheduler's first `step` tells how long the loop is. The passes are then a profile's, or else the default rule's.
"""

import math
from typing import Any

from torch import Tensor

from cfgcache.budget import MIN_REAL_STEPS, real_steps
from cfgcache.budget.entry import Entry
from cfgcache.budget.schedule import CONDITIONAL, FULL, SKIPPED, as_passes
from cfgcache.context import Context

from ....common.fallback import Unsupported, as_unsupported, attempt
from ....common.trees import tensors
from ...batching import Arguments
from ...branches import Branch, DenoiserCall, Forward
from ...spec import DenoiserSpec
from ..layer import Layer, check_result
from .callbacks import watch_callbacks
from .controlnets import ControlNets
from .follower import Follower
from .history import BranchHistory
from .mix import ConditionalBranch, check_plain, find_branches, find_conditional
from .sampler import OFF_SCHEDULE, Sampler
from .setting import read_setting

QUIET_EXCESS = 0.15  # over the budget, which covers a restart or two
# The share of full steps below which predict="guidance" loses to a multistep solver's shorter run.
MULTISTEP_GUIDANCE = 0.45
NO_STEPS = "the pipeline has no loop in which a scheduler steps after a model that takes a timestep"
NOISE_WARNING = "the scheduler adds noise, so under a budget the result can differ much from stock's"


class Budget(Layer):
    """For all the models of a loop. It spends more, and says so, where another layer would be dropped."""

    def __init__(
        self, pipe: Any, context: Context, args: tuple[Any, ...] | None, keywords: Arguments, follower: Follower | None
    ) -> None:
        super().__init__(context)
        self._pipe, self._args, self._keywords, self._follower = pipe, args, keywords, follower
        self._guidance_only = context.options.predict == "guidance"
        self._given_up: set[Any] = set()  # schedulers; None stands for the whole call
        self._proven: set[DenoiserSpec] = set()  # whose conditional rows have run alone
        self._rows_asked = self._rows_run = 0
        self._obstacle: str | None = NO_STEPS  # the reason to give if too little is saved
        self.end_loop()

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        history = self._follow(call)
        if call.spec.is_controlnet:
            return self._controlnets.forward(call.branch, lambda: forward(call), skip=self._kind == SKIPPED)
        self._rows_asked += call.rows
        if history is None:
            return self._run(call, forward)
        return (self._computed if self._kind == FULL else self._predicted)(history, call, forward)

    @property
    def in_loop(self) -> bool:
        return bool(self._histories)

    @property
    def _entry(self) -> Entry | None:
        return self._follower.entry if self._follower and self._sampler else None

    @property
    def _ahead(self) -> str:
        """The passes that are planned from this step on."""
        return (self._entry.passes if self._entry else self._rule)[self._index :]

    def watch(self, keywords: Arguments) -> Arguments:
        return watch_callbacks(keywords, lambda: self._restart("a callback edited the latents"))

    def end_step(self, scheduler: Any, arguments: Arguments) -> None:
        if scheduler is None or scheduler in self._given_up or not self._made:
            return self.end_loop()
        if reason := attempt(lambda: self._advance(scheduler, arguments), None)[1]:
            self.end_loop()
            self._give_up(scheduler, reason)

    def end_loop(self) -> None:
        self._sampler: Sampler | None = None
        self._rule = ""  # its passes, once they are planned
        self._conditional: ConditionalBranch | None = None
        self._controlnets = ControlNets(self.report)
        self._histories: dict[Branch, BranchHistory] = {}  # of this step's branches and the last one's
        self._made: list[Branch] = []
        self._index, self._kind = 0, FULL  # of this step

    def finish(self) -> None:
        allowed = min(self.context.options.budget + QUIET_EXCESS, 1)
        if self._obstacle and not self._given_up and self._rows_run >= allowed * self._rows_asked:
            self.context.overspend(self._obstacle)

    def _give_up(self, scheduler: Any, reason: str) -> None:
        self._given_up.add(scheduler)
        self._kind, self._made, self._histories = FULL, [], {}
        if self._follower:
            self._follower.stop()
        self.context.overspend(reason)

    def _follow(self, call: DenoiserCall) -> BranchHistory | None:
        if None not in self._given_up and (reason := call.spec.why_not(call.spec.check_skippable)):
            self._give_up(None, reason)
        if None in self._given_up:
            return None
        if self._sampler and self._sampler.scheduler.timesteps is not self._sampler.timesteps:
            self.end_loop()
        if call.branch not in self._histories:
            self._restart(call.change or "a branch was added")
            self._histories[call.branch] = BranchHistory(call)
        self._made.append(call.branch)
        return self._histories[call.branch]

    def _restart(self, reason: str) -> None:
        """Forget every branch's past, since a mix of predicted and real branches would amplify the error."""
        if self._sampler and self._index not in self.report.restarts:
            self.report.restarts[self._index] = reason
            self._obstacle = f"its history kept restarting: {reason}"
        if self._follower and self._entry and self._follower.restart(self._index, reason):
            self._obstacle = None
        for history in self._histories.values():
            history.clear()
        self._kind, self._conditional = FULL, None

    def _run(self, call: DenoiserCall, forward: Forward) -> Any:
        self._controlnets.deliver(call.arguments)
        output = forward(call)
        self._rows_run += call.rows
        self.report.spent = self._rows_run / self._rows_asked
        return output

    def _predicted(self, history: BranchHistory, call: DenoiserCall, forward: Forward) -> Any:
        assert self._sampler
        self.report.exact = False
        values = history.estimate(self._sampler.steps[self._index], self._sampler, call.latents)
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
        # The proof costs a pass, so it waits for a step that is followed by one that needs it.
        is_due = not self._is_proven() and self._ahead[1:].lstrip(SKIPPED).startswith(CONDITIONAL)
        if conditional and history is conditional.history and is_due:
            alone = call.for_rows(conditional.rows)  # taken first, since the UNet empties a list that it is given
        output = self._run(call, forward)
        if reason := attempt(lambda: history.keep(output, call, sampler), None)[1]:
            self._restart(reason)
            self._obstacle = reason
            return output
        if conditional and alone:
            output = history.output(history.values)  # a CUDA graph writes the next output over the last
            self._prove(alone, conditional.views(history.values), forward)
        if sampler is None or (self._entry and self._entry.weights):  # a fitted solver makes up for the error itself
            return output
        values = history.correct(sampler.steps[self._index], history.values)
        if values is history.values:
            return output
        if conditional and self._guidance_only:
            if history is conditional.history:  # it was never predicted, so it has nothing to make up
                conditional.pin(values, conditional.views(history.values))
            conditional.move(history, values)
        return history.output(values)

    def _prove(self, alone: DenoiserCall, expected: list[Tensor], forward: Forward) -> None:
        """Batched arguments are known only by their length, so compare once with the whole batch's output."""
        failure = "the conditional branch cannot be run without the others"
        try:
            check_result(alone.spec.model, lambda: self._run(alone, forward), expected, failure)
        except Unsupported as error:
            return self._give_up(None, str(error))
        self._proven.add(alone.spec)
        self.report.passes_shrunk += 1

    def _is_proven(self) -> bool:
        conditional = self._conditional
        return conditional is not None and (not conditional.shares_call or conditional.history.spec in self._proven)

    def _advance(self, scheduler: Any, arguments: Arguments) -> None:
        with as_unsupported(f"{type(scheduler).__name__} is not a scheduler that cfgcache can read"):
            end = self._keywords.get("denoising_end")
            pipe = None if self._args is None else self._pipe  # by hand, its step count is an earlier call's
            sampler = self._sampler = self._sampler or Sampler(pipe, scheduler, arguments, end)
            timestep, mixed, sample = arguments["timestep"], arguments["model_output"], arguments["sample"]
        if scheduler is not sampler.scheduler or not sampler.is_at(self._index, timestep):
            raise Unsupported(OFF_SCHEDULE)
        if len(self._histories) > len(self._made):
            self._restart("a branch was dropped")
        self._histories, self._made = {branch: self._histories[branch] for branch in self._made}, []
        calls = [history for history in self._histories.values() if not history.spec.is_controlnet]
        if self._follower and not self._index:
            branches = sum(history.rows for history in calls) / len(sample)
            setting = read_setting(self._pipe, self._args, self._keywords, sampler, branches, sample)
            self._follower.begin(setting, sampler.steps)
            self._obstacle = None if self._entry else self._obstacle
        is_real = calls and all(history.values for history in calls)
        if is_real:
            self._learn(sampler, calls, mixed, sample)
        if self._follower:
            self._follower.note_scale(self._index, getattr(self._pipe, "guidance_scale", None))
            self._follower.end_step(self._index, self._conditional)
        for history in calls if is_real else ():
            history.settle(sampler.steps[self._index], sampler, sample)

        self._controlnets.end_step()
        if self._conditional:
            self._conditional.end_step()
        self._index += 1
        if self._index == len(sampler.steps):
            return self.end_loop()
        kind = self._ahead[:1] or FULL
        is_ready = all(not history.empty if self._entry else history.ready for history in calls)
        self._kind = kind if is_ready and (kind != CONDITIONAL or self._is_proven()) else FULL

    def _learn(self, sampler: Sampler, calls: list[BranchHistory], mixed: Tensor, sample: Tensor) -> None:
        """Plan the loop from its first real step, and find the conditional branch again after a restart."""
        if sampler.noisy and any(history.empty for history in calls):
            check_plain(calls, mixed, sample)
        budget, length = self.context.options.budget, len(sampler.steps)
        if self._follower and self._entry:
            if self._follower.needs_conditional and not self._conditional:
                self._conditional, reason = attempt(lambda: find_conditional(calls, mixed, sample), None)
                self._obstacle = reason if CONDITIONAL in self._ahead else None
            return
        if not self._guidance_only:
            return self._plan(sampler, budget * length, 0)
        if self._conditional:
            return
        branches = find_branches(calls, sample)
        try:
            self._conditional = find_conditional(calls, mixed, sample)
        except Unsupported as error:  # a later step may tell, and a guider may bring its other branches in later
            self._obstacle = str(error)
        else:
            others = len(branches) - 1
            proof = (not self._is_proven()) / others  # in full steps
            self._plan(sampler, (budget * len(branches) - 1) * length / others - proof, proof)

    def _plan(self, sampler: Sampler, affordable: float, overhead: float) -> None:
        if self._rule:
            return
        count, length = math.floor(affordable + 1e-6), len(sampler.steps)
        least, when = MIN_REAL_STEPS, f", since a budget never runs fewer than {MIN_REAL_STEPS}"
        if self._guidance_only:
            least = max(least, math.ceil(MULTISTEP_GUIDANCE * length * sampler.multistep))
            when = ' with predict="guidance", which also runs the conditional branch in all others'
        real = max(count, least)
        full = real_steps(sampler.steps, real if real + overhead < length else length)
        self._rule = as_passes(full, length, CONDITIONAL if self._guidance_only else SKIPPED)
        self._obstacle = None
        if count < least:
            self.context.overspend(f"a run of {length} steps needs {len(full)} of them in full{when}")
        if len(full) < length:
            self.context.note("guidance predicted" if self._guidance_only else "steps predicted")
            if sampler.noisy:
                self.context.note("estimates held")
                self.context.warn(NOISE_WARNING)
