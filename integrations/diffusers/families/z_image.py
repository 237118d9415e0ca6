"""Z-Image. It takes lists of unpadded rows, and refines text and image apart before it joins them."""

import math
from typing import Any

from ...common.fallback import Unsupported
from .. import internals
from ..model.family import Family, Stage
from ..passes.batching import Arguments


def image_stages(model: Any, arguments: Arguments) -> tuple[Stage, ...] | None:
    """Returns the image's refiner, or None if an image is padded.

    The prompt's length shifts the image's positions but not its padding's, so with padding the refiner depends on it.
    """
    if isinstance(arguments["x"][0], list):
        raise Unsupported("Z-Image was given input images")
    patch = arguments.get("patch_size", 2) ** 2 * arguments.get("f_patch_size", 1)
    multiple = internals.constant(type(model), "SEQ_MULTI_OF")
    padded = any(math.prod(row.shape[1:]) // patch % multiple for row in arguments["x"])
    return None if padded else ("noise_refiner",)


FAMILY = Family(
    name="Z-Image",
    model="ZImageTransformer2DModel",
    processors=("ZSingleStreamAttnProcessor",),
    condition=("cap_feats",),
    latents="x",
    time="t",
    text_stages=("context_refiner",),
    image_stages=image_stages,
    image_inputs="t|x|patch_size|f_patch_size|joint_attention_kwargs",
)
