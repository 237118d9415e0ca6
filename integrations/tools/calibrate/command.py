"""Fit a budget to a model, measure the quality that it gives, and save it as a profile."""

import argparse
import itertools
import warnings
from pathlib import Path
from typing import Any

import cfgcache
from cfgcache.budget.profile import MAX_ENTRIES
from cfgcache.cli import CommandError
from cfgcache.report import table

from .. import flags
from ..loading import load_pipeline
from ..wording import HOW_TO_READ, strength_notes, verdict
from .limits import (
    MAX_SAMPLES,
    MIN_SAMPLES,
    RUNS_AT_BUDGET,
    RUNS_AT_PSNR,
    CalibrationWarning,
    check_count,
    check_goal,
    checked_runs,
)
from .prompts import BUILT_IN, SAMPLES, demo_prompts, read_prompts

DEFAULT_BUDGET = 0.33
DEMO_NOTE = "The demo model is tiny, and its PSNR is not a real model's. Calibrate yours with --model."


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    goal = parser.add_mutually_exclusive_group().add_argument
    limits = f"{MIN_SAMPLES} to {MAX_SAMPLES}"
    source = f"a UTF-8 file of {limits} prompts, one a line (default: a built-in set)"
    add("prompts", nargs="?", type=flags.file, help=source)
    goal("--budget", type=flags.budget, metavar="SHARE", help=f"the cost to keep to (default: {DEFAULT_BUDGET})")
    goal("--psnr", type=float, metavar="DB", help="what nine images in ten are to reach, at least cost")
    runs = f"default: {RUNS_AT_BUDGET}, or {RUNS_AT_PSNR} for --psnr"
    add("--runs", type=flags.positive, help=f"what it may cost, in stock runs; more give a surer figure ({runs})")
    add("--steps", action="append", type=flags.positive, help="denoising steps; repeat it for an entry each")
    add("--size", action="append", type=flags.size, metavar="WxH", help="as 1024x768 or 1024; may be repeated too")
    flags.add_flags(parser)
    add("--out", type=flags.file, default=Path("profile.json"), metavar="FILE", help="default: profile.json")


def run(options: argparse.Namespace) -> None:
    goal = {"budget": options.budget or DEFAULT_BUDGET} if options.psnr is None else {"psnr": options.psnr}
    sizes = options.size or [None]
    steps = options.steps or [flags.DEMO_STEPS if options.model is None else None]
    settings = list(dict.fromkeys(itertools.product(sizes, steps)))
    texts = options.prompts and read_prompts(options.prompts)
    with flags.as_command_error():
        check_goal(goal.get("budget"), goal.get("psnr"))
        checked_runs(options.runs, goal.get("budget"))
        check_count(len(texts or BUILT_IN))
    if len(settings) > MAX_ENTRIES:
        raise CommandError(f"a profile holds {MAX_ENTRIES} pairs of a size and a step count, got {len(settings)}")
    flags.check_input(options, texts or [], sizes)
    flags.check_output(options.out, "the profile", [*filter(None, [options.prompts]), *flags.input_files(options)])
    images = [flags.open_image(path) for path in options.image]
    pipe, notes = load_pipeline(options, *flags.placement(options))
    if texts and not flags.takes_prompt(pipe):
        raise CommandError(f"{type(pipe).__name__} does not take a prompt; leave out {options.prompts}")
    prompts: list[Any] = texts or (demo_prompts() if options.model is None else BUILT_IN)
    prompts = prompts if flags.takes_prompt(pipe) else [{}] * SAMPLES
    calls = [flags.call_arguments(pipe, options, images, *setting) for setting in settings]

    with flags.as_command_error(options.scheduler), warnings.catch_warnings():
        warnings.simplefilter("ignore", CalibrationWarning)  # the profile prints them
        profiles = [
            cfgcache.calibrate(pipe, prompts, runs=options.runs, seed=options.seed, **goal, **call) for call, _ in calls
        ]
        profile = cfgcache.Profile.merge(profiles)
        notes += calls[0][1]
        for (call, _), fitted in zip(calls, profiles, strict=True):
            given = flags.parameters_of(pipe) | call
            notes += strength_notes(given, pipe.scheduler, len(fitted.entries[0].passes))
        if options.model is None:
            notes.append(DEMO_NOTE)
        # The figures come first, so that a failed save does not lose them.
        print(summary(profile, options.out), profile, "\n".join([HOW_TO_READ, *dict.fromkeys(notes)]), sep="\n\n")
        profile.save(options.out)
    print(f"Saved {options.out}")


def summary(profile: cfgcache.Profile, path: Path) -> str:
    """Returns how much faster the profile is, how close it comes, and what to do with it."""
    from ..outputs import IMAGES, VIDEO  # here, so that --help and a mistyped flag are answered at once

    advice = list(dict.fromkeys(line for entry in profile.entries for line in entry.advice))
    if profile.budget >= 1:
        return table({"speed": "no gain, since every pass runs", "result": "the same as stock's", "try next": advice})
    closeness = f"{profile.psnr:.1f} dB on average, {profile.worst_psnr:.1f} at worst"
    if all(name in (IMAGES, VIDEO) for entry in profile.entries for name, _ in entry.score.outputs):
        closeness = f"{verdict(profile.worst_psnr)} in the worst sample (PSNR {closeness})"
    entry = profile.entries[0]
    steps = entry.arguments.get("num_inference_steps", "the same number of")
    use = [
        f"cfgcache.enable(pipe, profile={str(path)!r}) uses it, in calls of {steps} steps",
        "cfgcache compare, with a prompt, these flags and --profile, times it and shows its results",
    ]
    speed = f"{profile.budget:.0%} of the denoiser's passes run (stock runs {1 / profile.budget:.1f}x as many)"
    return table({"speed": speed, "result": closeness, "try next": advice or use})
