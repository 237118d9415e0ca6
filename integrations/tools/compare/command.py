"""Run stock and cfgcache on one seed, show the images or texts side by side, and print what each cost."""

import argparse
import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from cfgcache.attention.dispatch import BACKENDS
from cfgcache.cli import CommandError, pick_device, table
from cfgcache.context import PREDICTIONS, Options
from cfgcache.report import FallbackWarning

from ..demo import SIZE, WORDS, unknown_words
from . import language
from .loading import call_arguments, load_pipeline
from .sheet import draw_sheet
from .trial import Take, Trial, run_trial

DEMO_NOTE = "The demo model is tiny, and its speed-up is not a real model's. Measure yours with --model."
HALF_NOTE = "In half precision any change of rounding grows over the steps. --dtype float32 shows what is left."


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt")
    add("--model", metavar="HUB_ID_OR_FOLDER", help="a pipeline or a language model (default: the bundled demo)")
    add("--negative-prompt", metavar="TEXT")
    add("--image", action="append", default=[], type=Path, metavar="FILE", help="an input image; may be repeated")
    add("--size", type=_size, metavar="WxH", help="as 1024x768, or one number for a square")
    add("--frames", type=_positive, help="for video pipelines")
    add("--steps", "--tokens", type=_positive, help="denoising steps, or a language model's new tokens")
    add("--scale", type=float, help="the guidance scale")
    add("--seed", type=int, default=0)
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: half for a --model on CUDA, else float32")
    add("--device", help="default: the accelerator, if there is one")
    add("--backend", choices=BACKENDS, default="auto", help="the attention backend")
    add("--kv-bits", type=int, choices=[8, 4], help="quantise the cached keys and values")
    add("--budget", nargs="+", type=_budget, default=[], metavar="SHARE", help="also try these, beside fewer steps")
    add("--predict", choices=PREDICTIONS, default="all", help="what a budget predicts (default: all)")
    add("--rounds", type=_positive, default=2, help="runs of each; the fastest counts (default: 2)")
    add("--out", type=Path, metavar="FILE", help="the sheet (default: compare.png)")
    add("--json", action="store_true", help="print JSON in place of the table")


def run(options: argparse.Namespace) -> None:
    for text in (options.prompt, options.negative_prompt or ""):
        if any("\ud800" <= character <= "\udfff" for character in text):  # how Python keeps undecodable bytes
            raise CommandError(f"the prompt {text!a} is not valid text in this terminal's encoding")
    sheet = options.out or Path("compare.png")
    _check_output(sheet)
    if options.model is None:
        _check_demo(options)
    images = [_open_image(path) for path in options.image]
    device = pick_device(options.device)
    dtype = getattr(torch, options.dtype) if options.dtype else _default_dtype(options.model, device)
    settings = {"backend": options.backend, "predict": options.predict, "kv_bits": options.kv_bits}

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cfgcache is ", FallbackWarning)  # the reports give these reasons
        if options.model is not None and language.is_language_model(options.model):
            return language.run(options, device, dtype, settings)
        pipe = load_pipeline(options.model, bool(images), device, dtype)
        arguments = call_arguments(pipe, options, images)
        trial = run_trial(pipe, arguments, settings, options.budget, options.seed, options.rounds)
    try:
        draw_sheet(options.prompt, trial).save(sheet)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot write {sheet}: {error}") from error

    notes = [DEMO_NOTE] * (options.model is None) + [HALF_NOTE] * (
        dtype.itemsize < 4 and trial.exact.report.exact and trial.max_difference(trial.exact) > 0
    )
    print(json.dumps(_summary(trial, sheet, notes), indent=2) if options.json else _table(trial, sheet, notes))


def _summary(trial: Trial, sheet: Path, notes: list[str]) -> dict[str, Any]:
    def scores(take: Take) -> dict[str, Any]:
        return {"speedup": trial.speedup(take), "max_difference": trial.max_difference(take), "psnr": trial.psnr(take)}

    budgets = [
        {
            "budget": take.report.budget,
            "spent": take.report.spent,
            "seconds": take.seconds,
            **scores(take),
            "report": dataclasses.asdict(take.report),
            "fewer_steps": {"steps": fewer.arguments["num_inference_steps"], "seconds": fewer.seconds, **scores(fewer)},
        }
        for take, fewer in trial.budgets
    ]
    return {
        "stock_seconds": trial.stock.seconds,
        "cfgcache_seconds": trial.exact.seconds,
        **scores(trial.exact),
        "report": dataclasses.asdict(trial.exact.report),
        "budgets": budgets,
        "sheet": str(sheet),
        "notes": notes,
    }


def _table(trial: Trial, sheet: Path, notes: list[str]) -> str:
    exact = trial.exact
    rows = {
        "stock": f"{trial.stock.seconds:.2f} s",
        "cfgcache": f"{exact.seconds:.2f} s",
        "speed-up": f"{trial.speedup(exact):.2f}x",
        "difference": f"at most {trial.max_difference(exact):.2g} of 255 (PSNR: {trial.decibels(exact)})",
        "sheet": str(sheet),
    }
    blocks = [table(rows), str(exact.report)]
    for pair in trial.budgets:
        report = pair[0].report
        lines = [
            f"{take.name:<18}{take.seconds:.2f} s, {trial.speedup(take):.2f}x, PSNR: {trial.decibels(take)}"
            for take in pair
        ]
        passes = f"spent {report.spent:.3g}: {report.passes} passes run, {report.passes_predicted} predicted"
        passes += f", {report.passes_shrunk} on the conditional branch alone" * bool(report.passes_shrunk)
        details = [passes, *(reason for reason in report.fallbacks if reason not in exact.report.fallbacks)]
        blocks.append("\n".join([lines[0], *(" " * 18 + detail for detail in details), lines[1]]))
    return "\n\n".join([*blocks, *notes])


def _budget(text: str) -> float:
    try:
        return Options(budget=float(text)).budget
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1, got {text!r}") from None


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _size(text: str) -> tuple[int, int]:
    width, cross, height = text.lower().partition("x")
    return _positive(width), _positive(height if cross else width)


def _check_output(path: Path) -> None:
    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE or path.is_dir():
        raise CommandError(f"--out must name an image file, such as sheet.png, got {path}")
    if not path.parent.is_dir():
        raise CommandError(f"cannot write {path}: there is no folder {path.parent}")


def _check_demo(options: argparse.Namespace) -> None:
    if unknown := unknown_words(f"{options.prompt} {options.negative_prompt or ''}"):
        vocabulary = "; ".join(f"{name}: {', '.join(words)}" for name, words in WORDS.items())
        raise CommandError(f"the demo model does not know {', '.join(map(repr, unknown))}. It knows {vocabulary}")
    if options.image or options.frames or options.size not in (None, (SIZE, SIZE)):
        raise CommandError(f"the demo model only draws {SIZE}x{SIZE} images from text; name another with --model")


def _open_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                upright = upright.convert("I").point(lambda level: level / 257)
            upright = upright.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise CommandError(f"cannot read the image {path}: {error}") from error
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _default_dtype(model: str | None, device: torch.device) -> torch.dtype:
    if model is None or device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
