"""Puts a call's estimate in its report, and says what it means for a target."""

import numpy as np

from cfgcache.budget.estimate import Reading
from cfgcache.budget.psnr import MAX_PSNR, decibels
from cfgcache.context import Context

from .streams import Streams

MOSTLY_COMPUTED = 0.9
MISSED = "an image is estimated to be below the psnr target; the report has each estimate"


def give_verdict(context: Context, loops: dict[Streams, list[Reading]], samples: int) -> None:
    """Each sample has its worst stream's estimate. `samples` counts them if no loop could be followed."""
    report, target = context.report, context.options.psnr
    found = [each.psnr(loop.policy.offset if loop.policy else 0) for loop in loops for each in loops[loop]]
    if not found and (report.passes_predicted or report.passes_shrunk):
        return context.explain("the PSNR cannot be estimated, since the scheduler's output and latents differ in shape")
    count = len(found[0]) if found else samples
    by_stream = [each if len(each) == count else np.full(count, each.min()) for each in found]
    report.estimated_psnr = np.min([*by_stream, np.full(count, MAX_PSNR)], 0).round(1).tolist()
    if context.options.kv_bits:
        context.explain("the estimated PSNR leaves out what kv_bits changes")
    if target is None:
        return
    for loop, readings in loops.items():
        if report.spent >= MOSTLY_COMPUTED and (cause := _why_costly(loop, readings)):
            context.explain(cause)
    if below := sum(estimate < min(target, MAX_PSNR) for estimate in report.estimated_psnr):
        ceiling = f", since the budget of {report.budget:g} is its ceiling" * (report.budget < 1)
        context.explain(f"the target of {target:g} dB was missed by {below} of {count} samples{ceiling}")
        if not ceiling:
            context.warn(MISSED)


def _why_costly(loop: Streams, readings: list[Reading]) -> str | None:
    policy = loop.policy
    for reading in readings:
        if policy and policy.aim and (floor := decibels(reading.rounding.max()) + policy.offset) <= policy.aim:
            return (
                f"once any step is predicted, rounding in {str(reading.dtype).removeprefix('torch.')} alone leaves "
                f"about {floor:.0f} dB, too little to be sure of the target; lower it, or use a wider dtype"
            )
    twin = loop.sampler.quiet_twin
    return twin and f"the scheduler adds noise, which is hard to predict; {twin} would be cheaper"
