"""What a model in the denoising loop is, and what its arguments mean."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from torch import nn

from ...common import modules
from ..passes.batching import Arguments
from .family import Family

# diffusers' usual names. Learning these from the run would mistake a prompt that changes at every step for one.
LATENTS = re.compile(r"(audio_)?hidden_states|sample|x|latents|(vision|sound|action)_tokens")
TIME = re.compile(r"t|(\w+_)?(timesteps?|sigma)|timestep_(r|ratio|indices)")
RESIDUALS = re.compile(r"\w+_additional_residuals?|\w*controlnet_(\w*block_samples|hidden_states)")


@functools.lru_cache
def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Returns the names of a method's parameters, without `self`."""
    return list(inspect.signature(function).parameters)[1:]


@functools.lru_cache
def _is_usually_moving(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (LATENTS, TIME, RESIDUALS))


class DenoiserSpec:
    """Describes one model of a pipeline.

    `module` is the pipeline's component `name`, and `model` is what `torch.compile` or peft has wrapped in it.
    """

    def __init__(self, name: str, module: nn.Module, family: Family | None) -> None:
        self.name = name
        self.module = module
        self.model = modules.unwrapped(module)
        self.family = family
        self.parameters = parameter_names(type(self.model).forward)
        self.latents = family.latents if family else next(filter(LATENTS.fullmatch, self.parameters), "")
        self.time = family.time if family else next(filter(TIME.fullmatch, self.parameters), "")
        self.is_denoiser = bool(family) or "unet" in name or "transformer" in name
        self.is_users = bool(family and family.registered)  # its modules are taken on trust, and its stages checked
        self.is_controlnet = "controlnet" in name

    def moves(self, name: str) -> bool:
        """Returns whether this argument changes from step to step."""
        return name in (self.latents, self.time) or _is_usually_moving(name)

    def odd_rows(self, arguments: Arguments, rows: slice) -> Arguments:
        return self.family.take_rows(arguments, rows) if self.family else {}
