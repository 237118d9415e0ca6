"""The default rule's fitted constants. `python -m benchmarks.constants` fits them again, and prints them in this form.

They choose how to predict, and never say how good a result is. A change must raise the audit store's `VERSION`.
"""

from typing import NamedTuple

from .schedule import Loop


class Prior(NamedTuple):
    """What the curve expects of a model's outputs."""

    haste: float  # its clock runs at `(the levels gone by + delay) ** -haste`, while the layout is settled
    delay: float
    rate: float  # how soon the slope on that clock forgets
    roughness: float  # the share of that slope which has corners
    jitter: float  # of one step's output about the curve
    clean_pull: float  # an output answers an error in its latents with this over the noise level, at level 0
    noisy_pull: float  # and at level 1
    clean_scatter: float  # it also answers with this much that cannot be foreseen, at level 0
    noisy_scatter: float  # and at level 1


class Spacing(NamedTuple):
    """A clock on which outputs are about equally hard to predict everywhere, and what the outer gaps count for."""

    power: float  # it runs fastest at the start, while the layout is settled
    delay: float
    detail: float  # and quick again at the end
    first: float  # this gap has no slope to follow
    last: float  # and no later step mends this one


class Smooth(NamedTuple):
    """The constants for a sampler that adds no noise."""

    prior: Prior
    spacing: Spacing


class Noisy(NamedTuple):
    """The constants for a sampler that adds noise."""

    spacing: Spacing
    lead: float  # a window's mean lags behind its end, so the held estimate goes on by this share of its last change


# Guidance pulls stray latents back hard. With no condition, they drift further apart.
CONDITIONED = Smooth(Prior(1.9, 0.045, 0.82, 0.2, 0.014, 0.28, 1.9, 0.64, 4.1), Spacing(0.17, 0.012, 0.17, 0.5, 2))
UNCONDITIONED = Smooth(
    Prior(0.762, 0.0023, 0.748, 0.186, 0.00602, -0.104, -0.558, 0.212, 1.8), Spacing(0.362, 0.00708, 0.11, 4.79, 2.17)
)
NOISY = Noisy(Spacing(0.3, 0, 0.25, 1e6, 1e6), lead=0.7)


def smooth_constants(loop: Loop) -> Smooth:
    return CONDITIONED if loop.conditioned else UNCONDITIONED
