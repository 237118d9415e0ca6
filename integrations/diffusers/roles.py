"""Which of a denoiser's arguments move from step to step, by its family or by the names usual in diffusers."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from .families import FAMILIES

LATENTS = re.compile(r"(audio_)?hidden_states|sample|x|latents|(vision|sound|action)_tokens")
TIME = re.compile(r"t|(\w+_)?(timesteps?|sigma)|timestep_(r|ratio|indices)")
RESIDUALS = re.compile(r"\w+_additional_residuals?|\w*controlnet_(\w*block_samples|hidden_states)")


def moves(model: nn.Module, name: str) -> bool:
    """Learning this from the run would take a prompt that changes at every step for such an argument."""
    family = FAMILIES.get(type(model))
    if family and name in (family.latents, family.time):
        return True
    return any(pattern.fullmatch(name) for pattern in (LATENTS, TIME, RESIDUALS))


def latents_of(model: nn.Module, arguments: Mapping[str, Any]) -> Any:
    """A tensor of rows, or a list with a tensor for each row."""
    if family := FAMILIES.get(type(model)):
        return arguments.get(family.latents)
    return next((value for name, value in arguments.items() if LATENTS.fullmatch(name)), None)
