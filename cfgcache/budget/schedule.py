"""A denoising loop's steps, and which of them run."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

MIN_COMPUTED_STEPS = 2  # one to start from, and one to see what was missed
MAX_PLANNED_STEPS = 1200  # the curve and the placement need memory that grows with the square of a loop's steps
MAX_LEVERAGE = 200  # of a step that mends others, since some schedules have a step of size 0, or nearly

# A loop's passes are a string, with one of these for each step.
FULL, CONDITIONAL, SKIPPED = "F", "c", "."

FLOW = "flow_prediction"
PREDICTIONS = FLOW, "epsilon", "v_prediction", "sample"


class Step(NamedTuple):
    place: int
    noise_level: float  # noise / (noise + signal), which falls from 1 to 0
    size: float  # how far the step's output carries the latents, in noise levels


@dataclass(frozen=True)
class Loop:
    """The one description of a sampler, which is all that a policy knows beforehand.

    Its terms are a flow's, whatever the model: `latents = (1 - level) * clean + level * noise`, and
    `velocity = noise - clean`.
    """

    steps: tuple[Step, ...]
    prediction: str | None = None  # a `prediction_type`; None if it is not known what an output means
    noisy: bool = False  # whether a step adds fresh noise
    conditioned: bool = True  # whether the denoiser is given a prompt, a class or an image
    exploding: bool = False  # whether the scheduler's own latents are `clean + sigma * noise`
    # An array. [i, j] is how far step j's velocity moves the latents before step i. None stands for Euler's method.
    response: Any = field(default=None, compare=False)
    second: "Loop | None" = None  # of the denoiser's second output, if that has noise levels of its own
    higher_order: bool = False  # whether a step reads earlier outputs too
    queryable: bool = False  # whether the denoiser may be asked about other latents than the step's own

    @property
    def levels(self) -> list[float]:
        """Returns the noise level before each step, and after the last."""
        return [*(step.noise_level for step in self.steps), max(self.steps[-1].noise_level - self.steps[-1].size, 0)]

    def input_scale(self, level: float) -> float:
        """Returns the factor from the denoiser's input to a flow's latents. All but a flow take unit variance."""
        return 1 if self.prediction in (None, FLOW) else math.hypot(level, 1 - level)

    def latent_scale(self, level: float) -> float:
        """Returns the factor from the scheduler's own latents to a flow's."""
        return 1 - level if self.exploding else self.input_scale(level)

    def output_mix(self, step: Step) -> tuple[float, float]:
        """Returns (a, b) such that `output = a * latents + b * velocity`."""
        level = step.noise_level
        of_clean, of_noise = self._output_parts(level)
        of_velocity = of_noise * (1 - level) - of_clean * level
        if abs(of_velocity) < 1e-3:  # the output is then all but the latents themselves
            of_velocity = 1e-3 * (of_noise - of_clean)
        return of_clean + of_noise, of_velocity

    def clean_mix(self, step: Step) -> tuple[float, float]:
        """Returns (p, q) such that `the clean estimate = p * the denoiser's input + q * its output`."""
        level = inner_level(step)
        of_clean, of_noise = self._output_parts(level)
        of_velocity = of_noise * (1 - level) - of_clean * level
        return of_noise * self.input_scale(level) / of_velocity, -level / of_velocity

    def _output_parts(self, level: float) -> tuple[float, float]:
        """Returns (a, b) such that `output = a * clean + b * noise`."""
        match self.prediction:
            case "epsilon":
                return 0, 1
            case "sample":
                return 1, 0
            case "v_prediction":
                norm = math.hypot(level, 1 - level)
                return -level / norm, (1 - level) / norm
        return -1, 1


def inner_level(step: Step) -> float:
    """Returns its noise level, kept so far from 0 and 1 that one can divide by the noise or by the signal."""
    return min(max(step.noise_level, 1e-4), 1 - 1e-4)


def steps_between(levels: Sequence[float]) -> tuple[Step, ...]:
    """Returns a step for each noise level but the last. Those that a second-order solver repeats share a size."""
    repeats = Counter(levels[:-1])
    drops = {level: level - lower for level, lower in pairwise(levels)}  # the last repeat wins
    return tuple(Step(place, level, drops[level] / repeats[level]) for place, level in enumerate(levels[:-1]))


def segments(passes: str) -> list[range]:
    """Returns each computed step, with the skipped ones that follow it."""
    computed = [step for step, kind in enumerate(passes) if kind != SKIPPED]
    return [range(start, stop) for start, stop in pairwise([*computed, len(passes)])]


def as_passes(computed: Collection[int], length: int, others: str = SKIPPED) -> str:
    return "".join(FULL if step in computed else others for step in range(length))


def computed_count(affordable: float, length: int, least: int = MIN_COMPUTED_STEPS) -> int:
    """Returns how many steps the rule computes in full, where a budget pays for `affordable`."""
    return min(max(math.floor(affordable + 1e-6), least), length)
