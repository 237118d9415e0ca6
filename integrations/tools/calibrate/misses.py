"""What a profile keeps of the scored calls' own misses: the estimate's offset, and what later calls are held to."""

from typing import NamedTuple

import numpy as np

from cfgcache.budget.entry import Misses
from cfgcache.budget.estimate import Reading
from cfgcache.budget.psnr import MAX_PSNR, decibels

DOUBT = 2  # samples that an offset of 0 counts for, against a hopeful one


class Scored(NamedTuple):
    """One sample, by the names of its outputs."""

    measured: dict[str, float]
    readings: dict[str, Reading]

    def offset(self, name: str) -> float:
        """A sample may be a batch, whose PSNR is that of its mean error."""
        measured = self.measured.get(name, min(self.measured.values()))
        return measured - decibels(self.readings[name].error.mean()) if measured < MAX_PSNR else 0.0


def misses_of(own: list[Scored], rule: list[Scored]) -> tuple[Misses, ...]:
    """For each stream, from an entry's calls and the default rule's on the same samples."""
    misses, trust = [], len(rule) / (len(rule) + DOUBT)
    for name in own[0].readings:
        found, plain = (float(np.mean([sample.offset(name) for sample in each])) for each in (own, rule))
        offset, gain = (round(min(each, each * trust), 2) for each in (plain, found - plain))
        roughness = np.concatenate([sample.readings[name].roughness for sample in own]).mean(0)
        misses.append(Misses(offset, gain, tuple(roughness.round(2).tolist())))
    return tuple(misses)
