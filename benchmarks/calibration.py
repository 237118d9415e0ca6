"""Profiles on prompts and seeds that `calibrate` never saw: `python -m benchmarks.calibration targets` and the like."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

import cfgcache
from cfgcache.budget import Profile
from cfgcache.integrations.diffusers.layers.budget import planner
from cfgcache.integrations.tools.calibrate import search
from cfgcache.integrations.tools.schedulers import lenient, scheduler_like
from tests.fixtures.trained import MODELS, Trained, each_psnr, psnr

from .quality import silence
from .tables import header, row

STEPS = 40
PRETRAINED = "google/ddpm-cifar10-32"
COLUMNS = (
    "Computed steps",
    "Profile",
    "Its worst",
    "`profile.psnr`",
    "Default rule",
    "Fewer steps",
    "Fewer, better solver",
)


class Cifar:
    """The pretrained model with DDIM, behind the interface of `Trained`."""

    def __init__(self, images: int) -> None:
        self.pipe, self.images = diffusers.DDIMPipeline.from_pretrained(PRETRAINED), images
        self.pipe.set_progress_bar_config(disable=True)

    def calibrate(self, samples: int, steps: int, **goal: Any) -> Profile:
        return cfgcache.calibrate(self.pipe, [{}] * samples, num_inference_steps=steps, seed=1000, **goal)

    def draw(self, steps: int) -> Tensor:
        images = self.pipe(self.images, torch.Generator().manual_seed(0), num_inference_steps=steps, output_type="np")
        return torch.from_numpy(images[0]).permute(0, 3, 1, 2)


def drawn(model: Any, steps: int, **options: Any) -> Tensor:
    """The default rule's floor of computed steps is lifted, so that the costs are equal."""
    with mock.patch.object(planner, "MIN_COMPUTED_STEPS", 3), cfgcache.enable(model.pipe, **options) as handle:
        images = model.draw(steps)
    assert handle.report().spent <= handle.report().budget + 1e-6
    assert "profile" not in options or handle.report().expected_psnr
    return images


def measure(labels: list[str], model: Any, stock: Tensor, steps: int, computed: int, samples: int) -> dict[str, Tensor]:
    profile, own = model.calibrate(samples, steps, budget=computed / steps), model.pipe.scheduler
    images = {
        "profile": drawn(model, steps, profile=profile),
        "default rule": drawn(model, steps, budget=computed / steps),
        "fewer steps": model.draw(computed),
    }
    name = "DPMSolverMultistep" if isinstance(own, diffusers.UniPCMultistepScheduler) else "UniPC"
    with mock.patch.dict(vars(model.pipe), scheduler=lenient(scheduler_like(own, name))):
        images[name] = model.draw(computed)
    ours, *baselines = (each_psnr(each, stock) for each in images.values())
    figures = [
        f"{value:.1f}" for value in (ours.mean(), ours.min(), profile.psnr, *(each.mean() for each in baselines))
    ]
    row(*labels, f"{computed} of {steps}" + " (the rule)" * (not profile.entries[0].weights), *figures)
    return images


def pretrained(options: argparse.Namespace) -> None:
    header(*COLUMNS)
    model = Cifar(options.images)
    stock = model.draw(STEPS)
    for computed in (13, 8):
        images = measure([], model, stock, STEPS, computed, options.samples)
    if options.plot:
        rows = {f"stock, {STEPS} steps": stock}
        rows |= {f"{name}, {computed} steps: {psnr(each, stock):.1f} dB": each for name, each in images.items()}
        plot(rows, options.plot)


def plot(rows: dict[str, Tensor], path: Path, count: int = 4, tile: int = 96, margin: int = 210) -> None:
    """The first few images of each method, and their difference from stock's."""
    sheet = Image.new("RGB", (margin + 2 * count * (tile + 4) + 8, len(rows) * (tile + 4)), "white")
    draw, stock, font = ImageDraw.Draw(sheet), next(iter(rows.values()))[:count], ImageFont.load_default(14)
    for place, (label, images) in enumerate(rows.items()):
        top = place * (tile + 4)
        draw.text((4, top + tile // 2), label, "black", font, "lm")
        for column, image in enumerate([*images[:count], *(10 * (images[:count] - stock).abs() if place else ())]):
            pixels = Image.fromarray((image.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy())
            left = margin + column * (tile + 4) + 8 * (column >= count)
            sheet.paste(pixels.resize((tile, tile), Image.Resampling.NEAREST), (left, top))
    draw.text((margin + count * (tile + 4) + 8, tile - 4), "difference from stock, x10", "black", font, "ls")
    sheet.save(path, optimize=True)


def targets(options: argparse.Namespace) -> None:
    header("Model", *COLUMNS)
    for name in options.models:
        model = Trained(name, options.images)
        for steps, counts in {STEPS: (20, 13, 10, 8), 8: (6,) * (name == "flow")}.items():
            stock = model.draw(steps)
            for computed in counts:
                measure([MODELS[name]], model, stock, steps, computed, options.samples)


def samplers(options: argparse.Namespace) -> None:
    header("Model", "Scheduler", *COLUMNS)
    for name, scheduler in (("flow", "Euler ancestral"), ("epsilon", "DPM++ SDE"), ("epsilon", "UniPC")):
        model = Trained(name, options.images)
        with model.using(scheduler):
            measure([MODELS[name], scheduler], model, model.draw(STEPS), STEPS, 20, options.samples)


def best_fit(model: Trained, samples: int, budget: float) -> Profile:
    """Even if the default rule beats it."""
    with mock.patch.object(search.Search, "_beside_baselines", lambda self, fitted, budget: fitted):
        return model.calibrate(samples, STEPS, budget=budget)


def levels(options: argparse.Namespace) -> None:
    """The demo's profile for one shift of the noise levels, made to serve others."""
    header("Computed steps", "Shift", "Distance", "Profile", "Default rule")
    model = Trained("flow", options.images)
    for computed in (20, 10):
        model.pipe.scheduler.set_shift(2.0)
        (entry,) = best_fit(model, 16, computed / STEPS).entries
        profile, fitted = Profile((replace(entry, tolerance=1),)), entry.fitted_for
        for shift in (2.0, 1.99, 2.01, 1.97, 2.03, 1.92, 2.08):
            model.pipe.scheduler.set_shift(shift)
            stock = model.draw(STEPS)
            distance = fitted.distance(replace(fitted, levels=tuple(model.pipe.scheduler.sigmas[:STEPS].tolist())))
            ours, rule = drawn(model, STEPS, profile=profile), drawn(model, STEPS, budget=computed / STEPS)
            row(computed, shift, f"{distance:.4f}", f"{psnr(ours, stock):.1f}", f"{psnr(rule, stock):.1f}")


def main() -> None:
    tables = {table.__name__: table for table in (pretrained, targets, samplers, levels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--samples", type=int, default=32, help="to calibrate on")
    parser.add_argument("--images", type=int, default=32, help="to test on")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="for `pretrained`")
    options = parser.parse_args()

    silence()
    tables[options.table](options)


if __name__ == "__main__":
    main()
