"""Follows a profile through a loop: finds its entry, applies its solver, and leaves it if the loop goes another way."""

from typing import Any

from torch import Tensor

from cfgcache.budget import Step
from cfgcache.budget.entry import Entry, Setting
from cfgcache.budget.profile import find_entry
from cfgcache.budget.schedule import CONDITIONAL, FULL, SKIPPED
from cfgcache.budget.solver import Solver, moved
from cfgcache.context import Context

from ....common.trees import fill, tensors
from ...batching import Arguments, crop
from .mix import ConditionalBranch


class Follower:
    """Without an `entry`, the budget runs the default rule."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.entry: Entry | None = None
        self._is_off_course = False  # in any loop of the call
        self._solvers: dict[int, Solver] = {}
        self._restarts: set[int] = set()
        self._scale: Any = None
        self._step = self._scheduler = 0  # the latter counts a step's schedulers, as for video and sound

    @property
    def needs_conditional(self) -> bool:
        return self.entry is not None and CONDITIONAL in self.entry.passes

    def begin(self, setting: Setting, steps: tuple[Step, ...]) -> None:
        """A loop's first step has been computed, and its scheduler is about to take it."""
        self._solvers, self._restarts = {}, set()
        if isinstance(entry := self._find(setting, steps), str):
            return self._leave(entry)
        self.entry = entry
        if set(entry.passes) != {FULL}:
            self._context.note("steps predicted by a profile")
        context, fitted = self._context, entry.fitted_for
        if context.options.kv_bits:
            context.explain("the profile was measured without kv_bits, so its PSNR is not to be expected")
        elif entry.scores and not self._is_off_course:
            context.report.expected_psnr = entry.score.psnr
        if fitted.latents != setting.latents:
            context.explain(f"the profile was measured on latents of {fitted.size}, not {setting.size}")
        if fitted.adapters != setting.adapters:
            context.explain(f"the profile was measured with {fitted.adapters} LoRAs loaded, not {setting.adapters}")

    def restart(self, step: int, reason: str) -> bool:
        """Whether the calibrated runs had this restart too."""
        self._restarts.add(step)
        if self.entry and step not in self.entry.restarts:
            self._leave(f"at step {step} {reason}, unlike in the calibrated runs")
        return self.entry is not None

    def note_scale(self, step: int, scale: Any) -> None:
        """A callback may change the guidance scale, and a profile records only the first."""
        if not step:
            self._scale = scale
        elif self.entry and isinstance(scale, (int, float)) and scale != self._scale:
            self._is_off_course, self._context.report.expected_psnr = True, None
            self._context.explain("the guidance scale changed: the profile's PSNR holds only if it was calibrated so")

    def end_step(self, step: int, conditional: ConditionalBranch | None) -> None:
        self._step, self._scheduler = step, 0
        if self.entry and step in self.entry.restarts and step not in self._restarts:
            self._leave(f"the model or the branches did not change at step {step}, as they did in the calibrated runs")

    def after_step(self, arguments: Arguments, output: Any) -> Any:
        """The output of a scheduler's `step`, with its latents moved if a segment ends here."""
        entry, step, scheduler = self.entry, self._step, self._scheduler
        self._scheduler += 1
        if entry is None or not entry.weights:
            return output
        if scheduler >= len(entry.weights):
            if not step:  # one that steps only later belongs to another stage
                self._leave("the loop steps more schedulers than in the calibrated runs")
            return output
        solver, sample = self._solvers.setdefault(scheduler, Solver(entry.fitted_for.noisy)), arguments["sample"]
        solver.record(entry.passes[step] != SKIPPED, sample, crop(arguments["model_output"], sample.shape))
        if entry.passes[step + 1 :].startswith(SKIPPED):
            return output
        result, *others = tensors(output)
        segment = step - entry.passes.count(SKIPPED, 0, step + 1)
        result = self._move(solver.terms(result), entry.weights[scheduler], segment)
        if step + 1 == len(entry.passes):
            del self._solvers[scheduler]  # before the decoder needs the memory
        return fill(output, [result, *others])

    def stop(self) -> None:
        self.release()
        self._is_off_course, self._context.report.expected_psnr = True, None

    def release(self) -> None:
        self.entry, self._solvers = None, {}

    def _find(self, setting: Setting, steps: tuple[Step, ...]) -> Entry | str:
        assert self._context.options.profile
        return find_entry(self._context.options.profile, setting)

    def _move(self, terms: list[Tensor], weights: tuple[tuple[float, ...], ...], segment: int) -> Tensor:
        return moved(terms, weights[segment])

    def _leave(self, difference: str) -> None:
        self.stop()
        reason = f"the profile does not fit this call: {difference}"
        self._context.fall_back(reason, "running the default rule at the profile's budget")
