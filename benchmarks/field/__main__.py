"""A budget beside other caches and the best papers, at equal FLOPs. It takes an hour or two, and resumes."""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cfgcache.integrations.tools.compare.perceptual import Perceptual, distances
from tests.fixtures.counting import count_flops
from tests.fixtures.trained import BATCH, SUBJECTS, TEST_SEED, Subject, each_psnr

from ..kept import kept, stock_images
from ..measure import silence
from ..tables import header, row
from . import figure
from .methods import METHODS, STEPS, Paper, Peer, Trial, tuned

COUNTS = (20, 13, 8)  # of computed steps: budgets of 0.5, 0.33 and 0.2
OURS, PROFILE = "**cfgcache**", "cfgcache, calibrated"

Result = tuple[Tensor, float, str] | None  # the images, their share of stock's FLOPs, and the settings


def rival(method: Paper | Peer, trial: Trial, images: int, count: int) -> Result:
    if (settings := tuned(method, trial, count)) is None:
        return None
    batches: list[Tensor] = []
    starts = range(0, images, BATCH)

    def run() -> None:
        batches.extend(method.latents(trial, settings, BATCH, TEST_SEED + start) for start in starts)

    if isinstance(method, Paper):  # it skips whole passes, and the exact mode's savings beneath it are not its own
        run()
    cost = count / STEPS if batches else count_flops(run) / images / trial.flops
    return torch.cat([trial.subject.decode(each) for each in batches]), cost, str(settings)


def budgeted(trial: Trial, images: int, count: int, calibrated: bool = False) -> Result:
    """The exact mode's savings are left out of its cost, which is the share of the passes."""
    subject, budget = trial.subject, count / STEPS
    options = {"profile": subject.calibrate(STEPS, budget=budget)} if calibrated else {"budget": budget}
    drawn, report = subject.budgeted(images, STEPS, **options)
    return drawn, report.spent, f"{report.steps}, expected {report.expected_psnr} dB" if calibrated else report.steps


def shorter(subject: Subject, images: int, count: int, scheduler: str | None = None) -> Result:
    return stock_images(subject, images, count, scheduler), count / STEPS, ""


def contenders(subject: Subject, images: int) -> Iterator[tuple[str, Callable[[int], Result]]]:
    trial = Trial(subject)
    yield OURS, partial(budgeted, trial, images)
    yield PROFILE, partial(budgeted, trial, images, calibrated=True)
    for name, method in METHODS.items():
        if subject.is_flow or not method.needs_flow:
            yield name, partial(rival, method, trial, images)
    yield "Fewer steps", partial(shorter, subject, images)
    yield "Fewer steps of UniPC", partial(shorter, subject, images, scheduler="UniPC")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=["fashion", "cifar", "demo"])
    parser.add_argument("--methods", nargs="+", default=[""], help="those whose names hold one of these; default: all")
    parser.add_argument("--batches", type=int, default=4, help=f"of {BATCH} images")
    parser.add_argument("--settings", action="store_true", help="also show what tuning chose")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the last model at 13 steps")
    options = parser.parse_args()

    silence()
    os.environ.setdefault("CACHE_DIT_LOG_LEVEL", "error")
    images, judge = BATCH * options.batches, Perceptual()
    for subject in (SUBJECTS[name] for name in options.models):
        stock = stock_images(subject, images, STEPS)
        reference = judge.features(stock)

        def scored(
            draw: Callable[[int], Result], count: int, stock: Tensor = stock, reference: Tensor = reference
        ) -> tuple:
            if (result := draw(count)) is None:
                return ()
            return *result, each_psnr(result[0], stock), distances(judge.features(result[0]), reference).mean().item()

        print(f"\n{subject.title}. PSNR in dB: mean / 10th percentile / worst; perceptual distance x 1000 (cost)\n")
        header("Method", *(f"{count} of {STEPS}" for count in COUNTS))
        rows = {}
        for name, draw in contenders(subject, images):
            if any(part in name for part in options.methods):
                results = [
                    kept(partial(scored, draw, count), subject.name, images, name.strip("*"), count) for count in COUNTS
                ]
                row(name, *(cell(*each, options.settings) if each else "cannot" for each in results))
                rows |= {name.strip("*"): results[1][0]} if results[1] else {}
        if options.plot:
            figure.draw(stock, rows, options.plot)


def cell(images: Tensor, cost: float, settings: str, psnr: Tensor, distance: float, shows_settings: bool) -> str:
    figures = f"{psnr.mean():.1f} / {psnr.quantile(0.1):.1f} / {psnr.min():.1f}; {1000 * distance:.2f} ({cost:.2f})"
    return f"{figures} {settings}" if shows_settings else figures


if __name__ == "__main__":
    main()
