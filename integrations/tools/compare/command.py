"""Run stock and cfgcache on the same seeds, show the images or texts side by side, and print what each cost."""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

import cfgcache
from cfgcache.attention.dispatch import BACKENDS
from cfgcache.cli import CommandError
from cfgcache.options import PREDICTIONS
from cfgcache.report import FallbackWarning

from .. import flags
from ..loading import load_pipeline
from . import language
from .perceptual import MODEL
from .sheet import check_name

DEMO_NOTE = "The demo model is tiny, and its speed-up is not a real model's. Measure yours with --model."
HALF_NOTE = "In half precision any change of rounding grows over the steps. --dtype float32 shows what is left."


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompts", nargs="*", metavar="PROMPT", help="one or more; none for an unconditional pipeline")
    add("--psnr", nargs="+", type=flags.psnr, default=[], metavar="DB", help="also try these targets")
    add("--budget", nargs="+", type=flags.budget, default=[], metavar="SHARE", help="also try these")
    add("--profile", action="append", default=[], type=flags.file, metavar="FILE", help="also try this calibrated one")
    add("--steps", "--tokens", type=flags.positive, help="denoising steps, or a language model's new tokens")
    add("--size", type=flags.size, metavar="WxH", help="as 1024x768, or one number for a square")
    flags.add_flags(parser)
    add("--seeds", type=flags.positive, default=1, metavar="COUNT", help="for each prompt, counting up from --seed")
    add("--backend", choices=BACKENDS, default="auto", help="the attention backend")
    add("--kv-bits", type=int, choices=[8, 4], help="quantise the cached keys and values")
    add("--predict", choices=PREDICTIONS, default="all", help="what a budget predicts (default: all)")
    add("--rounds", type=flags.positive, default=2, help="runs of each; the fastest counts (default: 2)")
    add("--perceptual", action="store_true", help=f"also give a perceptual distance; it downloads {MODEL}")
    add("--out", type=flags.file, metavar="FILE", help="the sheet (default: compare.png)")
    add("--json", action="store_true", help="print JSON in place of the table")


def run(options: argparse.Namespace) -> None:
    sheet = options.out or Path("compare.png")
    flags.check_input(options, options.prompts, [options.size])
    with flags.as_command_error():
        check_name(sheet)
        for path in options.profile:  # before a model is loaded
            cfgcache.Profile.load(path)
    images = [flags.open_image(path) for path in options.image]
    device, dtype = flags.placement(options)
    settings = {"backend": options.backend, "predict": options.predict, "kv_bits": options.kv_bits}

    with warnings.catch_warnings(), flags.as_command_error(options.scheduler):
        warnings.filterwarnings("ignore", "cfgcache is ", FallbackWarning)  # the reports give these reasons
        if options.model is not None and language.is_language_model(options.model):
            return language.run(options, device, dtype, settings)
        flags.check_output(sheet, "the sheet", flags.input_files(options))  # a language model needs none
        pipe, loading_notes = load_pipeline(options, device, dtype)
        if bool(options.prompts) != flags.takes_prompt(pipe):
            raise CommandError(f"{type(pipe).__name__} {'does not take' if options.prompts else 'needs'} a prompt")
        is_short = options.model is None and (options.budget or options.psnr) and not options.profile
        steps = options.steps or (flags.DEMO_STEPS if is_short else None)
        call, notes = flags.call_arguments(pipe, options, images, options.size, steps)
        trials: dict[str, Any] = {name: getattr(options, name) for name in ("psnr", "budget", "profile", "rounds")}
        seeds = range(options.seed, options.seed + options.seeds)
        comparison = cfgcache.compare(
            pipe, options.prompts or {}, seed=seeds, perceptual=options.perceptual, **trials, **settings, **call
        )

    exact = comparison.rows[0]
    comparison.notes += [*loading_notes, *notes]
    if options.model is None:
        comparison.notes.append(DEMO_NOTE)
    if dtype.itemsize < 4 and exact.report.exact and not exact.ours.is_the_same:
        comparison.notes.append(HALF_NOTE)
    if not options.json:
        print(comparison)  # first, so that a failed save does not lose the figures
    with flags.as_command_error():
        files = [str(path) for path in (comparison.save(sheet) if comparison.drawable else ())]
    if options.json:
        return print(json.dumps(comparison.to_dict() | {"files": files}, indent=2))
    print(f"Saved {(' and ' if len(files) < 3 else ', ').join(files)}" if files else "It made nothing to draw.")
