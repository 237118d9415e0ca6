"""The supported model families: every `Family` in this folder's modules, and those that users register."""

import functools
import importlib
import pkgutil
from typing import Any

from torch import nn

from ...common.modules import unwrapped
from ..model.family import Family
from ..model.spec import DenoiserSpec

REGISTERED: dict[type, Family] = {}


@functools.cache
def built_in() -> dict[str, Family]:
    found = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {each.model: each for module in found for each in vars(module).values() if isinstance(each, Family)}


def family_of(kind: type) -> Family | None:
    is_diffusers = kind.__module__.startswith("diffusers.models.")
    return REGISTERED.get(kind) or (built_in().get(kind.__name__) if is_diffusers else None)


def specs_of(pipe: Any) -> list[DenoiserSpec]:
    """Returns a spec for each of the pipeline's models, denoiser or not."""
    parts = [(name, part) for name, part in vars(pipe).items() if isinstance(part, nn.Module)]
    return [DenoiserSpec(name, part, family_of(type(unwrapped(part)))) for name, part in parts]
