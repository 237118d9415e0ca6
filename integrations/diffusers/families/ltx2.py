"""LTX-2. Its text K/V depend on the time, but its perturbed pass is the conditional one until it forks."""

import inspect
from typing import Any

from diffusers.models.transformers.transformer_ltx2 import (
    LTX2AudioVideoAttnProcessor,
    LTX2PerturbedAttnProcessor,
    LTX2VideoTransformer3DModel,
)

from ..family import Arguments, Family, Stage

FORK = "spatio_temporal_guidance_blocks"
PARAMETERS = inspect.signature(LTX2VideoTransformer3DModel.forward).parameters


def image_stages(model: Any, arguments: Arguments) -> tuple[Stage, ...]:
    fork = min(min(arguments.get(FORK) or [0]), len(model.transformer_blocks))
    return (tuple(f"transformer_blocks.{index}" for index in range(fork)),) if fork > 0 else ()


FAMILY = Family(
    name="LTX-2",
    model=LTX2VideoTransformer3DModel,
    processors=(LTX2AudioVideoAttnProcessor, LTX2PerturbedAttnProcessor),
    image_stages=image_stages,
    image_inputs=tuple(name for name in PARAMETERS if name not in ("self", FORK, "perturbation_mask")),
)
