"""Which of a denoiser's arguments move from step to step, by its family or by the names usual in diffusers."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..common.hooks import tensors
from .families import FAMILIES

LATENTS = re.compile(r"(audio_)?hidden_states|sample|x|latents|(vision|sound|action)_tokens")
TIME = re.compile(r"t|(\w+_)?(timesteps?|sigma)|timestep_(r|ratio|indices)")
PROMPT = re.compile(r"\w*(attention|states)_mask|encoder_hidden_states|cap_feats|input_ids")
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


def image_tokens(latents: Any) -> int:
    """Of [batch, tokens, width], or of [batch, channels, ...] in patches of 2 x 2."""
    return sum(part.numel() // (part.shape[2] if part.ndim == 3 else 4 * part.shape[1]) for part in tensors(latents))


def prompt_tokens(arguments: Mapping[str, Any], rows: int) -> list[int]:
    """For each row, by its mask if it has one. This only balances work, so a guess will do."""
    for name, value in sorted(arguments.items(), key=lambda item: "mask" not in item[0]):
        if not PROMPT.fullmatch(name) or not isinstance(value, (Tensor, list)) or not len(value):
            continue
        if len(value) != rows or isinstance(value, list):
            return [len(row) for row in value] if len(value) == rows else [len(value) // rows] * rows
        if "mask" in name and value.ndim > 1:  # a square one's last query sees the most
            return value.reshape(rows, -1, value.shape[-1])[:, -1].count_nonzero(1).tolist()
        if value.ndim == 3:
            return value.any(2).sum(1).tolist()
    return [0] * rows
