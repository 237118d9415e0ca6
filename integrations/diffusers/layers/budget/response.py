"""Measures how a multistep or second-order solver answers its outputs, by running a copy of it on unit vectors."""

import copy
import math
import threading
from typing import Any

import cachetools
import numpy as np
import torch
from torch import Tensor

from cfgcache.budget import Step
from cfgcache.budget.curve import output_mix
from cfgcache.patching import unpatched

from ....common.trees import tensors
from ...model.spec import parameter_names

SMALL = 1e-5  # so that no clipping or thresholding acts


def can_measure(scheduler: Any, steps: tuple[Step, ...]) -> bool:
    """Not one that holds the latents of earlier steps, or that steps another scheduler, which a copy would share."""
    state = [x for name, x in vars(scheduler).items() if name not in ("sample", "cur_sample")]  # these outlast a loop
    is_under_way = any(each.ndim > 1 for each in tensors(state))
    return not (is_under_way or getattr(scheduler, "solver_p", None)) and steps[0].noise_level > steps[-1].noise_level


def _key(scheduler: Any, start: int, steps: tuple[Step, ...], prediction: str) -> Any:
    return type(scheduler), repr(scheduler.config), len(scheduler.timesteps), start, steps


@cachetools.cached(cachetools.LRUCache(16), _key, threading.Lock())
@torch.autocast("cpu", enabled=False)
def measure_response(scheduler: Any, start: int, steps: tuple[Step, ...], prediction: str) -> np.ndarray:
    """A `Loop.response`, from a scheduler that has yet to take its first step."""
    solver = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        if isinstance(value, (Tensor, list, dict)) and not name.endswith("_dict"):
            vars(solver)[name] = value.cpu() if isinstance(value, Tensor) else copy.copy(value)
    units = SMALL * torch.eye(len(steps), device="cpu")[:, None, None, None, :]
    take_step = unpatched(type(solver).step)
    own_noise = {"generator": torch.Generator()} if "generator" in parameter_names(take_step) else {}  # drawn, unused
    sample, rows = torch.zeros_like(units[0]), []
    for step, timestep in zip(steps, solver.timesteps[start:], strict=False):
        given = solver.scale_model_input(sample, timestep) if hasattr(solver, "scale_model_input") else sample
        rows.append(given * _norm(prediction, step.noise_level))
        of_latents, of_velocity = output_mix(prediction, step.noise_level)
        output = of_latents * rows[-1] + of_velocity * units[step.place]
        sample = take_step(solver, output, timestep, sample, **own_noise)[0]
    # The last latents are scaled by what a steady velocity must give.
    rows.append(sample * -SMALL * sum(step.size for step in steps) / sample.sum())
    return torch.stack(rows).flatten(1).double().numpy() / SMALL


def _norm(prediction: str, level: float) -> float:
    """From a denoiser's input to `(1 - level) * clean + level * noise`."""
    return 1 if prediction == "flow_prediction" else math.hypot(level, 1 - level)
