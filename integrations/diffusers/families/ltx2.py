"""LTX-2. Its text K/V depend on the time, but its perturbed pass is the conditional one until it forks."""

from typing import Any

from ..model.family import Family, Stage
from ..passes.batching import Arguments

FORK = "spatio_temporal_guidance_blocks"


def image_stages(model: Any, arguments: Arguments) -> tuple[Stage, ...]:
    fork = min(min(arguments.get(FORK) or [0]), len(model.transformer_blocks))
    return (tuple(f"transformer_blocks.{index}" for index in range(fork)),) if fork > 0 else ()


FAMILY = Family(
    name="LTX-2",
    model="LTX2VideoTransformer3DModel",
    processors=("LTX2AudioVideoAttnProcessor", "LTX2PerturbedAttnProcessor"),
    image_stages=image_stages,
    image_inputs=f"(?!{FORK}|perturbation_mask).*",
)
