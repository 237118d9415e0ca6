"""One call under `psnr=`: how many steps it computes, whether it is audited, and what its report says of that."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from cfgcache.audits import Call, Record
from cfgcache.audits.choice import Choice, choose
from cfgcache.audits.store import Key
from cfgcache.budget import Loop
from cfgcache.budget.entry import Entry, Setting
from cfgcache.budget.fitting import points
from cfgcache.budget.schedule import computed_count
from cfgcache.context import Context
from cfgcache.distributed import Group
from cfgcache.facts import Fact
from cfgcache.report import Report

from ...common import modules
from ...common.audits import BLANK, Measured, as_audit, report_audit, report_shortfall
from .. import internals
from ..model.survey import WEIGHTS_CHANGED
from ..passes.batching import Arguments
from ..scope.repetition import generators_in
from ..scope.results import can_measure, read_result
from ..scope.user_code import UserCode
from .callbacks import EDITED_PIPELINE, CallbackEdits
from .identity import call_of, setup_of, weights_of

PROFILE_SURPLUS = 3  # dB over the target, from which the rule may well get there with fewer steps than a profile
CANCELLED = "it was cancelled"
EDITED_MODEL = "a callback changed the model"


def sample_of(latents: Tensor) -> Tensor:
    return points(latents, 256)


class Target:
    def __init__(
        self, pipe: Any, context: Context, arguments: Arguments, user_code: UserCode, group: Group | None
    ) -> None:
        assert context.options.psnr
        self._pipe = pipe
        self._context = context
        self._user_code = user_code
        self._group = group
        self.arguments = arguments
        self._psnr = float(context.options.psnr)
        self._edits = CallbackEdits(pipe, generators_in(arguments))
        self._device = torch.device("cpu")
        self._key: Key | None = None  # of the first loop
        self._call: Call | None = None
        self._choice = Choice()
        self._is_auditing = False
        self._has_strayed = False  # from the setting that the audits are of
        self._has_edited_model = self._has_left_profile = False
        self._has_alternative = False  # whether the call could save passes if it were not audited
        self.uses_profile = False
        self.first_latents: Tensor | None = None  # a sample of them, in an audit

    def begin_loop(self, loop: Loop, setting: Setting, entry: Entry | None, latents: Tensor) -> None:
        """Chooses the loop's steps, and whether to audit it.

        `entry` is a profile's, if it was measured on such a loop. A pipeline's later loops follow its first.
        """
        if self._call and not self._user_code.is_by_hand:
            return
        self._call = call_of(setting, loop, self.arguments)
        self._device = latents.device
        self._key = Key(setup_of(self._pipe, setting, self.arguments), weights_of(self._pipe))
        self._choice, self.uses_profile = self._agreed(lambda: self._choose(entry))
        self._is_auditing = self._choice.audit_at is not None and self._agreed(lambda: not self._obstacle())
        self.first_latents = sample_of(latents) if self._is_auditing else None
        self._has_alternative = entry is not None or self._choice.computed is not None
        if entry and self.uses_profile:
            self._context.report.audits = len(entry.score.each)
        else:
            self._context.report.audits = self._choice.images

    def leave_profile(self) -> None:
        self._has_left_profile = True
        self._choice, self.uses_profile = self._agreed(lambda: self._choose(None))
        self._context.report.audits = self._choice.images

    def give_up(self) -> None:
        """Drops the target, since the budget cannot follow this call and has said why."""
        self._call = None
        self._is_auditing = False
        self._choice = Choice()
        self._context.report.audits = 0

    @property
    def share(self) -> float:
        """Returns the share of the steps that the run which the user sees is to compute."""
        if self._is_auditing:
            return 1
        if self._call is None or self._choice.computed is None or self._has_strayed:
            return self._context.options.ceiling
        return self._choice.computed / self._call.steps

    @property
    def audited_share(self) -> float:
        assert self._call and self._choice.audit_at
        return self._choice.audit_at / self._call.steps

    @property
    def estimates(self) -> dict[str, float]:
        return {} if self._has_strayed else self._choice.estimates

    def call_back(self, callback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = self._edits.run(callback, args, kwargs, by_value=self._is_auditing)
        if self._key and self._user_code.may_edit_model and not self._has_edited_model:
            self._has_edited_model = weights_of(self._pipe) != self._key.weights
        return result

    def has_changed_course(self) -> bool:
        """Returns whether an edit since the last step has changed `share`. Ranks, which might differ, keep theirs."""
        if self._group:
            return False
        before = self.share
        self._has_strayed = self._is_off_setting()
        if self._is_auditing and (obstacle := self._obstacle()):
            self.lose_audit(obstacle)
        return self.share != before and not self.uses_profile

    def end_call(self, result: Any) -> bool:
        """Returns whether the call is now to be run again, for an audit."""
        self._has_strayed = self._is_off_setting()
        if self._is_auditing:
            is_readable = can_measure(read_result(result, self._pipe, self.arguments))
            obstacle = self._obstacle() or (None if is_readable else "it returns no images, video, sound or latents")
            if self._group:
                obstacles = (note for note, _ in self._group.share({}, obstacle, [], self._device))
                obstacle = next(filter(None, obstacles), None)
            if obstacle is None:
                return True
            self.lose_audit(obstacle)
        elif self._call:
            self._update(Record.after_call)
            self._explain_cost(self._call)
        return False

    def record(self, measured: Measured, trial: Report) -> None:
        """Keeps what the second run showed. `trial` is its report."""
        report = self._context.report
        if trial.restarts != report.restarts or len(trial.steps) != len(report.steps):
            return self.lose_audit("its second run went another way than its first", was_paid_for=True)
        if not trial.passes_predicted:
            return self.lose_audit("no step of it can be predicted", was_paid_for=True)
        assert self._call and self._choice.audit_at
        audit = as_audit(self._call, self._choice.audit_at, measured)
        if audit is None:
            return self.lose_audit(BLANK, was_paid_for=True)
        self._update(lambda record: record.after_audit(audit))
        report_audit(self._context, self._choice, audit, measured)

    def lose_audit(self, reason: str, was_paid_for: bool = False) -> None:
        """Calls off this audit, and says why. If it has cost anything, the next few calls do not try again."""
        self._is_auditing = False
        if was_paid_for or self._has_alternative:
            self._update(Record.after_failed_audit)
        self._context.state(Fact.NOTE, f"this call could not be audited, since {reason}")
        if self._choice.computed is None and reason != CANCELLED:
            self._context.state(
                Fact.SLOW_CALL, f"psnr={self._psnr:g} saves nothing in a call that cannot be audited: {reason}"
            )

    def _choose(self, entry: Entry | None) -> tuple[Choice, bool]:
        """Returns the rule's choice, and whether the profile's entry is cheaper."""
        assert self._key and self._call
        context = self._context
        steps = self._call.steps
        record = context.audit_store.get(self._key, context.options.audits == "disk")
        if entry and entry.weights_digest != self._key.weights:
            context.state(
                Fact.NOTE, "the target goes by audits and not by the profile, which was not measured on these weights"
            )
            entry = None
        if entry is None or entry.reached < self._psnr:
            if entry:
                context.state(
                    Fact.NOTE,
                    f"the profile was measured to reach {entry.reached:.0f} dB, so the target does not use it",
                )
            most = computed_count(context.options.ceiling * steps, steps)
            return choose(record, self._call, self._psnr, most, is_due=bool(context.must_audit)), False
        choice = choose(record, self._call, self._psnr, computed_count(entry.score.budget * steps, steps) - 1)
        if min(entry.reached, entry.reached_by_rule) < self._psnr + PROFILE_SURPLUS:
            choice = replace(choice, audit_at=None)
        is_audited = choice.audit_at is not None and not self._obstacle()
        return choice, choice.computed is None and not is_audited

    def _agreed(self, decide: Callable[[], Any]) -> Any:
        """Returns the decision of the first rank, which decides for all."""
        if self._group is None:
            return decide()
        return self._group.agree(decide() if self._group.rank == 0 else None, self._device)

    def _is_off_setting(self) -> bool:
        is_restarted = WEIGHTS_CHANGED in self._context.report.restarts.values()
        return is_restarted or self._has_edited_model or self._edits.found == EDITED_PIPELINE

    def _obstacle(self) -> str | None:
        """Returns why the call cannot be run twice, as far as it has shown."""
        if self._user_code.is_by_hand:
            return "a loop of your own cannot be run twice"
        if self._context.must_audit is False:
            return "it is being timed"
        if not self._context.must_audit and (self._user_code.beyond_callbacks or self._has_hooks):
            return "a hook, pipeline, scheduler or guider of your own would see it run twice"
        if internals.is_interrupted(self._pipe):
            return CANCELLED
        return self._edits.found or (EDITED_MODEL if self._is_off_setting() else None)

    @cached_property
    def _has_hooks(self) -> bool:
        parts = (part for part in vars(self._pipe).values() if isinstance(part, nn.Module))
        return any(map(modules.has_users_hook, modules.customised(modules.walk(parts))))

    def _update(self, change: Callable[[Record], Record]) -> None:
        keeps_audits = self._group is None or self._group.rank == 0
        if self._key and keeps_audits and self._context.must_audit is not False:
            self._context.audit_store.update(self._key, change, self._context.options.audits == "disk")

    def _explain_cost(self, call: Call) -> None:
        choice = self._choice
        if self.uses_profile or (choice.computed is not None and not self._has_strayed):
            return
        cause = None
        if self._has_strayed:
            cause = "a callback changed the settings or the weights that the audits are of, so from then on"
        elif choice.best is None and self._has_left_profile:
            cause = "no audit stands in for the profile, so from where it gave way"
        elif choice.best is None and choice.audit_at is not None:
            cause = f"no audit matches this call, and it cannot be audited, since {self._obstacle()}. So"
            self._context.state(
                Fact.SLOW_CALL,
                f"psnr={self._psnr:g} saves nothing until an ordinary call or cfgcache.compare has measured it",
            )
        report_shortfall(self._context, choice, call, cause)
