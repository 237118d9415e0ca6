"""Judges an audit's second run and reports on a target, for pipelines and for `sample` alike."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from cfgcache.audits import Audit, Call
from cfgcache.audits.choice import Choice
from cfgcache.budget.psnr import MAX_PSNR
from cfgcache.context import Context
from cfgcache.facts import Fact
from cfgcache.report import first_line

from .fallback import is_out_of_memory

SAME_START = 0.02  # of the latents' norm
BLANK = "its result is blank or not finite"
AUDITED = "this call was audited: it returned stock's result, and also ran {} of its {} steps to measure them"
SLOWER = "this call was slower, since it ran twice to measure psnr={:g} on this model; most later calls will run once"
QUIET_ADVICE = "the sampler adds noise, which is hard to predict; one that adds none, such as Euler, would be cheaper"

Measured = Mapping[str, Sequence[float | None]]  # by output, each sample's PSNR, or None where stock's is blank


def has_same_noise(latents: Tensor, expected: Tensor) -> bool:
    """Returns whether the second run's early latents are those of the first."""
    return bool((latents - expected).norm() <= SAME_START * expected.norm())


def describe_failure(error: Exception) -> str:
    cause = "ran out of memory" if is_out_of_memory(error) else f"failed with {first_line(error)}"
    return f"its second run {cause}"


def as_audit(call: Call, computed: int, measured: Measured) -> Audit | None:
    """Returns the audit of the samples that were measured in every output, or None if there are none."""
    shown: list[Any] = [sample for sample in zip(*measured.values(), strict=True) if None not in sample]
    if not shown:
        return None
    return Audit(call, computed, dict(zip(measured, zip(*shown, strict=True), strict=True)))


def report_audit(context: Context, choice: Choice, audit: Audit, measured: Measured) -> None:
    samples = zip(*measured.values(), strict=True)
    worst = (min(MAX_PSNR if psnr is None else psnr for psnr in sample) for sample in samples)
    context.report.measured_psnr = [round(psnr, 2) for psnr in worst]
    context.state(Fact.NOTE, AUDITED.format(audit.computed, audit.call.steps))
    if not choice.images:
        context.state(Fact.SLOW_CALL, SLOWER.format(context.report.target_psnr))


def report_shortfall(context: Context, choice: Choice, call: Call, cause: str | None = None) -> None:
    """Says why no audit chose the steps. A `cause` leads up to the outcome, in place of what `choice` shows."""
    report = context.report
    has_ceiling = context.options.ceiling < 1
    report.missed_target = has_ceiling and report.passes_predicted > 0
    outcome = "the budget was spent, and it may be missed" if has_ceiling else "every pass ran"
    context.state(Fact.NOTE, f"for the target of {report.target_psnr:g} dB, {cause or _cause(choice)} {outcome}")
    if choice.best is not None and call.noisy:
        context.state(Fact.NOTE, QUIET_ADVICE)


def _cause(choice: Choice) -> str:
    if choice.best is None:
        return "no audit matches this call, and the loop is too short for one or one has just failed, so"
    return f"by the audits so far, nine images in ten would reach only {math.floor(choice.best)} dB, so"
