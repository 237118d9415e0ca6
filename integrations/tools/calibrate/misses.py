"""What a profile keeps of the scored calls' own misses: the estimate's offset, and what later calls are held to."""

import numpy as np

from cfgcache.budget.entry import Misses, Score
from cfgcache.budget.estimate import Reading
from cfgcache.budget.psnr import MAX_PSNR

Readings = list[list[Reading]]  # by sample and stream
DOUBT = 2  # samples that an offset of 0 counts for, against a hopeful one


def misses_of(own: Score, rule: Score, readings: dict[Score, Readings]) -> Misses | None:
    """From an entry's score, and the default rule's on the same samples."""
    if not all([*readings[own], *readings[rule]]) or max(own.psnr, rule.psnr) >= MAX_PSNR:
        return None
    found, offset = (_offset(score, readings[score]) for score in (own, rule))
    trust = len(rule.each) / (len(rule.each) + DOUBT)
    offset, gain = (min(each, each * trust) for each in (offset, found - offset))
    streams = (np.concatenate([each.roughness for each in stream]) for stream in zip(*readings[own], strict=True))
    return Misses(round(offset, 2), round(gain, 2), tuple(tuple(each.mean(0).round(2).tolist()) for each in streams))


def _offset(score: Score, readings: Readings) -> float:
    """A sample may be a batch, whose PSNR is that of its mean error."""
    estimates = [-10 * np.log10(max(each.error.mean() for each in streams) + 1e-15) for streams in readings]
    return float(np.mean([psnr - each for psnr, each in zip(score.each, estimates, strict=True) if psnr < MAX_PSNR]))
