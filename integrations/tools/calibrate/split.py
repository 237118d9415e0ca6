"""Shares out the samples and the runs that calibrating may spend."""

from typing import NamedTuple

from ..working_copy import Sample

MAX_FITTED = 8
MIN_SCORED = 2


class Split(NamedTuple):
    fitted: list[Sample]  # give the passes and the weights
    choosing: list[Sample]  # give the cost, for a target
    scored: list[Sample]  # give every figure that is reported
    spare: list[Sample]

    @classmethod
    def of(cls, samples: list[Sample], runs: float, budget: float | None) -> "Split":
        if budget is None:  # each of the three sets costs about 8 runs for 3 samples
            choosing = max(min(int(runs) // 8, len(samples) // 3), 1)
            scored = max(choosing, MIN_SCORED)
            fitted = max(int(runs) // 8, 1)
        else:  # a scored sample runs stock, the fit and two baselines, and a fitted one stock and two fits
            choosing = 0
            scored = max(int(runs / 2 / (1 + 3 * budget)), MIN_SCORED)
            fitted = int((runs - scored * (1 + 3 * budget)) / (1 + 2 * budget))
            pays_for_two = 2 * (1 + budget) + scored * (1 + 2 * budget) <= runs
            fitted = max(fitted, 2 if pays_for_two else 1)
            fitted = min(fitted, len(samples) // 2)
        sets = []
        rest = samples
        for count in (min(fitted, MAX_FITTED, len(samples) - choosing - MIN_SCORED), choosing, scored):
            count = min(count, len(rest))
            sets.append([rest[place * len(rest) // count] for place in range(count)])  # from all over the list
            rest = [sample for sample in rest if sample not in sets[-1]]
        return cls(sets[0], sets[1], sets[2], rest)
