"""Flux, Flux2, Chroma and LongCat. Every text slot counts, so the savings are in the weights that are read."""

from dataclasses import replace
from functools import partial

from ...common.fallback import Unsupported
from ..model.family import Family, Modulation, is_plain
from ..passes.batching import TEXT, Arguments, stack

MODULATION = r"((single_)?transformer_blocks\.\d+\.norm(1|1_context)?|norm_out)\.linear"


def pack(calls: list[Arguments], rows: int) -> Arguments:
    # Stacking would ignore a mask among the attention's arguments, and stock's K/V cache has only one row.
    if any(set(call.get("joint_attention_kwargs") or ()) - {"scale"} or call.get("kv_cache_mode") for call in calls):
        raise Unsupported("their attention takes further arguments")
    return stack(calls, rows, (TEXT, "pooled_projections", "guidance"))


FLUX = Family(
    name="Flux",
    model="FluxTransformer2DModel",
    layers=r"(single_)?transformer_blocks\.\d+\.attn",
    processors=("FluxAttnProcessor",),
    modulation=Modulation(MODULATION, "time_text_embed", ("pooled_projections", "guidance")),
    blockwise=is_plain,
    pack=pack,
)
FLUX2 = replace(
    FLUX,
    name="Flux2",
    model="Flux2Transformer2DModel",
    processors=("Flux2AttnProcessor", "Flux2ParallelSelfAttnProcessor"),
    modulation=None,  # all its blocks share one
)
# Chroma's 0/1 mask is added to the scores, so its padding has weight.
CHROMA = replace(
    FLUX,
    name="Chroma",
    model="ChromaTransformer2DModel",
    modulation=None,
    pack=partial(stack, batched=(TEXT, "attention_mask")),
)
LONGCAT = replace(
    FLUX,
    name="LongCat-Image",
    model="LongCatImageTransformer2DModel",
    processors=("LongCatImageAttnProcessor",),
    modulation=Modulation(MODULATION, "time_embed"),
)
