"""Gives each loop its policy, from the options of the call, and tells the user what to expect of it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from cfgcache.audits.choice import estimates
from cfgcache.audits.store import Key
from cfgcache.budget import Loop, OffCourse, Policy, Profile
from cfgcache.budget.calibrated import Calibrated
from cfgcache.budget.entry import Entry, Setting
from cfgcache.budget.planning import plan_budget, plan_to_target
from cfgcache.budget.policy import MissesDiffer, Replan
from cfgcache.budget.profile import find_entry
from cfgcache.budget.schedule import FULL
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
from .setting import as_fitted, inherited_settings, named_arguments, read_setting

GUIDANCE_STEPS = 10  # with fewer in full, predict="guidance" loses to a shorter run
MULTISTEP_GUIDANCE = 0.45  # the same for a higher-order solver, as a share of the steps
SAME_GUIDANCE = 1.1  # the ratio of guidance scales within which a profile's PSNR is still to be expected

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
        self._pipe = pipe
        self._context = context
        self._given = given
        self._target = target
        self._is_by_hand = args is None
        self._arguments = named_arguments(pipe, args, keywords)
        self._keywords = keywords
        self._is_withdrawn = False  # every figure of the PSNR, for the whole call
        self._scale: Any = None
        self._estimates: list[dict[str, float]] = []  # for each loop, by output; empty where nothing stands behind one

    def sampler(self, scheduler: Any, arguments: Arguments, calls: list[BranchHistory], sample: Tensor) -> Sampler:
        """Returns the loop that begins with these calls and with this `step` of the scheduler."""
        pipe = None if self._is_by_hand else self._pipe  # by hand, its step count is an earlier call's
        read = partial(Sampler, pipe, scheduler, arguments, self._arguments.get("denoising_end"))
        sampler = read()
        if profile := self._context.options.profile:
            if inherited := inherited_settings(profile, sampler):
                sampler = read(own_config(scheduler) | inherited)
            sampler.loop = as_fitted(profile, sampler, self._profile_setting(profile, sampler, calls, sample))
        loop = sampler.loop
        conditioned = any(call.is_conditioned for call in calls)
        queryable = loop.noisy and loop.response is not None and all(call.is_queryable for call in calls)
        second = self._sound_loop(sampler)
        second = second and replace(second, conditioned=conditioned)
        sampler.loop = replace(loop, conditioned=conditioned, queryable=queryable, second=second)
        return sampler

    def choose(self, sampler: Sampler, index: int, calls: list[BranchHistory], sample: Tensor) -> Policy | None:
        """Returns the policy after a computed step that made these calls, or None if a later step must tell."""
        loop = sampler.loop
        profile = self._context.options.profile
        rows = [call.rows for call in calls]
        branches = sum(rows) / len(sample)
        setting = partial(read_setting, self._pipe, sampler=sampler, branches=branches, sample=sample)
        if self._given:
            return self._given(loop, partial(setting, self._arguments))
        entry = None
        if profile and not index:
            found = self._profile_setting(profile, sampler, calls, sample)
            entry = self._entry_for(profile, found)
        if self._target and not index:
            trusted = entry if entry and self._holds_for_target(entry, found) else None
            self._target.begin_loop(loop, setting(self._arguments), trusted, sample)
        if entry and (self._target is None or self._target.uses_profile):
            return self._calibrated(loop, entry, found)
        if self._target:
            return plan_to_target(self._context, loop, self._target.share)
        if self._context.options.predict == "all":
            rule = plan_budget(self._context, loop, self._context.options.budget * len(loop.steps))
            if not index:
                self._estimates.append(self._audited(loop, setting(self._arguments), rule.passes.count(FULL)))
            return rule
        if branches < 2:  # a guider may bring its other branches in later
            return None
        # The check that batched rows can run alone costs this much, in full steps.
        check = 1 / (branches - 1) if max(rows) > len(sample) else 0
        affordable = (self._context.options.budget * branches - 1) * len(loop.steps) / (branches - 1)
        least = max(GUIDANCE_STEPS, math.ceil(MULTISTEP_GUIDANCE * len(loop.steps)) if loop.higher_order else 0)
        return plan_budget(self._context, loop, affordable - check, check, least)

    def check_course(self) -> None:
        if self._target and self._target.has_changed_course():
            raise Replan

    def give_up(self) -> None:
        """Is told that a loop runs every pass after all."""
        self.withdraw_psnr()
        if self._target:
            self._target.give_up()

    def estimate(self, samples_by_loop: list[int], delivered: int | None) -> None:
        """Puts each sample's estimate in the report. The call returned `delivered` samples, if that is known."""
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
        self._is_withdrawn = True
        self._context.report.expected_psnr = None
        self._context.report.expected_psnr_by_output = {}

    def note_step(self, index: int) -> None:
        """Withdraws a profile's PSNR if a callback has changed the guidance scale, of which it records the first."""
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

    def _sound_loop(self, sampler: Sampler) -> Loop | None:
        """Returns the loop of the pipeline's scheduler for sound, if it has one with noise levels of its own."""
        sound = vars(self._pipe).get("audio_scheduler", sampler.scheduler)
        if sound is sampler.scheduler or (times := getattr(sound, "timesteps", None)) is None:
            return None
        loop = Sampler(None, sound, {"timestep": times[0]}, None).loop
        return loop if loop.steps != sampler.loop.steps and len(loop.steps) == len(sampler.loop.steps) else None

    def _profile_setting(
        self, profile: Profile, sampler: Sampler, calls: list[BranchHistory], sample: Tensor
    ) -> Setting:
        # Version 2 recorded none of a modular pipeline's defaults.
        is_bare = modular_blocks(self._pipe) and not any(entry.misses for entry in profile.entries)
        branches = sum(call.rows for call in calls) / len(sample)
        return read_setting(self._pipe, self._keywords if is_bare else self._arguments, sampler, branches, sample)

    def _entry_for(self, profile: Profile, setting: Setting) -> Entry | None:
        if isinstance(entry := find_entry(profile, setting), Entry):
            return entry
        self.leave_policy(OffCourse(entry))
        return None

    def _holds_for_target(self, entry: Entry, setting: Setting) -> bool:
        """Returns whether the entry was measured on calls like this one, so that it can stand in for audits."""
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

    def _audited(self, loop: Loop, setting: Setting, computed: int) -> dict[str, float]:
        """Returns what earlier audits say of a plain budget. No weight is read unless there may be some."""
        store = self._context.audit_store
        on_disk = self._context.options.audits == "disk"
        setup = setup_of(self._pipe, setting, self._arguments)
        if not store.has_any(setup, on_disk):
            return {}
        record = store.get(Key(setup, weights_of(self._pipe)), on_disk)
        return estimates(record, call_of(setting, loop, self._arguments), computed)

    def _calibrated(self, loop: Loop, entry: Entry, setting: Setting) -> Policy:
        context = self._context
        fitted = entry.fitted_for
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
