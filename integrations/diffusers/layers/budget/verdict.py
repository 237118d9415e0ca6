"""Puts a call's estimate in its report, and says what it means for a target."""

from collections import defaultdict

import numpy as np

from cfgcache.budget.estimate import ROUNDING_WEIGHT, Reading
from cfgcache.budget.psnr import MAX_PSNR, decibels
from cfgcache.context import Context

from .streams import Streams

EACH_LOOP = 0  # in place of a count of samples, where each loop makes its own
MOSTLY_COMPUTED = 0.9
MISSED = "a sample is estimated to be below the psnr target; the report has each estimate"


def give_verdict(context: Context, loops: dict[Streams, dict[str, Reading]], samples: int, made: int | None) -> None:
    """Each sample has the estimate of its worst loop and stream.

    The call `made` so many samples, if that is known. If not, and no loop was followed, it saw `samples`.
    """
    report, target, found = context.report, context.options.psnr, defaultdict(list)
    for name, reading in (each for readings in loops.values() for each in readings.items()):
        found[name].append(reading.psnr())
    if not found and (report.passes_predicted or report.passes_shrunk):
        return context.explain("the PSNR cannot be estimated, since the scheduler's output and latents differ in shape")
    first = next(iter(found.values()), [np.empty(made or samples)])
    if made in (EACH_LOOP, sum(map(len, first))):  # no loop works on another's samples
        found = defaultdict(list, {name: [np.concatenate(estimates)] for name, estimates in found.items()})
        count = sum(map(len, first))
    else:  # DiT steps a copy of each sample for each branch
        count = made if made and not len(first[0]) % made else len(first[0])
    report.estimated_psnr_by_output = {name: _worst(estimates, count) for name, estimates in found.items()}
    report.estimated_psnr = _worst([each for estimates in found.values() for each in estimates], count)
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


def _worst(estimates: list[np.ndarray], count: int) -> list[float]:
    by_sample = [
        np.full(count, each.min()) if len(each) % count else each.reshape(-1, count).min(0) for each in estimates
    ]
    return np.min([*by_sample, np.full(count, MAX_PSNR)], 0).round(1).tolist()


def _why_costly(loop: Streams, readings: dict[str, Reading]) -> str | None:
    for reading in readings.values():
        if loop.policy and loop.policy.aim and decibels(ROUNDING_WEIGHT * reading.rounding.max()) <= loop.policy.aim:
            floor = decibels(reading.rounding.max())
            return (
                f"once any step is predicted, rounding in {str(reading.dtype).removeprefix('torch.')} alone leaves "
                f"about {floor:.0f} dB, too little to be sure of the target; lower it, or use a wider dtype"
            )
    twin = loop.sampler.quiet_twin
    return twin and f"the scheduler adds noise, which is hard to predict; {twin} would be cheaper"
