"""Reads what a profile is fitted for from a pipeline and its call. No prompt and no path is part of it."""

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from diffusers import SchedulerMixin
from torch import Tensor, nn

from cfgcache.budget import Loop, Profile
from cfgcache.budget.entry import GUIDANCE_RATIOS, MAX_TOLERANCE, Setting

from ....common.modules import library_class
from ...families import specs_of
from ...passes.batching import Arguments
from ...scope.signature import call_defaults
from .sampler import Sampler, own_config

SCALES = re.compile(r"eta|\w*(guidance|cfg)\w*|\w*(pag|stg|modality)\w*_scale")
SIDE_PARTS = re.compile(r"audio_scheduler|\w+_guider|guider_\w+")
# A quantiser's config is an object until it has been saved.
UNRECORDED = re.compile(r"_.*|quantization_config|.*(name_or|_)path")


def denoisers(pipe: Any) -> tuple[str, ...]:
    """Returns the names of their classes."""
    return tuple(sorted({_class_name(model) for model in _models(pipe).values()}))


def named_arguments(pipe: Any, args: tuple[Any, ...] | None, keywords: Arguments) -> Arguments:
    """Returns the call's arguments with the pipeline's defaults, of which a loop by hand, with no `args`, has none."""
    if args is None:
        return keywords
    return call_defaults(pipe) | dict(zip(inspect.signature(pipe.__call__).parameters, args, strict=False)) | keywords


def read_setting(pipe: Any, arguments: Arguments, sampler: Sampler, branches: float, sample: Tensor) -> Setting:
    models = _models(pipe)
    scales = {name: _plain(value) for name, value in arguments.items() if SCALES.fullmatch(name)}
    call = {
        "the pipeline": _class_name(pipe),
        "the scheduler": _class_name(sampler.scheduler),
        "the dtype": ", ".join(sorted({_dtype(model, sample.device) for model in models.values()})),
        "the number of branches": round(branches),
        **{name: value for name, value in scales.items() if value and _is_numeric(value)},
    }
    parts = models | {"scheduler": sampler.scheduler}
    parts |= {name: part for name, part in vars(pipe).items() if SIDE_PARTS.fullmatch(name) and part is not None}
    if (guider := getattr(pipe, "guider", None)) is not None:
        call["the guider"] = _class_name(guider)
        parts["guider"] = guider
    configs = {name: _config(part) for name, part in parts.items()}
    levels = tuple(round(step.noise_level, 6) for step in sampler.loop.steps)
    adapters = max((len(getattr(model, "peft_config", ())) for model in models.values()), default=0)
    return Setting(denoisers(pipe), call, configs, sampler.loop.noisy, levels, tuple(sample.shape[1:]), adapters)


def inherited_settings(profile: Profile, sampler: Sampler) -> dict[str, Any]:
    """Returns the settings that the scheduler holds but never reads, as far as the profile's entry for it has them too.

    Only an older profile records these. It was fitted as if they were read, so its weights hold only on that reading.
    """
    own = own_config(sampler.scheduler)
    unread = {key: _plain(value) for key, value in sampler.scheduler.config.items() if key not in own}
    for fitted in _older_settings(profile, sampler):
        recorded = {key: value for key, value in fitted.configs.get("scheduler", {}).items() if key in unread}
        if recorded and recorded.items() <= unread.items():
            return recorded
    return {}


def as_fitted(profile: Profile, sampler: Sampler, setting: Setting) -> Loop:
    """Returns the loop as the profile's entry saw it. Before version 4, a scheduler was judged by its name."""
    for fitted in _older_settings(profile, sampler):
        if fitted.noisy and not fitted.difference(replace(setting, noisy=True), MAX_TOLERANCE, GUIDANCE_RATIOS):
            return replace(sampler.loop, noisy=True)  # which it was for any `eta`, even one that does nothing
        if fitted.call["the scheduler"] == "HeliosScheduler":  # whose UniPC mode was taken for Euler's method
            return replace(sampler.loop, response=None)
    return sampler.loop


def _older_settings(profile: Profile, sampler: Sampler) -> list[Setting]:
    """Returns those of the entries from before version 4 that have this scheduler's class and count of steps."""
    older = (entry.fitted_for for entry in profile.entries if not entry.weights_digest)
    shape = _class_name(sampler.scheduler), len(sampler.loop.steps)
    return [fitted for fitted in older if (fitted.call.get("the scheduler"), len(fitted.levels)) == shape]


def _models(pipe: Any) -> dict[str, nn.Module]:
    return {spec.name: spec.model for spec in specs_of(pipe) if spec.time and not spec.is_controlnet}


def _class_name(part: Any) -> str:
    return (library_class(type(part), "diffusers") or type(part)).__name__


def _dtype(model: Any, device: torch.device) -> str:
    """Returns that of its arithmetic, since weights fitted in a wide one may amplify the rounding of a narrow one."""
    is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return str(torch.get_autocast_dtype(device.type) if is_cast else getattr(model, "dtype", "")).removeprefix("torch.")


def _config(part: Any) -> dict[str, Any]:
    config = own_config(part) if isinstance(part, SchedulerMixin) else getattr(part, "config", None)
    items = config.items() if isinstance(config, Mapping) else ()
    return {key: _plain(value) for key, value in sorted(items) if not UNRECORDED.fullmatch(key)}


def _plain(value: Any) -> Any:
    """Returns the value as it comes back from a profile's file."""

    def convert(other: Any) -> Any:
        return other.tolist() if isinstance(other, (np.ndarray, np.generic, Tensor)) else type(other).__name__

    return json.loads(json.dumps(value, default=convert, skipkeys=True), parse_constant=str)


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, (int, float))
