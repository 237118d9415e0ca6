"""Builds another of diffusers' schedulers on a model's own noise schedule."""

import inspect
from contextlib import suppress
from functools import partial
from typing import Any

import diffusers

from cfgcache.patching import unpatched

from ..diffusers.layers.budget.sampler import is_flow, own_config
from ..diffusers.model.spec import parameter_names
from .samplers import SAMPLERS, SIGMAS, TRAILING, Sampler, find_sampler

SOLVERS = {"UniPC": "UniPCMultistepScheduler", "DPM++": "DPMSolverMultistepScheduler"}


def scheduler_like(own: Any, name: str) -> Any:
    """Returns the scheduler that `find_sampler` knows by this name, for the model whose scheduler is `own`."""
    kind, settings = recipe(own, find_sampler(name))
    return kind.from_config(own.config, **settings)


def recipe(own: Any, sampler: Sampler) -> tuple[Any, dict[str, Any]]:
    """Returns the class, and what to pass to its `from_config` beside `own.config`. A refusal says what would suit."""
    try:
        return _recipe(own, sampler)
    except ValueError as error:
        suitable = []
        for names, kind, settings in SAMPLERS:
            with suppress(ValueError):
                _recipe(own, Sampler(names[0], f"{kind}Scheduler", settings))
                suitable.append(names[0])
        raise ValueError(f"{error}; try {', '.join(suitable)}" if suitable else str(error)) from None


def _recipe(own: Any, sampler: Sampler) -> tuple[Any, dict[str, Any]]:
    config = own_config(own)
    flows = is_flow(own, config)
    kind = getattr(diffusers, sampler.flow_kind if flows else sampler.kind)
    takes = inspect.signature(kind.__init__).parameters
    settings = dict(sampler.settings)
    if sampler.schedule:
        wanted = SIGMAS.get(sampler.schedule)
        settings |= {name: name == wanted for name in SIGMAS.values() if name == wanted or own.config.get(name)}
    if sampler.schedule in TRAILING and not flows:  # a flow model starts from pure noise as it is
        settings["timestep_spacing"] = "trailing"
    if "clip_sample" in takes and "clip_sample" not in own.config:  # DDIM would clip latents as if they were pixels
        settings["clip_sample"] = False

    if not flows:
        if ("beta_schedule" in takes) != ("beta_schedule" in config):
            raise ValueError(f"{sampler.name} cannot follow the noise schedule of {type(own).__name__}")
        return kind, settings

    shift = config.get("flow_shift" if config.get("use_flow_sigmas") else "shift", 1.0)
    cannot_shift = config.get("use_dynamic_shifting") and "use_dynamic_shifting" not in takes
    if cannot_shift or not {"use_flow_sigmas", "shift"} & set(takes):
        raise ValueError(f"{sampler.name} cannot follow the noise schedule of this flow model")
    if "use_flow_sigmas" in takes:
        settings |= {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": shift}
    else:
        settings["shift"] = shift
    for schedule, name in SIGMAS.items():
        # A multistep solver would space a diffusion model's noise levels, and not this model's.
        can_space = name in takes and ("shift" in takes or (type(own) is kind and config.get(name)))
        if settings.get(name, config.get(name)) and not can_space:
            raise ValueError(f"{sampler.name} has no {schedule} schedule for a flow model")
    return kind, settings


def lenient(scheduler: Any) -> Any:
    """Some pipelines hand `eta` or `generator` to any scheduler's `step`. This one then ignores what it lacks."""
    scheduler.step = partial(_lenient_step, scheduler)  # unlike a closure, it follows a deep copy
    return scheduler


def _lenient_step(scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    step = unpatched(type(scheduler).step)
    return step(scheduler, *args, **{name: kwargs[name] for name in kwargs if name in parameter_names(step)})
