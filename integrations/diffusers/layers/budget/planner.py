"""Gives each loop its policy, from the options of the call, and tells the user what to expect of it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from cfgcache.budget import MIN_COMPUTED_STEPS, Calibrated, Policy, Rule, Step, computed_steps
from cfgcache.budget.entry import Entry, Setting
from cfgcache.budget.profile import find_entry
from cfgcache.budget.schedule import CONDITIONAL, SKIPPED, as_passes, computed_count
from cfgcache.context import Context

from ...batching import Arguments
from .sampler import Sampler
from .setting import read_setting

# The share of full steps below which predict="guidance" loses to a multistep solver's shorter run.
MULTISTEP_GUIDANCE = 0.45
NOISE_WARNING = "the scheduler adds noise, so under a budget the result can differ much from stock's"


class Loop(NamedTuple):
    """What a policy is chosen by."""

    steps: tuple[Step, ...]
    noisy: bool
    setting: Callable[[], Setting]


ChoosePolicy = Callable[[Loop], Policy]


class Planner:
    def __init__(
        self, pipe: Any, context: Context, args: tuple[Any, ...] | None, keywords: Arguments, given: ChoosePolicy | None
    ) -> None:
        self._pipe, self._context, self._args, self._keywords, self._given = pipe, context, args, keywords, given
        self._is_withdrawn = False  # the profile's PSNR, for the whole call
        self._scale: Any = None

    def sampler(self, scheduler: Any, arguments: Arguments) -> Sampler:
        pipe = None if self._args is None else self._pipe  # by hand, its step count is an earlier call's
        return Sampler(pipe, scheduler, arguments, self._keywords.get("denoising_end"))

    def choose(self, sampler: Sampler, index: int, rows: list[int], sample: Tensor) -> Policy | None:
        """After a computed step, whose calls had these rows. None if a later step must tell."""
        branches, profile = sum(rows) / len(sample), self._context.options.profile
        setting = partial(read_setting, self._pipe, self._args, self._keywords, sampler, branches, sample)
        if self._given:
            return self._given(Loop(sampler.steps, sampler.noisy, setting))
        if profile and not index:
            if isinstance(entry := find_entry(profile, found := setting()), Entry):
                return self._calibrated(entry, found)
            self.leave_profile(entry)
        if self._context.options.predict == "all":
            return self._rule(sampler, self._context.options.budget * len(sampler.steps), 0)
        if branches < 2:  # a guider may bring its other branches in later
            return None
        check = (max(rows) > len(sample)) / (branches - 1)  # that batched rows can run alone, in full steps
        affordable = (self._context.options.budget * branches - 1) * len(sampler.steps) / (branches - 1)
        return self._rule(sampler, affordable - check, check)

    def leave_profile(self, difference: str) -> None:
        self.withdraw_psnr()
        reason = f"the profile does not fit this call: {difference}"
        self._context.fall_back(reason, "running the default rule at the profile's budget")

    def withdraw_psnr(self) -> None:
        self._is_withdrawn, self._context.report.expected_psnr = True, None

    def note_step(self, index: int) -> None:
        """A callback may change the guidance scale, and a profile records only the first."""
        if self._context.report.expected_psnr is None:
            return
        scale = getattr(self._pipe, "guidance_scale", None)
        if not index:
            self._scale = scale
        elif isinstance(scale, (int, float)) and scale != self._scale:
            self.withdraw_psnr()
            self._context.explain("the guidance scale changed: the profile's PSNR holds only if it was calibrated so")

    def _calibrated(self, entry: Entry, setting: Setting) -> Policy:
        context, fitted = self._context, entry.fitted_for
        if context.options.kv_bits:
            context.explain("the profile was measured without kv_bits, so its PSNR is not to be expected")
        elif not self._is_withdrawn:
            context.report.expected_psnr = entry.score.psnr
        if fitted.latents != setting.latents:
            context.explain(f"the profile was measured on latents of {fitted.size}, not {setting.size}")
        if fitted.adapters != setting.adapters:
            context.explain(f"the profile was measured with {fitted.adapters} LoRAs loaded, not {setting.adapters}")
        return Calibrated(entry)

    def _rule(self, sampler: Sampler, affordable: float, overhead: float) -> Policy:
        context, length, is_guidance = self._context, len(sampler.steps), self._context.options.predict == "guidance"
        least, when = MIN_COMPUTED_STEPS, f", since a budget never runs fewer than {MIN_COMPUTED_STEPS}"
        if is_guidance:
            least = max(least, math.ceil(MULTISTEP_GUIDANCE * length * sampler.multistep))
            when = ' with predict="guidance", which also runs the conditional branch in all others'
        count = computed_count(affordable, length, least)
        full = computed_steps(sampler.steps, count if count + overhead < length else length)
        if affordable + 1e-6 < least:
            context.overspend(f"a run of {length} steps needs {len(full)} of them in full{when}")
        if len(full) < length and sampler.noisy:
            context.note("estimates held")
            context.warn(NOISE_WARNING)
        rule = Rule(as_passes(full, length, CONDITIONAL if is_guidance else SKIPPED), sampler.noisy)
        rule.saving = "guidance predicted" if is_guidance else rule.saving
        return rule
