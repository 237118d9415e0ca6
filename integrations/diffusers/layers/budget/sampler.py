"""Reads a denoising loop from its scheduler, as the first step is taken.

The scheduler's attributes give the noise levels. A dry run gives the rest, and shows that those were read rightly.
"""

import functools
import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cfgcache.budget import Loop
from cfgcache.budget.probe import LEVEL_ROUNDING, Unreadable, falling_steps, without_rises
from cfgcache.budget.schedule import FLOW, MAX_PLANNED_STEPS, PREDICTIONS

from ....common.fallback import Unsupported
from ....common.modules import library_class
from ...passes.batching import Arguments
from ...passes.branches import position_in
from .dry_run import probe_scheduler, step_settings

OFF_SCHEDULE = "the loop does not follow the scheduler's timesteps"
# KDPM2's midpoint may lie this far below the next timestep, which is rounded to a whole one under Karras's sigmas.
TIMESTEP_ROUNDING = 0.501

Config = Mapping[str, Any]

# What a dry run cannot tell, by the starts of diffusers' class names.
NOISY_WITH_HISTORY = "CogVideoXDPM"  # its pipeline keeps its last estimate, so a copy cannot step alone
OWN_SCALING = "EDM", "MiniMax"  # their outputs mean none of the usual predictions
UNLISTED_MIDPOINTS = "KDPM2", "DPMSolverSDE"  # their sigmas leave out levels that their timesteps have


class Sampler:
    """One loop of a scheduler. `loop` describes it, and `times[start]` is its first timestep."""

    def __init__(
        self, pipe: Any, scheduler: Any, arguments: Arguments, denoising_end: Any, config: Config | None = None
    ) -> None:
        """`arguments` are those of the first call of `step`. A `config` is read in place of the scheduler's own."""
        self.scheduler = scheduler
        self.timesteps = scheduler.timesteps  # its own tensor, which a new loop replaces
        self.times = torch.as_tensor(scheduler.timesteps).tolist()
        self._settings = step_settings(arguments)
        self.start, count = _extent(pipe, scheduler, self.times, arguments["timestep"])
        if isinstance(denoising_end, float) and 0 < denoising_end < 1:
            cutoff = round(scheduler.config.num_train_timesteps * (1 - denoising_end))
            count = min(count, max(1, sum(time >= cutoff for time in self.times[self.start :])))
        if count > MAX_PLANNED_STEPS:
            raise Unsupported(f"the loop has {count:,} steps, and at most {MAX_PLANNED_STEPS:,} can be planned")
        try:
            self.loop = self._read(count, config or own_config(scheduler), arguments)
        except Unreadable as error:
            raise Unsupported(f"{type(scheduler).__name__} {error}") from None

    def check_step(self, index: int, scheduler: Any, arguments: Arguments) -> None:
        """Raises `Unsupported` if this is not the step that was foreseen."""
        timestep = arguments["timestep"]
        position = position_in(self.timesteps, timestep)
        time = timestep if position is None else self.times[position]
        if scheduler is not self.scheduler or not _is_close(self.times[self.start + index], time):
            raise Unsupported(OFF_SCHEDULE)
        if step_settings(arguments) != self._settings:
            raise Unsupported("the loop gives its scheduler other settings than in the first step")

    def _read(self, count: int, config: Config, arguments: Arguments) -> Loop:
        scheduler = self.scheduler
        name = _name(self.scheduler)
        levels = _levels(scheduler, config, self.times)[self.start : self.start + count + 1]
        if len(levels) <= count:
            raise Unreadable("has fewer noise levels than timesteps")
        if name == "PNDM" and self.start and not config["skip_prk_steps"]:
            raise Unreadable("takes its Runge-Kutta steps at other noise levels than its timesteps give")
        exploding = bool(getattr(scheduler, "init_noise_sigma", 1) > 1) and not is_flow(scheduler, config)
        form = Loop(falling_steps(levels), _prediction(scheduler, config), exploding=exploding)
        if name == NOISY_WITH_HISTORY:
            return replace(form, noisy=True)
        loop = probe_scheduler(scheduler, self.start, form, arguments, is_diffusers_own=bool(name))
        if loop.prediction is None and (loop.noisy or not name):
            raise Unreadable("scales its latents in a way of its own" + (", and adds noise" if loop.noisy else ""))
        return loop


