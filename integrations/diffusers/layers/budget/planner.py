"""Gives each loop its policy, from the options of the call, and tells the user what to expect of it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from cfgcache.budget import Loop, OffCourse, Policy
from cfgcache.budget.calibrated import Calibrated
from cfgcache.budget.entry import Entry, Setting
from cfgcache.budget.placement import computed_steps
from cfgcache.budget.policy import FallsShort, MissesDiffer
from cfgcache.budget.profile import doubts, find_entry
from cfgcache.budget.rule import Rule
from cfgcache.budget.schedule import CONDITIONAL, MIN_COMPUTED_STEPS, SKIPPED, as_passes, computed_count
from cfgcache.budget.target import MARGIN, PROFILE_MARGIN, Target
from cfgcache.context import Context

from ...batching import Arguments
from ...internals import modular_blocks
from .decoders import destinations
from .history import BranchHistory
from .sampler import Sampler, own_config
from .setting import inherited_settings, named_arguments, read_setting
from .streams import Destination

# With fewer full steps, predict="guidance" loses to a shorter run. The second is a share, for multistep solvers.
GUIDANCE_STEPS, MULTISTEP_GUIDANCE = 10, 0.45
SURE_STEPS = 6  # with fewer computed, a run of that many steps came closer to stock on some of the trained models
FIT_SURPLUS = 3  # dB over a target's aim, besides what a fit gains, past which the rule gets there with fewer steps
FEW_STEPS = "only {0} steps are computed, so a shorter run may be closer to stock; cfgcache.compare shows both"
NOISE_WARNING = "the scheduler adds noise, so under a budget the result can differ much from stock's"


ChoosePolicy = Callable[[Loop, Callable[[], Setting]], Policy]


class Planner:
    def __init__(
        self, pipe: Any, context: Context, args: tuple[Any, ...] | None, keywords: Arguments, given: ChoosePolicy | None
    ) -> None:
        self._pipe, self._context, self._is_by_hand, self._given = pipe, context, args is None, given
        self._arguments, options = named_arguments(pipe, args, keywords), context.options
        self._aim = options.psnr and float(options.psnr) + (PROFILE_MARGIN if options.profile else MARGIN)
        self._offsets = doubts(options.profile) if options.profile else ()
        self._keywords = keywords
        self._is_withdrawn = False  # the profile's PSNR, for the whole call
        self._scale: Any = None

    def sampler(self, scheduler: Any, arguments: Arguments) -> Sampler:
        pipe = None if self._is_by_hand else self._pipe  # by hand, its step count is an earlier call's
        read = partial(Sampler, pipe, scheduler, arguments, self._arguments.get("denoising_end"))
        sampler, profile = read(), self._context.options.profile
        if profile and (inherited := inherited_settings(profile, sampler)):
            sampler = read(own_config(scheduler) | inherited)
        sound = vars(self._pipe).get("audio_scheduler", scheduler)
        if sound is not scheduler and (times := getattr(sound, "timesteps", None)) is not None:
            sampler.second = Sampler(None, sound, {"timestep": times[0]}, None)
        return sampler

    def destinations(self) -> list[Destination]:
        return destinations(self._pipe, self._arguments)

    def choose(self, sampler: Sampler, index: int, calls: list[BranchHistory], sample: Tensor) -> Policy | None:
        """After a computed step, which made these calls. None if a later step must tell."""
        rows, loop = [call.rows for call in calls], sampler.loop(any(call.is_conditioned for call in calls))
        branches, profile = sum(rows) / len(sample), self._context.options.profile
        setting = partial(read_setting, self._pipe, sampler=sampler, branches=branches, sample=sample)
        if self._given:
            return self._given(loop, partial(setting, self._arguments))
        if profile and not index:
            # Version 2 recorded none of a modular pipeline's defaults.
            is_bare = modular_blocks(self._pipe) and not any(entry.misses for entry in profile.entries)
            found = setting(self._keywords if is_bare else self._arguments)
            if not isinstance(entry := find_entry(profile, found), Entry):
                self.leave_profile(OffCourse(entry))
            elif self._is_best_for_target(entry):
                return self._calibrated(loop, entry, found)
        if self._aim:
            return self._target(loop, self._aim, index)
        if self._context.options.predict == "all":
            return self._rule(loop, self._context.options.budget * len(loop.steps))
        if branches < 2:  # a guider may bring its other branches in later
            return None
        check = (max(rows) > len(sample)) / (branches - 1)  # that batched rows can run alone, in full steps
        affordable = (self._context.options.budget * branches - 1) * len(sampler.steps) / (branches - 1)
        least = max(GUIDANCE_STEPS, math.ceil(MULTISTEP_GUIDANCE * len(loop.steps) * sampler.multistep))
        return self._rule(loop, affordable - check, check, least)

    def leave_profile(self, cause: OffCourse) -> None:
        self.withdraw_psnr()
        if isinstance(cause, FallsShort):
            return self._context.explain(str(cause))
        reason = f"the profile does not fit this call: {cause}"
        outcome = "running the default rule " + ("to the target" if self._aim else "at the profile's budget")
        if not isinstance(cause, MissesDiffer):
            return self._context.fall_back(reason, outcome)
        self._context.note_fallback(reason)  # `strict` is for faults of the set-up, and must not fail on one image
        self._context.warn(f"cfgcache is {outcome}: {reason}")

    def withdraw_psnr(self) -> None:
        self._is_withdrawn, self._context.report.expected_psnr = True, None
        self._context.report.expected_psnr_by_output = {}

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

    def _is_best_for_target(self, entry: Entry) -> bool:
        """Whether its fit reaches the target, if there is one, and the rule would not do so with fewer steps."""
        if not self._aim:
            return True
        if not entry.misses:
            self._context.explain("a target cannot use a profile from before estimates; calibrate again")
        elif not 0 <= entry.score.psnr - self._aim <= FIT_SURPLUS + max(0, *(each.gain for each in entry.misses)):
            self._context.explain(
                f"the profile's steps were fitted for {entry.score.psnr:.0f} dB and this target aims at "
                f"{self._aim:.0f}, so only the profile's offset is used"
            )
        else:
            return True
        return False

    def _target(self, loop: Loop, aim: float, index: int) -> Policy:
        length = len(loop.steps)
        if (affordable := self._context.options.ceiling * length) + 1e-6 < min(MIN_COMPUTED_STEPS, length):
            self._context.overspend(f"a run of {length} steps needs {min(MIN_COMPUTED_STEPS, length)} of them in full")
        target = Target(loop, aim, computed_count(affordable, length) - 1 - index, index)
        target.offsets = self._offsets
        return target

    def _calibrated(self, loop: Loop, entry: Entry, setting: Setting) -> Policy:
        context, fitted = self._context, entry.fitted_for
        if context.options.kv_bits:
            context.explain("the profile was measured without kv_bits, so its PSNR is not to be expected")
        elif not self._is_withdrawn:
            context.report.expected_psnr = entry.score.psnr
            context.report.expected_psnr_by_output = dict(entry.score.outputs)
        if fitted.latents != setting.latents:
            context.explain(f"the profile was measured on latents of {fitted.size}, not {setting.size}")
        if fitted.adapters != setting.adapters:
            context.explain(f"the profile was measured with {fitted.adapters} LoRAs loaded, not {setting.adapters}")
        if not entry.misses:
            context.explain("the profile is from before estimates, so nothing checks that it still suits the model")
        policy = Calibrated(loop, entry, self._aim)
        policy.offsets = tuple(each.offset + each.gain for each in entry.misses)
        return policy

    def _rule(self, loop: Loop, affordable: float, overhead: float = 0, least: int = MIN_COMPUTED_STEPS) -> Policy:
        context, length, is_guidance = self._context, len(loop.steps), self._context.options.predict == "guidance"
        when = ' with predict="guidance", which also runs the conditional branch in all others' * is_guidance
        count = computed_count(affordable, length, least)
        full = computed_steps(loop, count if count + overhead < length else length)
        if is_guidance and 1 not in full:  # it shows whether the conditional branch can run alone
            full = computed_steps(loop, count - 1) | {1}
        if affordable + 1e-6 < least:
            context.overspend(f"a run of {length} steps needs {len(full)} of them in full{when}")
        if len(full) < min(length, SURE_STEPS) and not is_guidance:
            context.explain(doubt := FEW_STEPS.format(len(full)))
            context.warn(doubt)
        if len(full) < length and loop.noisy:
            context.note("estimates held")
            context.warn(NOISE_WARNING)
        rule = Rule(loop, as_passes(full, length, CONDITIONAL if is_guidance else SKIPPED))
        rule.saving = "guidance predicted" if is_guidance else rule.saving
        rule.offsets = self._offsets
        return rule
