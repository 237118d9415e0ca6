"""Profiles on prompts and seeds that `calibrate` never saw: `python -m benchmarks.calibration targets` and the like."""

import argparse
from dataclasses import replace
from unittest import mock

from cfgcache.budget import Profile
from cfgcache.budget.entry import Score
from tests.fixtures.trained import SUBJECTS, Subject, psnr

from .kept import stock_images
from .measure import silence
from .tables import header, row

STEPS = 40


def unseen(subject: Subject, images: int, scheduler: str | None = None, **options: object) -> str:
    drawn, _ = subject.budgeted(images, STEPS, scheduler and subject.using(scheduler), **options)
    return f"{psnr(drawn, stock_images(subject, images, STEPS, scheduler)):.1f}"


def targets(options: argparse.Namespace) -> None:
    """What a goal and so many runs buy, and how true the profile's own figure is."""
    header("Model", "Goal", "Runs", "Cost", "Its own figure", "Unseen", "Default rule")
    goals = [{"budget": count / STEPS} for count in options.counts] + [{"psnr": each} for each in options.psnr]
    for subject in (SUBJECTS[name] for name in options.models):
        for scheduler in options.schedulers or [None]:
            for goal in goals:
                for runs in options.runs or [None]:
                    profile = subject.calibrate(STEPS, pipe=scheduler and subject.using(scheduler), runs=runs, **goal)
                    labels = subject.title + f", {scheduler}" * bool(scheduler), goal, runs or "default"
                    own = f"{profile.psnr:.1f} +/- {profile.entries[0].score.uncertainty:.1f}"
                    settings = {"profile": profile}, {"budget": profile.budget}
                    figures = (unseen(subject, options.images, scheduler, **each) for each in settings)
                    row(*labels, f"{profile.budget:.3g}", own, *figures)


def levels(options: argparse.Namespace) -> None:
    """The demo's profile for one shift of the noise levels, made to serve others."""
    header("Computed steps", "Shift", "Distance", "Profile", "Default rule")
    subject = SUBJECTS["demo"]
    for count in options.counts:
        subject.pipe.scheduler.set_shift(2.0)
        with mock.patch.object(Score, "is_clearly_above", return_value=False):  # keeps the fit, whatever the rule does
            (entry,) = subject.calibrate(STEPS, budget=count / STEPS).entries
        profile, fitted = Profile((replace(entry, tolerance=1),)), entry.fitted_for
        for shift in (2.0, 1.97, 2.03, 1.92, 2.08):
            subject.pipe.scheduler.set_shift(shift)
            stock = subject.draw(options.images, STEPS)
            distance = fitted.distance(replace(fitted, levels=tuple(subject.pipe.scheduler.sigmas[:STEPS].tolist())))
            runs = (
                subject.budgeted(options.images, STEPS, **x)[0]
                for x in ({"profile": profile}, {"budget": count / STEPS})
            )
            row(count, shift, f"{distance:.4f}", *(f"{psnr(each, stock):.1f}" for each in runs))


def main() -> None:
    tables = {table.__name__: table for table in (targets, levels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=["fashion", "epsilon", "v_prediction"])
    parser.add_argument("--schedulers", nargs="+", help="default: the model's own")
    parser.add_argument("--counts", nargs="*", type=int, default=[13, 8], help=f"of {STEPS} steps, as budgets")
    parser.add_argument("--psnr", nargs="*", type=float, default=[], help="targets to calibrate for too")
    parser.add_argument("--runs", nargs="+", type=int)
    parser.add_argument("--images", type=int, default=64, help="to test on")
    options = parser.parse_args()

    silence()
    tables[options.table](options)


if __name__ == "__main__":
    main()
