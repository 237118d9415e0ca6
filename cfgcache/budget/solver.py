"""A profile's fitted solver: before each computed step, the latents are moved to where stock's would be.

    steps:      F   .   .   .   F   .   F       the scheduler takes them all, on predicted outputs where it must
    segments:   [-------------] [-----] [-]     each ends with  result += sum(weight * term)

The terms are that result, and the latents and outputs of the last few computed steps. The weights are scalars, so no
sample of a batch affects another.
"""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from .schedule import SKIPPED, segments

COMPUTED_TERMS = 3  # steps; a fourth gained nothing
MAX_WEIGHT = 100
NOISE_TERMS = 6  # skipped steps, whose latents hold noise that no computed step has seen


class Solver:
    """The terms of one scheduler."""

    def __init__(self, noisy: bool) -> None:
        self._computed: deque[tuple[Tensor, Tensor]] = deque(maxlen=COMPUTED_TERMS)
        self._skipped: deque[Tensor] = deque(maxlen=NOISE_TERMS if noisy else 0)

    def step(
        self, passes: str, index: int, latents: Tensor, output: Tensor, result: Tensor
    ) -> tuple[int, list[Tensor]] | None:
        """Returns the number and terms of the segment that ends here, if any, in the order of a profile's weights."""
        if passes[index] != SKIPPED:
            self._computed.append((latents.clone(), output.clone()))
            self._skipped.clear()
        elif self._skipped.maxlen:
            self._skipped.append(latents.clone())
        if passes[index + 1 :].startswith(SKIPPED):
            return None
        terms = [result, *(term for pair in self._computed for term in pair), *self._skipped]
        return index - passes.count(SKIPPED, 0, index + 1), terms


def term_counts(passes: str, noisy: bool) -> list[int]:
    """Returns how many terms each segment has."""
    return [
        1 + 2 * min(place + 1, COMPUTED_TERMS) + min(len(segment) - 1, NOISE_TERMS if noisy else 0)
        for place, segment in enumerate(segments(passes))
    ]


def moved(terms: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    result = terms[0]
    total = result.to(torch.promote_types(result.dtype, torch.float32), copy=True)
    for term, weight in zip(terms, weights, strict=True):
        total.add_(term.to(total.dtype), alpha=weight)
    return total.to(result.dtype)
