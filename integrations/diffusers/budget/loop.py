"""Follows a pipeline's denoising loops, and decides for each denoiser call whether it runs.

The scheduler's `step` is only watched. It ends a step, and its first call tells how long the loop is.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cfgcache.budget import MIN_REAL_STEPS, real_steps
from cfgcache.context import Context

from ...common.fallback import Unsupported
from ...common.hooks import tensors
from ..family import Arguments
from ..roles import latents_of
from .anchor import Anchor
from .callbacks import watch_callbacks
from .controls import Controls
from .mix import branch_weights, check_plain, find_branches
from .models import check_skippable, find_timed_models, read_state
from .sampler import OFF_SCHEDULE, Sampler, read_sampler
from .series import Series

MAX_CALLS = 64  # in one step; each holds a few latents
QUIET_EXCESS = 0.15  # over the budget, which covers a restart or two
# The share of full steps below which predict="guidance" loses to a multistep solver's shorter run.
MULTISTEP_GUIDANCE = 0.45
NO_STEPS = "the pipeline does not step its scheduler after its denoiser"
NOISE_WARNING = "cfgcache holds its estimates, since the scheduler adds noise: the result strays further from stock's"

Compute = Callable[[Arguments], Any]


class Budget:
    def __init__(self, pipe: Any, call: Context, runs_user_code: bool, denoising_end: Any) -> None:
        self._pipe, self._call, self._report = pipe, call, call.report
        self._runs_user_code = runs_user_code
        self._denoising_end = denoising_end
        self._guidance_only = call.options.predict == "guidance"
        self.models = find_timed_models(pipe)
        self._states: dict[nn.Module, list[Any]] = {}
        self._refused: set[Any] = set()  # schedulers; None stands for the whole call
        self._rows_asked = self._rows_run = 0
        # The reason to give if too little is saved.
        self._obstacle: str | None = NO_STEPS if self.models else "none of the pipeline's models takes a timestep"
        self.end_loop()

    def end_loop(self) -> None:
        self._sampler: Sampler | None = None
        self._real: frozenset[int] | None = None
        self._anchor: Anchor | None = None
        self._controls = Controls(self._report)
        self._index = 0
        self._due: list[Series] = []  # the last step's calls that this step has yet to make
        self._made: list[Series] = []
        self._predicting = False

    def finish(self) -> None:
        allowed = self._call.options.budget + QUIET_EXCESS
        if self._obstacle and not self._refused and self._rows_run >= min(allowed, 1) * self._rows_asked:
            self._call.overspend(self._obstacle)

    def watch(self, arguments: Arguments) -> Arguments:
        return watch_callbacks(arguments, lambda: self._restart("a callback edited the latents"))

    def forward(self, model: nn.Module, arguments: Arguments, compute: Compute) -> Any:
        series = None if None in self._refused else self._recognise(model, arguments)
        if self.models[model]:
            skip = self._predicting and not self._guidance_only
            return self._controls.forward(series, lambda: compute(arguments), skip) if series else compute(arguments)
        latents = latents_of(model, arguments)
        rows = 1 if latents is None else len(latents)
        self._rows_asked += rows
        if series is None:
            return self._run(compute, arguments, rows)
        return (self._predicted if self._predicting else self._computed)(series, arguments, compute)

    def step(self, scheduler: Any, arguments: Arguments) -> None:
        """`arguments` are those of the scheduler's `step`, which has yet to run."""
        if not self._made:  # a second scheduler, for sound or actions
            return
        if scheduler in self._refused:
            return self.end_loop()
        try:
            self._end_step(scheduler, arguments)
        except Unsupported as refusal:
            self._refuse(scheduler, str(refusal))

    def _refuse(self, scheduler: Any, reason: str) -> None:
        self._refused.add(scheduler)
        if scheduler is not None:
            self.end_loop()
        self._predicting, self._made, self._due = False, [], []
        self._call.overspend(reason)

    def _recognise(self, model: nn.Module, arguments: Arguments) -> Series | None:
        if self._sampler and self._sampler.scheduler.timesteps is not self._sampler.timesteps:
            self.end_loop()
        try:
            self._inspect(model)
        except Unsupported as refusal:
            self._refuse(None, str(refusal))
            return None
        series = next((due for due in self._due if due.matches(model, arguments, not self._runs_user_code)), None)
        if series is None:
            self._restart(self._due[0].difference(model, arguments) if self._due else "a branch was added")
            series = Series(model, arguments)
        else:
            self._due.remove(series)
        self._made.append(series)
        return series

    def _inspect(self, model: nn.Module) -> None:
        if torch.is_grad_enabled():
            raise Unsupported("gradients are enabled")
        if len(self._made) >= MAX_CALLS:
            raise Unsupported(NO_STEPS)
        first = model not in self._states
        if first or (self._runs_user_code and all(series.model is not model for series in self._made)):
            check_skippable(model)
            state = read_state(model) if self._runs_user_code else []
            if not first and state != self._states[model]:
                self._restart("the weights changed")
            self._states[model] = state

    def _restart(self, reason: str) -> None:
        """Forget every branch's past, since a mix of predicted and real branches would amplify the error."""
        if self._sampler and self._index not in self._report.restarts:
            self._report.restarts[self._index] = reason
            self._obstacle = f"its history kept restarting: {reason}"
        for series in (*self._due, *self._made):
            series.track.clear()
        self._predicting, self._anchor = False, None

    def _run(self, compute: Compute, arguments: Arguments, rows: int) -> Any:
        self._controls.deliver(arguments)
        self._rows_run += rows
        self._report.spent = self._rows_run / self._rows_asked
        return compute(arguments)

    def _predicted(self, series: Series, arguments: Arguments, compute: Compute) -> Any:
        assert self._sampler
        values = series.predict(self._sampler.steps[self._index], self._sampler, arguments)
        anchor = self._anchor
        if anchor and series is anchor.series:
            anchor.pin(values, list(tensors(self._run(compute, anchor.alone(arguments), anchor.rows))))
            self._report.passes_shrunk += anchor.rows < series.rows
        else:
            self._report.passes_predicted += 1
            self._report.spent = self._rows_run / self._rows_asked
        if anchor:
            anchor.move(series, values)
        return series.output(values)

    def _computed(self, series: Series, arguments: Arguments, compute: Compute) -> Any:
        anchor, sampler = self._anchor, self._sampler
        # Taken first, since the UNet empties a list that it is given.
        alone = anchor.alone(arguments) if anchor and anchor.unproven and series is anchor.series else None
        output = self._run(compute, arguments, series.rows)
        try:
            series.keep(output, arguments, sampler)
        except Unsupported as refusal:
            self._restart(str(refusal))
            self._obstacle = str(refusal)
            return output
        if anchor and alone:
            try:
                anchor.prove(lambda: self._run(compute, alone, anchor.rows))
                self._report.passes_shrunk += 1
            except Unsupported as refusal:
                self._refuse(None, str(refusal))
                return output

        values = series.track.correct(sampler.steps[self._index], series.values) if sampler else series.values
        if values is series.values:
            return output
        if anchor:
            if series is anchor.series:  # it was never predicted, so it has nothing to make up
                anchor.pin(values, anchor.views(series.values))
            anchor.move(series, values)
        return series.output(values)

    def _end_step(self, scheduler: Any, arguments: Arguments) -> None:
        if self._sampler is None:
            self._sampler = read_sampler(self._pipe, scheduler, arguments, self._denoising_end)
        sampler = self._sampler
        if scheduler is not sampler.scheduler or not sampler.is_at(self._index, arguments["timestep"]):
            raise Unsupported(OFF_SCHEDULE)
        if self._due:
            self._restart("a branch was dropped")
        calls = [series for series in self._made if not self.models[series.model]]
        if calls and all(series.values for series in calls):
            self._learn(sampler, calls, arguments["model_output"], arguments["sample"])
            for series in calls:
                series.settle(sampler.steps[self._index], sampler, arguments["sample"])

        self._controls.end_step(self._made)
        if self._anchor:
            self._anchor.end_step()
        self._index, self._due, self._made = self._index + 1, self._made, []
        if self._index == len(sampler.steps):
            return self.end_loop()
        self._predicting = (
            self._real is not None
            and self._index not in self._real
            and all(series.track.ready for series in calls)
            and (not self._guidance_only or (self._anchor is not None and not self._anchor.unproven))
        )

    def _learn(self, sampler: Sampler, calls: list[Series], mixed: torch.Tensor, sample: torch.Tensor) -> None:
        """Plan the loop from its first real step, and find the anchor again after a restart."""
        if sampler.noisy and any(series.track.empty for series in calls):
            check_plain(calls, mixed, sample)
        budget, length = self._call.options.budget, len(sampler.steps)
        if not self._guidance_only:
            return self._plan(sampler, budget * length)
        if self._anchor:
            return
        branches = find_branches(calls, sample)
        count = len(branches)
        # A guider may bring its other branches in later.
        if budget < 1 / count - 1e-9 and not self._index and (count > 1 or not hasattr(self._pipe, "guider")):
            raise ValueError(_too_low(budget, count))
        try:
            if count == 1:
                raise Unsupported("there is no guidance to predict")
            self._anchor = Anchor(branches, branch_weights(branches, mixed, sample))
        except Unsupported as refusal:  # a later step may tell
            self._obstacle = str(refusal)
        else:
            self._plan(sampler, ((budget * count - 1) * length - self._anchor.unproven) / (count - 1))

    def _plan(self, sampler: Sampler, affordable: float) -> None:
        if self._real is not None:
            return
        count, length = math.floor(affordable + 1e-6), len(sampler.steps)
        least, when = MIN_REAL_STEPS, ""
        if self._guidance_only and sampler.multistep and MULTISTEP_GUIDANCE * length > least:
            least, when = math.ceil(MULTISTEP_GUIDANCE * length), ' with predict="guidance" and a multistep solver'
        self._real = real_steps(sampler.steps, max(count, least))
        self._obstacle = None
        if count < least:
            self._call.overspend(f"a run of {length} steps needs {len(self._real)} of them in full{when}")
        if len(self._real) < length:
            self._call.note("guidance predicted" if self._guidance_only else "steps predicted")
            if sampler.noisy:
                self._call.note("estimates held")
                self._call.warn(NOISE_WARNING)


def _too_low(budget: float, branches: int) -> str:
    if branches == 1:
        return 'predict="guidance" needs guidance branches, and this call shows only one; use predict="all"'
    return (
        f'predict="guidance" always runs one of this call\'s {branches} branches, so the budget cannot be below '
        f'1/{branches}, got {budget}; raise it, or use predict="all"'
    )
