"""Steps a copy of a scheduler on a fake model, once for each schedule."""

import copy
import threading
from collections import deque
from typing import Any

import cachetools
import numpy as np
import torch
from diffusers import SchedulerMixin
from torch import Tensor

from cfgcache.budget import Loop
from cfgcache.budget.probe import FakeModel, Unreadable, probe
from cfgcache.patching import unpatched

from ....common.trees import leaves, map_tensors
from ...passes.batching import Arguments

STEP_INPUTS = "model_output", "timestep", "sample", "generator", "return_dict"
# A step does the same without these: its own noise, and one timestep for all tokens.
DISPENSABLE = "variance_noise", "per_token_timesteps"
# Clipping seldom acts, and a learnt variance scales only the noise, so a budget allows them and the copy goes without.
LINEAR = {"clip_sample": False, "thresholding": False, "variance_type": "fixed_small"}
PLAIN = int, float, str, type(None), np.generic, torch.dtype, torch.device
COPYABLE = *PLAIN, Tensor, np.ndarray, set, deque, SchedulerMixin


def step_settings(arguments: Arguments) -> dict[str, Any]:
    """Returns the plain values that `step` is given beside its inputs, such as `eta`."""
    return {name: x for name, x in arguments.items() if name not in STEP_INPUTS and isinstance(x, (int, float, str))}


def probe_scheduler(scheduler: Any, start: int, form: Loop, arguments: Arguments, is_diffusers_own: bool) -> Loop:
    """Returns `form` with what a dry run from that timestep shows. `arguments` are those of the first `step`."""
    settings = step_settings(arguments)
    for name, value in arguments.items():
        if value is not None and name not in (*STEP_INPUTS, *DISPENSABLE, *settings):
            raise Unreadable(f"takes {name} in its step, which a dry run cannot supply")
    settings |= {name: value for name, value in (("generator", None), ("return_dict", False)) if name in arguments}
    if not is_diffusers_own:
        _check_copyable(scheduler)
    return probe_once(scheduler, start, form, settings, is_diffusers_own)


def _check_copyable(scheduler: Any) -> None:
    """Refuses one that holds an object which its copy would share, since a dry run might change that."""
    for name, value in vars(scheduler).items():
        is_set_aside = value is scheduler.config or callable(getattr(type(scheduler), name, None))
        if not is_set_aside and not all(isinstance(leaf, COPYABLE) for leaf in leaves(value)):
            raise Unreadable(f"keeps an object in {name}, which a dry run cannot copy")


def _key(scheduler: Any, start: int, form: Loop, settings: dict[str, Any], is_diffusers_own: bool) -> Any:
    """Another library's scheduler may keep its settings in attributes, and not in its config."""
    attributes = [] if is_diffusers_own else list(step_settings(vars(scheduler)).items())
    described = repr([scheduler.config, settings, attributes, getattr(scheduler, "solver_p", None)])
    return type(scheduler), described, len(scheduler.timesteps), start, form


@cachetools.cached(cachetools.LRUCache(16), _key, threading.Lock())
def probe_once(scheduler: Any, start: int, form: Loop, settings: dict[str, Any], is_diffusers_own: bool) -> Loop:
    """Does the same, or returns what an equal scheduler showed."""

    def run(model: FakeModel) -> Tensor:
        solver = _copy(scheduler, model)
        take_step = unpatched(type(solver).step)
        sample = model.latents
        for step, timestep in zip(form.steps, solver.timesteps[start:], strict=False):
            given = solver.scale_model_input(sample, timestep) if hasattr(solver, "scale_model_input") else sample
            sample = take_step(solver, model(given, step.noise_level), timestep, sample, **settings)[0]
        return sample

    return probe(run, form, shape=(1, 1, 1), is_linear=is_diffusers_own)


def _copy(scheduler: Any, model: FakeModel) -> Any:
    """Returns a copy on the host. If it is under way, the latents and outputs that it holds count as 0."""

    def on_host(tensor: Tensor) -> Tensor:
        return torch.zeros_like(model.latents) if tensor.ndim > 2 else tensor.detach().to("cpu", copy=True)

    solver = copy.copy(scheduler)
    for name, value in vars(scheduler).items():
        if isinstance(value, SchedulerMixin):
            vars(solver)[name] = _copy(value, model)
        elif callable(getattr(type(scheduler), name, None)):  # a patch, which is bound to the original
            del vars(solver)[name]
        elif isinstance(value, Tensor) or type(value) in (list, tuple, dict):
            vars(solver)[name] = map_tensors(on_host, value)
        elif isinstance(value, (set, deque, np.ndarray)):
            vars(solver)[name] = copy.copy(value)
    if linear := {name: value for name, value in LINEAR.items() if scheduler.config.get(name)}:
        solver.register_to_config(**linear)
    if hasattr(solver, "noise_sampler"):  # a Brownian tree is slow to build
        solver.noise_sampler = model.noise
    return solver
