"""Gives each loop its policy, from the options of the call, and tells the user what to expect of it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from cfgcache.audits.choice import estimates
from cfgcache.audits.store import Key
from cfgcache.budget import Loop, OffCourse, Policy, Profile
from cfgcache.budget.calibrated import Calibrated
from cfgcache.budget.entry import Entry, Setting
from cfgcache.budget.placement import computed_steps
from cfgcache.budget.policy import MissesDiffer, Replan
from cfgcache.budget.profile import find_entry
from cfgcache.budget.rule import Rule
from cfgcache.budget.schedule import CONDITIONAL, FULL, MIN_COMPUTED_STEPS, SKIPPED, as_passes, computed_count
from cfgcache.context import Context
from cfgcache.facts import Fact

from ...audits.identity import call_of, setup_of, weights_of
from ...audits.target import Target
from ...internals import modular_blocks
from ...model.survey import WEIGHTS_CHANGED
from ...passes.batching import Arguments
from ...scope.signature import IMAGES
from .history import BranchHistory
from .sampler import Sampler, own_config
from .setting import inherited_settings, named_arguments, read_setting

# With fewer full steps, predict="guidance" loses to a shorter run. The second is a share, for multistep solvers.
GUIDANCE_STEPS, MULTISTEP_GUIDANCE = 10, 0.45
SURE_STEPS = 6  # with fewer computed, a run of that many steps came closer to stock on some of the trained models
SAME_GUIDANCE = 1.1  # the ratio of guidance scales within which a profile's PSNR is still to be expected
FEW_STEPS = "only {0} steps are computed, so a shorter run may be closer to stock; cfgcache.compare shows both"
NOISE_WARNING = "the scheduler adds noise, so under a budget the result can differ much from stock's"


ChoosePolicy = Callable[[Loop, Callable[[], Setting]], Policy]


class Planner:
    def __init__(
        self,
        pipe: Any,
        context: Context,
        args: tuple[Any, ...] | None,
        keywords: Arguments,
        given: ChoosePolicy | None,
        target: Target | None,
    ) -> None:
        self._pipe, self._context, self._given, self._target = pipe, context, given, target
        self._is_by_hand = args is None
        self._arguments, self._keywords = named_arguments(pipe, args, keywords), keywords
        self._is_withdrawn = False  # every figure of the PSNR, for the whole call
        self._scale: Any = None
        self._estimates: list[dict[str, float]] = []  # for each loop, by output; empty where nothing stands behind one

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

    def choose(self, sampler: Sampler, index: int, calls: list[BranchHistory], sample: Tensor) -> Policy | None:
        """After a computed step, which made these calls. None if a later step must tell."""
        rows, loop = [call.rows for call in calls], sampler.loop(any(call.is_conditioned for call in calls))
        branches, profile = sum(rows) / len(sample), self._context.options.profile
        setting = partial(read_setting, self._pipe, sampler=sampler, branches=branches, sample=sample)
        if self._given:
            return self._given(loop, partial(setting, self._arguments))
        entry = None
        if profile and not index:
            # Version 2 recorded none of a modular pipeline's defaults.
            is_bare = modular_blocks(self._pipe) and not any(entry.misses for entry in profile.entries)
            found = setting(self._keywords if is_bare else self._arguments)
            entry = self._entry_for(profile, found)
        if self._target and not index:
            trusted = entry if entry and self._holds_for_target(entry, found) else None
            self._target.begin_loop(loop, setting(self._arguments), trusted, sampler.quiet_twin, sample)
        if entry and (self._target is None or self._target.uses_profile):
            return self._calibrated(loop, entry, found)
        if self._target:
            return self._to_target(loop, self._target)
        if self._context.options.predict == "all":
            rule = self._rule(loop, self._context.options.budget * len(loop.steps))
            if not index:
                self._estimates.append(self._audited(loop, setting(self._arguments), rule.passes.count(FULL)))
            return rule
        if branches < 2:  # a guider may bring its other branches in later
            return None
        check = (max(rows) > len(sample)) / (branches - 1)  # that batched rows can run alone, in full steps
        affordable = (self._context.options.budget * branches - 1) * len(sampler.steps) / (branches - 1)
        least = max(GUIDANCE_STEPS, math.ceil(MULTISTEP_GUIDANCE * len(loop.steps) * sampler.multistep))
        return self._rule(loop, affordable - check, check, least)

    def check_course(self) -> None:
        if self._target and self._target.has_changed_course():
            raise Replan

    def give_up(self) -> None:
        """A loop runs every pass after all."""
        self.withdraw_psnr()
        if self._target:
            self._target.give_up()

    def estimate(self, samples_by_loop: list[int], delivered: int | None) -> None:
        """Put each sample's estimate in the report. The call returned `delivered` samples, if that is known."""
        report = self._context.report
        if report.exact or not report.passes_predicted or not samples_by_loop:
            return
        if self._target and not self._target.uses_profile:
            self._estimates = [self._target.estimates]
        elif self._is_withdrawn or WEIGHTS_CHANGED in report.restarts.values():
            return
        if not (self._estimates and all(self._estimates)):
            return
        count = samples_by_loop[0]
        if self._is_by_hand or delivered == sum(samples_by_loop):  # each loop makes its own
            count = sum(samples_by_loop)
        elif delivered and not count % delivered:  # DiT steps a copy of each sample for each branch
            count = delivered
        worst = {name: min(each.get(name, math.inf) for each in self._estimates) for name in self._estimates[0]}
        report.estimated_psnr_by_output = {name: [psnr] * count for name, psnr in worst.items()}
        report.estimated_psnr = [min(worst.values())] * count
        if self._context.options.kv_bits:
            self._context.state(Fact.NOTE, "the estimated PSNR leaves out what kv_bits changes")

    def leave_policy(self, cause: OffCourse) -> None:
        if isinstance(cause, Replan):
            return
        self.withdraw_psnr()
        if self._target and self._target.uses_profile:
            self._target.leave_profile()
        reason = f"the profile does not fit this call: {cause}"
        outcome = "running the default rule " + ("to the target" if self._target else "at the profile's budget")
        self._context.state(Fact.ODD_SAMPLE if isinstance(cause, MissesDiffer) else Fact.FALLBACK, reason, outcome)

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
            self._context.state(
                Fact.NOTE, "the guidance scale changed: the profile's PSNR holds only if it was calibrated so"
            )

    def _entry_for(self, profile: Profile, setting: Setting) -> Entry | None:
        if isinstance(entry := find_entry(profile, setting), Entry):
            return entry
        self.leave_policy(OffCourse(entry))
        return None

    def _holds_for_target(self, entry: Entry, setting: Setting) -> bool:
        """Whether the entry was measured on calls like this one, so that it can stand in for audits."""
        fitted = entry.fitted_for
        doubts = {
            "it runs every step": set(entry.passes) == {FULL},
            "it is of an older version; calibrate again": not entry.weights_digest,
            "it was measured on another kind of output": not self._has_output_of(entry),
            "it was measured at another size": fitted.latents != setting.latents,
            "it was measured at another guidance scale": fitted.guidance_ratio(setting) > SAME_GUIDANCE,
        }
        if doubt := next(filter(doubts.get, doubts), None):
            self._context.state(Fact.NOTE, f"the target goes by audits and not by the profile, since {doubt}")
        return doubt is None

    def _has_output_of(self, entry: Entry) -> bool:
        return entry.is_of_latents == (self._arguments.get("output_type") == "latent")

    def _to_target(self, loop: Loop, target: Target) -> Policy:
        length = len(loop.steps)
        if target.share * length + 1e-6 < min(MIN_COMPUTED_STEPS, length):
            self._context.state(
                Fact.OVERSPEND, f"a run of {length} steps needs {min(MIN_COMPUTED_STEPS, length)} of them in full"
            )
        rule = Rule(loop, as_passes(computed_steps(loop, computed_count(target.share * length, length)), length))
        rule.saving = "steps predicted to a target"
        return rule

    def _audited(self, loop: Loop, setting: Setting, computed: int) -> dict[str, float]:
        """Returns what earlier audits say of a plain budget. No weight is read unless there may be some."""
        store, on_disk = self._context.audit_store, self._context.options.audits == "disk"
        setup = setup_of(self._pipe, setting, self._arguments)
        if not store.has_any(setup, on_disk):
            return {}
        record = store.get(Key(setup, weights_of(self._pipe)), on_disk)
        return estimates(record, call_of(setting, loop, self._arguments), computed)

    def _calibrated(self, loop: Loop, entry: Entry, setting: Setting) -> Policy:
        context, fitted = self._context, entry.fitted_for
        if context.options.kv_bits:
            context.state(Fact.NOTE, "the profile was measured without kv_bits, so its PSNR is not to be expected")
        elif fitted.guidance_ratio(setting) > SAME_GUIDANCE:
            context.state(
                Fact.NOTE, "the profile was measured at another guidance scale, so its PSNR is not to be expected"
            )
        elif not self._is_withdrawn:
            context.report.expected_psnr = entry.score.psnr
            context.report.expected_psnr_by_output = dict(entry.score.outputs)
        if fitted.latents != setting.latents:
            context.state(Fact.NOTE, f"the profile was measured on latents of {fitted.size}, not {setting.size}")
        if fitted.adapters != setting.adapters:
            context.state(
                Fact.NOTE, f"the profile was measured with {fitted.adapters} LoRAs loaded, not {setting.adapters}"
            )
        if not entry.misses:
            context.state(Fact.NOTE, "this older profile cannot check that it still suits the model; calibrate again")
        # Under a target, the weights have been compared already.
        has_other_weights = entry.weights_digest and not self._target and entry.weights_digest != weights_of(self._pipe)
        if has_other_weights:
            context.state(Fact.NOTE, "the profile was measured on other weights, so this call has no estimate")
        if context.report.expected_psnr is None or has_other_weights or not self._has_output_of(entry):
            self._estimates.append({})
        else:
            self._estimates.append(dict(entry.score.outputs) or {IMAGES: entry.score.psnr})
        return Calibrated(loop, entry)

    def _rule(self, loop: Loop, affordable: float, overhead: float = 0, least: int = MIN_COMPUTED_STEPS) -> Policy:
        context, length, is_guidance = self._context, len(loop.steps), self._context.options.predict == "guidance"
        when = ' with predict="guidance", which also runs the conditional branch in all others' * is_guidance
        count = computed_count(affordable, length, least)
        full = computed_steps(loop, count if count + overhead < length else length)
        if is_guidance and 1 not in full:  # it shows whether the conditional branch can run alone
            full = computed_steps(loop, count - 1) | {1}
        if affordable + 1e-6 < least:
            context.state(Fact.OVERSPEND, f"a run of {length} steps needs {len(full)} of them in full{when}")
        if len(full) < min(length, SURE_STEPS) and not is_guidance:
            context.state(Fact.DOUBT, FEW_STEPS.format(len(full)))
        if len(full) < length and loop.noisy:
            context.state(Fact.SAVING, "estimates held")
            context.state(Fact.CAUTION, NOISE_WARNING)
        rule = Rule(loop, as_passes(full, length, CONDITIONAL if is_guidance else SKIPPED))
        rule.saving = "guidance predicted" if is_guidance else rule.saving
        return rule
