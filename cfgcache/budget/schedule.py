"""A denoising loop's steps, and which of them run."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

MIN_COMPUTED_STEPS = 2  # one to start from, and one to see what was missed
MAX_PLANNED_STEPS = 1200  # the curve and the placement need memory that grows with the square of a loop's steps

# A loop's passes are a string, with one of these for each step.
FULL, CONDITIONAL, SKIPPED = "F", "c", "."


class Step(NamedTuple):
    place: int
    noise_level: float  # noise / (noise + signal), which falls from 1 to 0
    size: float  # how far the step's output carries the latents, in noise levels


@dataclass(frozen=True)
class Loop:
    """What a policy knows beforehand."""

    steps: tuple[Step, ...]
    prediction: str | None = None  # the scheduler's `prediction_type`, if that tells what an output means
    noisy: bool = False  # whether a step adds fresh noise
    conditioned: bool = True  # whether the denoiser is given a prompt, a class or an image
    exploding: bool = False  # whether the scheduler's latents are `clean + sigma * noise`
    # An array. [i, j] is how far step j's velocity moves the latents before step i. None stands for Euler's method.
    response: Any = field(default=None, compare=False)
    second: "Loop | None" = None  # of the denoiser's second output, if that has noise levels of its own

    @property
    def levels(self) -> list[float]:
        """Before each step, and after the last."""
        return [*(step.noise_level for step in self.steps), max(self.steps[-1].noise_level - self.steps[-1].size, 0)]

    def latent_scale(self, step: Step) -> float:
        """From the scheduler's latents to `(1 - level) * clean + level * noise`."""
        if self.exploding:
            return 1 - step.noise_level
        return 1 if self.prediction in (None, "flow_prediction") else math.hypot(step.noise_level, 1 - step.noise_level)


def steps_between(levels: Sequence[float]) -> tuple[Step, ...]:
    """One step for each noise level but the last. A second-order solver repeats some, which then share a size."""
    repeats = Counter(levels[:-1])
    drops = {level: level - lower for level, lower in pairwise(levels)}  # the last repeat wins
    return tuple(Step(place, level, drops[level] / repeats[level]) for place, level in enumerate(levels[:-1]))


def segments(passes: str) -> list[range]:
    """Each computed step, with the skipped ones that follow it."""
    computed = [step for step, kind in enumerate(passes) if kind != SKIPPED]
    return [range(start, stop) for start, stop in pairwise([*computed, len(passes)])]


def as_passes(computed: Collection[int], length: int, others: str = SKIPPED) -> str:
    return "".join(FULL if step in computed else others for step in range(length))


def computed_count(affordable: float, length: int, least: int = MIN_COMPUTED_STEPS) -> int:
    """The steps that the rule computes in full, where a budget pays for so many."""
    return min(max(math.floor(affordable + 1e-6), least), length)
