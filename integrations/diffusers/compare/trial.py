"""Times stock and cfgcache on one seed."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import cfgcache
from cfgcache.cli import CommandError
from cfgcache.report import Report


@dataclass
class Trial:
    stock: np.ndarray  # [frames, height, width, channels], from 0 to 1
    cfgcache: np.ndarray
    stock_seconds: float
    cfgcache_seconds: float
    report: Report

    @property
    def speedup(self) -> float:
        return self.stock_seconds / self.cfgcache_seconds

    @property
    def max_difference(self) -> float:
        """In levels of an 8-bit picture."""
        return 255 * float(np.abs(self.stock - self.cfgcache).max())

    @property
    def psnr(self) -> float | None:
        """In dB; None for identical pictures."""
        error = float(np.square(self.stock - self.cfgcache).mean(dtype=np.float64))
        return -10 * math.log10(error) if error else None


def run_trial(pipe: Any, arguments: dict[str, Any], seed: int, backend: str, rounds: int) -> Trial:
    frames, seconds = {}, {"cfgcache": math.inf, "stock": math.inf}
    for index in range(rounds):
        # cfgcache goes first, so that with one round the warm-up counts against it and not for it.
        for name in ("stock", "cfgcache") if index % 2 else ("cfgcache", "stock"):
            pipe.set_progress_bar_config(desc=f"{name:<8} {index + 1}/{rounds}")
            if name == "stock":
                frames[name], taken = _draw(pipe, arguments, seed, name)
            else:
                with cfgcache.enable(pipe, backend=backend) as handle:
                    frames[name], taken = _draw(pipe, arguments, seed, name)
            seconds[name] = min(seconds[name], taken)
    return Trial(frames["stock"], frames["cfgcache"], seconds["stock"], seconds["cfgcache"], handle.report())


def _draw(pipe: Any, arguments: dict[str, Any], seed: int, name: str) -> tuple[np.ndarray, float]:
    try:
        torch.manual_seed(seed)  # some pipelines sample their image latents without the generator
        start = time.perf_counter()
        output = pipe(**arguments, generator=torch.Generator().manual_seed(seed), output_type="np")[0]
        taken = time.perf_counter() - start  # the pictures are on the host, so the device has finished
    except (ValueError, TypeError, torch.OutOfMemoryError) as error:
        raise CommandError(f"{type(pipe).__name__} failed: {error}") from error
    frames = np.asarray(output, dtype=np.float32)
    if frames.ndim < 3 or frames.shape[-1] not in (1, 3, 4):
        raise CommandError(f"{type(pipe).__name__} does not make pictures: its output has shape {frames.shape}")
    if not np.isfinite(frames).all():
        raise CommandError(f"the {name} picture holds NaN; try a wider --dtype")
    return frames.reshape(-1, *frames.shape[-3:]), taken
