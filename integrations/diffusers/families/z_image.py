"""Z-Image. It takes lists of unpadded rows, and refines text and image apart before it joins them."""

import math
from typing import Any

from diffusers.models.transformers.transformer_z_image import (
    SEQ_MULTI_OF,
    ZImageTransformer2DModel,
    ZSingleStreamAttnProcessor,
)

from ...common.fallback import Unsupported
from ..family import Arguments, Family, Stage


def image_stages(model: Any, arguments: Arguments) -> tuple[Stage, ...] | None:
    """The prompt's length shifts the image's positions, but not those of its padding, which would see the shift."""
    if isinstance(arguments["x"][0], list):
        raise Unsupported("Z-Image was given input images")
    patch = arguments.get("patch_size", 2) ** 2 * arguments.get("f_patch_size", 1)
    padded = any(math.prod(row.shape[1:]) // patch % SEQ_MULTI_OF for row in arguments["x"])
    return None if padded else ("noise_refiner",)


FAMILY = Family(
    name="Z-Image",
    model=ZImageTransformer2DModel,
    processors=(ZSingleStreamAttnProcessor,),
    condition=("cap_feats", "joint_attention_kwargs"),
    latents="x",
    time="t",
    text_stages=("context_refiner",),
    image_stages=image_stages,
    image_inputs=("t", "x", "patch_size", "f_patch_size", "joint_attention_kwargs"),
)
