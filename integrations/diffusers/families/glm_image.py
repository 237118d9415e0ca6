"""GLM-Image. Stock already caches an input image's K/V."""

from ..model.family import Family, Modulation, as_given, is_plain
from ..passes.batching import Arguments
from .flux import MODULATION


def blockwise(arguments: Arguments) -> bool:
    """Returns whether the call can go block by block.

    With input images it cannot, since the pipeline switches their cache on and off between the branches.
    """
    caches = getattr(arguments.get("kv_caches"), "caches", ())
    return all(cache.mode is None for cache in caches) and is_plain(arguments | {"kv_caches": None})


FAMILY = Family(
    name="GLM-Image",
    model="GlmImageTransformer2DModel",
    processors=("GlmImageAttnProcessor",),
    modulation=Modulation(
        MODULATION,
        "time_condition_embed",
        ("target_size", "crop_coords"),
        lambda pipe, dtype: as_given(pipe, dtype) - 1,
    ),
    blockwise=blockwise,
)
