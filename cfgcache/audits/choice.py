"""Chooses how many steps a call computes to reach a target, and whether it is audited."""

import math
from dataclasses import dataclass, field

import numpy as np

from ..budget.schedule import MIN_COMPUTED_STEPS
from .forecast import Trial, forecast
from .record import Call, Record

MOST_USEFUL = 0.9  # of the steps; computing more saves too little to pay for the audits
MAX_GAP = 250  # calls between two audits
LAST_TRIES = 3  # audited images at the most steps, after which a target that they miss is given up
MAX_CANDIDATES = 100  # counts of steps that are weighed
MAX_STRETCH = 1.5  # the ratio of computed steps over which an audit speaks for a plain budget
MAX_LEAP = 2  # the same, from an audit down to an unaudited call. With few steps, quality can fall off a cliff.


@dataclass(frozen=True)
class Choice:
    computed: int | None = None  # the fewest steps that reach the target; None if none are known to
    audit_at: int | None = None  # the steps to try, if an audit is due
    images: int = 0  # how many measured images this choice rests on
    best: float | None = None  # the highest target that is known to be reached, with the most steps
    estimates: dict[str, float] = field(default_factory=dict)  # by output: the mean PSNR at `computed`, or at the most


def choose(record: Record, call: Call, target: float, most: int, is_due: bool = False) -> Choice:
    """Returns the steps that reach the target, and those to audit if an audit is due.

    Only counts of steps up to `most` are considered. With `is_due`, an audit does not wait for its turn.
    """
    most = min(most, math.ceil(MOST_USEFUL * call.steps), call.steps - 1)
    if most < MIN_COMPUTED_STEPS:
        return Choice()
    may_audit = is_due or record.calls_since_audit >= 0
    if not record.audits:
        return Choice(audit_at=min(max(call.steps // 2, MIN_COMPUTED_STEPS), most) if may_audit else None)
    counts = sorted({round(count) for count in np.linspace(MIN_COMPUTED_STEPS, most, MAX_CANDIDATES)})
    measured = [(Trial(audit.call, audit.computed), psnr) for audit in record.audits for psnr in audit.worst]
    expected = forecast(measured, call, counts)
    enough = next((count for count, reached in zip(counts, expected.reached, strict=True) if reached >= target), None)
    if not (near := record.near(call)):
        return Choice(audit_at=(enough or most) if may_audit else None)

    # A setting is audited in its calls 1, 3, 11, 29, 61 and so on, and less often if others share its record.
    gap = 2 * (len(near) + record.repeats) * (len(record.audits) + record.repeats)
    is_due |= record.calls_since_audit + 1 >= min(gap, MAX_GAP)
    if enough is None:
        tries = sum(len(audit.worst) for audit in near if audit.computed + 1 >= most * audit.call.steps / call.steps)
        is_due &= tries + record.repeats < LAST_TRIES and bool(expected.conceivable.max() >= target)
    audit_at = (enough or most) if is_due else None
    if enough is not None:
        least_share = min(audit.computed / audit.call.steps for audit in near) / MAX_LEAP
        enough = min(max(enough, math.ceil(least_share * call.steps)), most)
    best = float(expected.reached.max())
    return Choice(enough, audit_at, record.images, best, _means(record, call, enough or most))


def estimates(record: Record, call: Call, computed: int) -> dict[str, float]:
    """Returns each output's mean PSNR under a plain budget, or nothing if no audit is like it."""
    shares = (audit.computed / audit.call.steps / (computed / call.steps) for audit in record.near(call))
    is_covered = any(1 / MAX_STRETCH <= share <= MAX_STRETCH for share in shares)
    return _means(record, call, computed) if is_covered and computed < call.steps else {}


def _means(record: Record, call: Call, computed: int) -> dict[str, float]:
    means = {}
    for name in record.audits[-1].psnr:
        measured = [(Trial(x.call, x.computed), psnr) for x in record.audits for psnr in x.psnr.get(name, ())]
        means[name] = round(float(forecast(measured, call, [computed]).mean[0]), 1)
    return means
