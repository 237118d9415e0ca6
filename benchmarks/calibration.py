"""Profiles on prompts and seeds that `calibrate` never saw: `python -m benchmarks.calibration targets` and the like."""

import argparse
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from cfgcache.audits.forecast import SLACK
from cfgcache.budget import Profile
from cfgcache.budget import profile as profile_module
from cfgcache.budget.entry import Score
from tests.fixtures import fashion
from tests.fixtures.trained import SCALE, SUBJECTS, Subject, each_psnr, psnr

from .kept import stock_images
from .measure import silence
from .tables import header, row

STEPS = 40
GUIDANCE_RATIOS = (0.5, 0.67, 0.8, 1, 1.25, 1.5, 2)


def unseen(subject: Subject, images: int, scheduler: str | None, target: float | None, **options: object) -> str:
    """Returns the mean PSNR, and the share of the images that reach the target, if there is one."""
    drawn, _ = subject.budgeted(images, STEPS, scheduler and subject.using(scheduler), **options)
    each = each_psnr(drawn, stock_images(subject, images, STEPS, scheduler))
    return f"{each.mean():.1f}" + (f", {(each >= target - SLACK).float().mean():.0%}" if target else "")


def targets(options: argparse.Namespace) -> None:
    """What a goal and so many runs buy, and how true the profile's own figure is."""
    header("Model", "Goal", "Runs", "Cost", "Its own figure", "Unseen", "Default rule")
    goals = [{"budget": count / STEPS} for count in options.counts] + [{"psnr": each} for each in options.psnr]
    for subject in (SUBJECTS[name] for name in options.models):
        for scheduler in options.schedulers or [None]:
            for goal in goals:
                for runs in options.runs or [None]:
                    profile = subject.calibrate(STEPS, pipe=scheduler and subject.using(scheduler), runs=runs, **goal)
                    labels = f"{subject.title}, {scheduler}" if scheduler else subject.title, goal, runs or "default"
                    own = f"{profile.psnr:.1f} +/- {profile.entries[0].score.uncertainty:.1f}"
                    settings = {"profile": profile}, {"budget": profile.budget}
                    figures = (
                        unseen(subject, options.images, scheduler, goal.get("psnr"), **each) for each in settings
                    )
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


def guidance(options: argparse.Namespace) -> None:
    """A profile for one guidance scale, made to serve others: its lead over the rule in dB, at each ratio of scales."""
    header("Model", "Computed steps", *(f"{ratio:g}" for ratio in GUIDANCE_RATIOS))
    for subject in (SUBJECTS[name] for name in options.models):
        name, usual = ("true_cfg_scale", fashion.SCALE) if subject.name == "fashion" else ("guidance_scale", SCALE)
        with mock.patch.object(Score, "is_clearly_above", return_value=False):  # keeps the fit, whatever the rule does
            profiles = {count: subject.calibrate(STEPS, budget=count / STEPS) for count in options.counts}
        leads: dict[int, list[str]] = {count: [] for count in options.counts}
        for ratio in GUIDANCE_RATIOS:
            scaled = replace(subject, inputs=partial(_with, subject.inputs, {name: usual * ratio}))
            stock = scaled.draw(options.images, STEPS)
            for count, profile in profiles.items():
                with mock.patch.object(profile_module, "GUIDANCE_RATIOS", (0, math.inf)):
                    fitted, _ = scaled.budgeted(options.images, STEPS, profile=profile)
                rule, _ = scaled.budgeted(options.images, STEPS, budget=profile.budget)
                leads[count].append(f"{psnr(fitted, stock) - psnr(rule, stock):+.1f}")
        for count, cells in leads.items():
            row(subject.title, count, *cells)


def _with(inputs: Callable[..., dict[str, Any]], changes: dict[str, Any], *given: int) -> dict[str, Any]:
    return inputs(*given) | changes


def main() -> None:
    tables = {table.__name__: table for table in (targets, levels, guidance)}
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