def _name(scheduler: Any) -> str:
    """Returns the name of the diffusers class that it acts as, less "Scheduler", or "" if it has code of its own."""
    kind = library_class(type(scheduler), "diffusers")
    return kind.__name__.removesuffix("Scheduler") if kind else ""


def own_config(scheduler: Any) -> dict[str, Any]:
    """Returns the settings that its class takes. `from_config` also keeps another class's, which it never reads."""
    names = _setting_names(scheduler.__class__)
    return {key: value for key, value in scheduler.config.items() if key in names}


@functools.lru_cache
def _setting_names(kind: Any) -> frozenset[str]:
    constructors = (vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base))
    return frozenset(name for constructor in constructors for name in inspect.signature(constructor).parameters)


def is_flow(scheduler: Any, config: Config) -> bool:
    """Returns whether its sigmas are a flow's. Any other scheduler has the alphas of its training, or EDM's scaling."""
    return bool(config.get("use_flow_sigmas")) or not (hasattr(scheduler, "alphas_cumprod") or "sigma_data" in config)


def _prediction(scheduler: Any, config: Config) -> str | None:
    """Returns what the denoiser predicts, or None where that and the noise level do not give the clean image."""
    if _name(scheduler).startswith(OWN_SCALING) or config.get("invert_sigmas"):
        return None
    if is_flow(scheduler, config):
        return FLOW if max(scheduler.sigmas.tolist()) <= 1 else None
    prediction = config.get("prediction_type")
    if "sigma_data" in config:  # EDM's scaling is that of a v-prediction only for data of unit variance
        return prediction if config["sigma_data"] == 1 and prediction == "v_prediction" else None
    return prediction if prediction in PREDICTIONS and prediction != FLOW else None


def _is_close(time: float, timestep: Any) -> bool:
    value = timestep if isinstance(timestep, (int, float)) else torch.as_tensor(timestep).flatten()[0].item()
    return math.isclose(time, value, rel_tol=1e-5, abs_tol=1e-8)


def _extent(pipe: Any, scheduler: Any, times: list[float], timestep: Any) -> tuple[int, int]:
    """Returns the loop's first index in the scheduler's timesteps, and its length."""
    length = min(getattr(pipe, "num_timesteps", None) or len(times), len(times))
    # A repeated timestep leaves the start in doubt, so the scheduler's and the pipeline's word come first.
    for start in (getattr(scheduler, "begin_index", None), len(times) - length, *range(len(times))):
        if start is not None and start < len(times) and _is_close(times[start], timestep):
            return start, min(length, len(times) - start)
    raise Unsupported(OFF_SCHEDULE)


def _levels(scheduler: Any, config: Config, times: list[float]) -> list[float]:
    """Returns noise / (noise + signal) at each timestep, and after the last."""
    sigmas = getattr(scheduler, "sigmas", None)
    if sigmas is None or _name(scheduler).startswith(UNLISTED_MIDPOINTS):
        times = without_rises(times, TIMESTEP_ROUNDING)
        power = np.interp(times, np.arange(len(scheduler.alphas_cumprod)), scheduler.alphas_cumprod.tolist())
        power = np.append(power, max(float(getattr(scheduler, "final_alpha_cumprod", 1)), power[-1]))
        return (np.sqrt(1 - power) / (np.sqrt(1 - power) + np.sqrt(power))).tolist()
    sigmas = sigmas[: len(times) + 1].tolist()
    if not is_flow(scheduler, config) or max(sigmas) > 1:
        sigmas = [sigma / (1 + sigma) for sigma in sigmas]
    elif config.get("invert_sigmas"):
        sigmas = [1 - sigma for sigma in sigmas]
    sigmas = without_rises(sigmas, LEVEL_ROUNDING)
    last = len(times) - 1
    return [*sigmas[: last + 1], min(sigmas[last : last + 2]) if sigmas[last + 1 :] else 0.0]
