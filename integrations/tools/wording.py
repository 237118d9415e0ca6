"""The words that `compare` and `calibrate` both put to their figures."""

import math
from collections.abc import Mapping
from typing import Any

LOOKS_THE_SAME = 40  # dB of an image's PSNR
KEEPS_OBJECTS = 25
HOW_TO_READ = (
    "Stock is the pipeline without cfgcache. PSNR is closeness to its image: "
    f"over {LOOKS_THE_SAME} dB looks the same, under {KEEPS_OBJECTS} objects may move."
)


def verdict(psnr: float) -> str:
    """Returns what a person would say of an image with this PSNR against stock's."""
    if psnr >= LOOKS_THE_SAME:
        return "looks the same"
    return "details differ" if psnr >= KEEPS_OBJECTS else "visibly different"


def as_keywords(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def strength_notes(arguments: Mapping[str, Any], scheduler: Any, timesteps: int | None) -> list[str]:
    """Explains why an img2img loop of so many timesteps has fewer steps than the call, with its defaults, asked for."""
    strength = arguments.get("strength")
    asked = arguments.get("num_inference_steps")
    if not (isinstance(strength, float) and strength < 1 and isinstance(asked, int) and timesteps):
        return []
    ran = math.ceil(timesteps / getattr(scheduler, "order", 1))
    if ran >= asked:
        return []
    return [
        f"{ran} of the {asked} steps ran, since a strength of {strength:g} starts part of the way, from your image. "
        "A shorter run's steps are cut in the same way."
    ]
