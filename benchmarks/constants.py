"""Fits the default rule's constants: `python -m benchmarks.constants conditioned`, `unconditioned` or `noisy`.

Every model draws the same few images under the same random variations of today's constants. A ridge regression gives
each model's PSNR as a parabola in each constant's logarithm, and a fit is the peak of their mean. So a fit that leaves
a model out costs no further draws. Each fit is then scored on other seeds.
"""

import argparse
from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from cfgcache.budget import Loop, Policy
from cfgcache.budget.constants import CONDITIONED, NOISY, UNCONDITIONED, Noisy, Smooth
from cfgcache.budget.placement import computed_steps
from cfgcache.budget.rule import Rule
from cfgcache.budget.schedule import as_passes
from cfgcache.budget.windows import Windows
from cfgcache.integrations.common.trees import flatten, unflatten
from tests.fixtures.trained import SUBJECTS, TEST_SEED, TUNING_SEED, psnr

from .kept import kept
from .measure import silence
from .tables import show

SPREAD = 0.35  # of a variation, in each constant's logarithm
REACH = 1.5  # of a fit, in spreads, since the parabolas say little beyond the variations
RIDGE = 8.0  # in variations; it keeps a constant that hardly matters where it is

Constants = Smooth | Noisy


class Run(NamedTuple):
    sampler: str | None  # None is the model's own
    steps: int
    computed: int


class Task(NamedTuple):
    today: Constants
    images: dict[str, int]  # by model, for each variation
    runs: tuple[Run, ...]
    variations: int


TASKS = {
    "conditioned": Task(
        CONDITIONED,
        {"fashion": 6, "epsilon": 6, "v_prediction": 6, "demo": 2},
        (Run(None, 40, 13), Run("UniPC", 12, 6), Run("DPM++", 20, 7)),
        48,
    ),
    "unconditioned": Task(UNCONDITIONED, {"cifar": 3}, (Run(None, 40, 13),), 48),
    "noisy": Task(
        NOISY,
        {"fashion": 6, "epsilon": 6, "v_prediction": 6},
        (Run("DPM++ SDE", 40, 20), Run("DPM++ SDE", 40, 13)),
        16,
    ),
}


def score(constants: Constants, model: str, run: Run, images: int, seed: int) -> float:
    """Returns the mean PSNR against stock."""
    subject = SUBJECTS[model]

    def policy(loop: Loop, _: Any) -> Policy:
        passes = as_passes(computed_steps(loop, run.computed, constants.spacing), len(loop.steps))
        if isinstance(constants, Noisy):
            return Windows(loop, passes, constants.lead)
        return Rule(loop, passes, constants.prior)

    def draw(**tools: Any) -> Any:
        return subject.draw(images, run.steps, seed, run.sampler and subject.using(run.sampler), **tools)

    stock = kept(draw, "constants", model, run.sampler, run.steps, images, seed)
    digits = ",".join(f"{value:.3g}" for value in flatten(constants)[0])
    return kept(lambda: psnr(draw(policy=policy), stock), "constants", model, *run, images, seed, digits)


def varied(constants: Constants, offsets: np.ndarray) -> Constants:
    """Returns the constants, each moved by so many spreads."""
    values, structure = flatten(constants)
    return unflatten([float(f"{value:.3g}") for value in values * np.exp(SPREAD * offsets)], structure)


def peak(offsets: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns the offsets at which the parabolas through these variations' scores are highest."""
    terms = np.hstack([offsets, offsets**2 - 1])
    terms -= terms.mean(0)
    fit = np.linalg.solve(terms.T @ terms + RIDGE * np.eye(terms.shape[1]), terms.T @ (scores - scores.mean()))
    slopes, bends = np.split(fit, 2)
    # No constant is taken to bend less than the average one, or noise would send it to the edge.
    return (slopes / (-2 * np.minimum(bends, min(bends.mean(), -1e-3)))).clip(-REACH, REACH)


def rows(task: Task, images: int) -> Iterator[dict[str, str]]:
    count = len(flatten(task.today)[0])
    offsets = np.random.default_rng(0).standard_normal((task.variations, count)).clip(-2, 2)

    def tuning_score(model: str, each: np.ndarray) -> float:
        constants = varied(task.today, each)
        return fmean(score(constants, model, run, task.images[model], TUNING_SEED) for run in task.runs)

    def fitted(models: list[str]) -> Constants:
        return varied(task.today, peak(offsets, np.mean([scores[model] for model in models], 0)))

    scores = {model: [tuning_score(model, each) for each in offsets] for model in task.images}
    print(f"Fitted on all: {fitted(list(scores))}")
    for model in scores:
        candidates = {"Today's": task.today, "Fitted on all": fitted(list(scores))}
        if others := [other for other in scores if other != model]:
            candidates["With this model left out"] = fitted(others)
        if task.today == UNCONDITIONED:
            candidates["The conditioned set"] = CONDITIONED
        row = {"Model": SUBJECTS[model].title}
        for name, constants in candidates.items():
            row[name] = " / ".join(f"{score(constants, model, run, images, TEST_SEED):.1f}" for run in task.runs)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("constants", choices=TASKS)
    parser.add_argument("--images", type=int, default=16, help="on which each fit is scored")
    options = parser.parse_args()
    silence()
    task = TASKS[options.constants]
    runs = (f"{run.computed} of {run.steps} steps of {run.sampler or 'its own sampler'}" for run in task.runs)
    print("Each cell is in dB, for", "; ".join(runs))
    show(rows(task, options.images))


if __name__ == "__main__":
    main()
