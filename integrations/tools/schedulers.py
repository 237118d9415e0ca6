"""Another of diffusers' schedulers, on a model's own noise schedule."""

import inspect
from functools import partial
from typing import Any

from cfgcache.patching import unpatched

from ..diffusers.layers.budget.sampler import is_flow, own_config
from ..diffusers.model.spec import parameter_names

SOLVERS = {"UniPC": "UniPCMultistepScheduler", "DPM++": "DPMSolverMultistepScheduler"}


def scheduler_like(own: Any, name: str) -> Any:
    """`name` is a class in any letter case, with or without "Scheduler", or only one class's start, as "unipc"."""
    import diffusers

    wanted = SOLVERS.get(name.upper(), name).lower().removesuffix("scheduler")
    names = {each.lower().removesuffix("scheduler"): each for each in dir(diffusers) if each.endswith("Scheduler")}
    found = [names[wanted]] if wanted in names else [each for key, each in names.items() if key.startswith(wanted)]
    if len(found) != 1:
        raise ValueError(f"{name!r} is not one of diffusers' schedulers" + f"; try {', '.join(found)}" * bool(found))
    kind, settings = getattr(diffusers, found[0]), {}
    takes = inspect.signature(kind.__init__).parameters
    config = own_config(own)
    flows, shift = is_flow(own, config), config.get("flow_shift" if config.get("use_flow_sigmas") else "shift", 1.0)
    if flows and "use_flow_sigmas" in takes:
        settings = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": shift}
    elif flows and "shift" in takes:
        settings = {"shift": shift}
    elif flows or ("beta_schedule" in takes) != ("beta_schedule" in config):
        raise ValueError(f"{kind.__name__} cannot follow the noise schedule of {type(own).__name__}")
    return kind.from_config(own.config, **settings)


def lenient(scheduler: Any) -> Any:
    """Some pipelines hand `eta` or `generator` to any scheduler's `step`. This one then ignores what it lacks."""
    scheduler.step = partial(_lenient_step, scheduler)  # unlike a closure, it follows a deep copy
    return scheduler


def _lenient_step(scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    step = unpatched(type(scheduler).step)
    return step(scheduler, *args, **{name: kwargs[name] for name in kwargs if name in parameter_names(step)})
