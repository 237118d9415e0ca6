"""Which of a denoiser's arguments move from step to step, by the names that diffusers gives them."""

import re
from collections.abc import Mapping
from typing import Any

LATENTS = re.compile(r"(audio_)?hidden_states|sample|x|latents|(vision|sound|action)_tokens")
TIME = re.compile(r"t|(\w+_)?(timesteps?|sigma)|timestep_(r|ratio|indices)")
RESIDUALS = re.compile(r"\w+_additional_residuals?|\w*controlnet_(\w*block_samples|hidden_states)")


def moves(name: str) -> bool:
    """Learning this from the run would take a prompt that changes at every step for such an argument."""
    return any(pattern.fullmatch(name) for pattern in (LATENTS, TIME, RESIDUALS))


def latents_of(arguments: Mapping[str, Any]) -> Any:
    """A tensor of rows, or a list with a tensor for each row."""
    return next((value for name, value in arguments.items() if LATENTS.fullmatch(name)), None)
