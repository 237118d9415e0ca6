"""Times stock, cfgcache and each budget on one seed."""

import math
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import cfgcache
from cfgcache.cli import CommandError
from cfgcache.report import Report


@dataclass(eq=False)
class Take:
    """One way to draw the image."""

    name: str
    arguments: dict[str, Any]
    options: dict[str, Any] | None = None  # for `enable`; None is stock
    frames: np.ndarray = field(init=False)  # [frames, height, width, channels], from 0 to 1
    report: Report = field(init=False)
    seconds: float = math.inf  # of the fastest round


@dataclass
class Trial:
    stock: Take
    exact: Take
    budgets: list[tuple[Take, Take]]  # each with the shorter stock run of equal cost

    def speedup(self, take: Take) -> float:
        return self.stock.seconds / take.seconds

    def max_difference(self, take: Take) -> float:
        """In levels of an 8-bit image."""
        return 255 * float(np.abs(self.stock.frames - take.frames).max())

    def psnr(self, take: Take) -> float | None:
        """In dB; None for identical images."""
        error = float(np.square(self.stock.frames - take.frames).mean(dtype=np.float64))
        return -10 * math.log10(error) if error else None

    def decibels(self, take: Take) -> str:
        return "identical" if (psnr := self.psnr(take)) is None else f"{psnr:.1f} dB"


def run_trial(
    pipe: Any, arguments: dict[str, Any], options: dict[str, Any], budgets: list[float], seed: int, rounds: int
) -> Trial:
    def run(takes: list[Take], index: int) -> None:
        for take in takes:
            pipe.set_progress_bar_config(desc=f"{take.name:<12} {index + 1}/{rounds}")
            _draw(pipe, take, seed)

    budgeted = [Take(f"budget {budget:g}", arguments, options | {"budget": budget}) for budget in budgets]
    exact, stock = Take("cfgcache", arguments, options), Take("stock", arguments)
    # cfgcache goes first, so that with one round the warm-up counts against it and not for it.
    takes = [*budgeted, exact, stock]
    run(takes, 0)
    counts = [max(1, round(take.report.spent * arguments["num_inference_steps"])) for take in budgeted]
    shorter = [Take(f"{count} steps", arguments | {"num_inference_steps": count}) for count in counts]
    run(shorter, 0)
    for index in range(1, rounds):
        run([*takes, *shorter][:: -1 if index % 2 else 1], index)
    return Trial(stock, exact, list(zip(budgeted, shorter, strict=True)))


def _draw(pipe: Any, take: Take, seed: int) -> None:
    try:
        with nullcontext() if take.options is None else cfgcache.enable(pipe, **take.options) as handle:
            torch.manual_seed(seed)  # some pipelines sample their image latents without the generator
            start = time.perf_counter()
            output = pipe(**take.arguments, generator=torch.Generator().manual_seed(seed), output_type="np")[0]
            taken = time.perf_counter() - start  # the images are on the host, so the device has finished
    except (ValueError, TypeError, torch.OutOfMemoryError) as error:
        raise CommandError(f"{type(pipe).__name__} failed: {error}") from error
    frames = np.asarray(output, dtype=np.float32)
    if frames.ndim < 3 or frames.shape[-1] not in (1, 3, 4):
        raise CommandError(f"{type(pipe).__name__} does not make images: its output has shape {frames.shape}")
    if not np.isfinite(frames).all():
        raise CommandError(f"the {take.name} image holds NaN; try a wider --dtype")
    take.frames, take.seconds = frames.reshape(-1, *frames.shape[-3:]), min(take.seconds, taken)
    if handle:
        take.report = handle.report()
