"""`psnr` and `estimated_psnr` against the truth, on the trained models: `python -m benchmarks.target`.

A target gets one image a call, since a batch would lend each image its worst mate's steps.
"""

import argparse
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import cfgcache
from cfgcache.budget.psnr import MAX_PSNR
from cfgcache.integrations.common.trees import map_tensors
from tests.fixtures.trained import BATCH, SUBJECTS, TEST_SEED, Subject, each_psnr

from .kept import kept
from .measure import silence
from .tables import show

STEPS, TARGETS, SLACK = 40, (30, 40, 50), 1
COUNTS, PROFILE_BUDGET = (8, 13, 20), 0.33  # of the fixed budgets whose estimates are checked too
MODELS = ["fashion", "demo", "epsilon", "v_prediction", "cifar"]


class Outcome(NamedTuple):
    psnr: np.ndarray
    estimate: np.ndarray
    steps: float  # computed, on average

    def reaching(self, target: float) -> float:
        return float(np.mean(self.psnr >= target - SLACK))


class Trial:
    def __init__(self, subject: Subject, options: argparse.Namespace) -> None:
        self.subject, self._images, self._seed = subject, options.images, options.seed
        self._pipe = subject.decoding(options.scheduler and subject.using(options.scheduler))
        self._pipe.to(options.device, getattr(torch, options.dtype))
        # Added noise and narrow roundings depend on the batch.
        self._batch = BATCH if options.dtype == "float32" and not options.scheduler else 1
        self._key = "target", subject.name, options.scheduler, options.dtype, options.images, options.seed

    @functools.cached_property
    def _stock(self) -> torch.Tensor:
        return kept(lambda: self._draw(self._batch, None)[0], *self._key, "stock")

    @functools.cached_property
    def profile(self) -> cfgcache.Profile:
        def fit() -> bytes:
            self.subject.calibrate(STEPS, pipe=self._pipe, budget=PROFILE_BUDGET).save(path)
            return path.read_bytes()

        path = Path("build", f"{self.subject.name}.json")
        path.write_bytes(kept(fit, *self._key, "profile"))
        return cfgcache.Profile.load(path)

    def fixed(self, count: int) -> Outcome:
        return self._outcome(f"{count} steps", self._batch, budget=count / STEPS)

    def steered(self, target: float, with_profile: bool = False) -> Outcome:
        profile = self.profile if with_profile else None
        return self._outcome(f"{target} dB{' with a profile' * with_profile}", 1, psnr=target, profile=profile)

    def in_hindsight(self, target: float, outcome: Outcome, tries: int) -> str:
        """The cheapest fixed budget that gets as many images there, by a walk from the target's own cost."""

        def is_as_good(count: int) -> bool:
            return count == STEPS or self.fixed(count).reaching(target) >= outcome.reaching(target)

        start = round(outcome.steps)
        way = -1 if is_as_good(start) else 1
        for count in range(start + way, start + way * tries, way):
            if is_as_good(count) != (way < 0):
                return f"{count + (way < 0)} ({outcome.steps / (count + (way < 0)) - 1:+.0%})"
        return f"{'at most' if way < 0 else 'over'} {start + way * (tries - 1)}"

    def _outcome(self, name: str, batch: int, **options: Any) -> Outcome:
        def measure() -> tuple[list[float], list[float], float]:
            with cfgcache.enable(self._pipe, **options) as handle:
                images, reports = self._draw(batch, handle)
            estimates = [each for report in reports for each in report.estimated_psnr]
            steps = STEPS * float(np.mean([report.spent for report in reports]))
            return each_psnr(images, self._stock).clamp(max=MAX_PSNR).tolist(), estimates, steps

        psnr, estimates, steps = kept(measure, *self._key, name)
        return Outcome(np.array(psnr), np.array(estimates), steps)

    def _draw(self, batch: int, handle: Any) -> tuple[torch.Tensor, list[cfgcache.Report]]:
        pipe, images, reports = self._pipe, [], []
        for index, call in enumerate(self.subject.calls(self._images, batch, self._seed)):
            torch.manual_seed(self._seed + index)  # Sana does not hand its generator to every scheduler
            call = map_tensors(lambda embeds: embeds.to(pipe.device, pipe.dtype), call)
            images.append(torch.as_tensor(pipe(**call, num_inference_steps=STEPS)[0]))
            reports += [handle.report()] if handle else []
        return torch.cat(images), reports


def target_row(trial: Trial, target: float, options: argparse.Namespace) -> dict[str, Any]:
    ours = trial.steered(target)
    row = {"Model": trial.subject.title, "Target": target, "Reach it": f"{ours.reaching(target):.0%}"}
    row["Steps"] = f"{ours.steps:.1f}"
    if options.hindsight:
        row["Fixed, in hindsight"] = trial.in_hindsight(target, ours, options.hindsight)
    if options.profile:
        fitted = trial.steered(target, with_profile=True)
        row["With a profile"] = f"{fitted.reaching(target):.0%} at {fitted.steps:.1f}"
    return row


def pooled(trial: Trial, targets: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """The truth and the estimate, of every image in which a step was predicted."""
    outcomes = [*map(trial.fixed, COUNTS), *map(trial.steered, targets)]
    psnr, estimate = (np.concatenate(each) for each in list(zip(*outcomes, strict=True))[:2])
    return psnr[estimate < MAX_PSNR], estimate[estimate < MAX_PSNR]


def estimate_row(trial: Trial, targets: list[float]) -> dict[str, Any]:
    error = np.subtract(*pooled(trial, targets))
    return {
        "Model": trial.subject.title,
        "Images": len(error),
        "Within 5 dB": f"{np.mean(np.abs(error) <= 5):.0%}",
        "Median error": f"{np.median(np.abs(error)):.1f}",
        "Truth less estimate, median": f"{np.median(error):+.1f}",
        "10 dB or more under it": f"{np.mean(error <= -10):.1%}",
    }


def draw_figure(trials: list[Trial], targets: list[float], path: Path) -> None:
    from matplotlib import pyplot

    figure, plots = pyplot.subplots(1, len(trials), figsize=(2.3 * len(trials), 2.7), sharey=True, squeeze=False)
    ends = np.array([15, 85])
    for plot, trial in zip(plots[0], trials, strict=True):
        plot.fill_between(ends, ends - 5, ends + 5, color="0.88", linewidth=0)
        plot.scatter(*pooled(trial, targets)[::-1], s=4, alpha=0.55, linewidths=0)
        plot.set(xlim=ends, ylim=ends, title=trial.subject.title, xlabel="estimated dB", aspect=1)
    plots[0, 0].set_ylabel("measured dB")
    figure.savefig(path, dpi=110, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=SUBJECTS, default=MODELS)
    add("--targets", nargs="+", type=int, default=TARGETS)
    add("--images", type=int, default=64)
    add("--seed", type=int, default=TEST_SEED)
    add("--scheduler", help="one of the models' other schedulers")
    add("--dtype", default="float32")
    add("--device", default="cpu")
    add("--hindsight", type=int, default=4, help="fixed budgets to try for each target; 0 for none")
    add("--profile", action=argparse.BooleanOptionalAction, default=True, help="also run beside a profile")
    add("--figure", type=Path, help="draw estimate against truth; it needs matplotlib")
    options = parser.parse_args()

    silence()
    trials = [Trial(SUBJECTS[name], options) for name in options.models]
    show(target_row(trial, target, options) for trial in trials for target in options.targets)
    show(estimate_row(trial, options.targets) for trial in trials)
    if options.figure:
        draw_figure(trials, options.targets, options.figure)


if __name__ == "__main__":
    main()
