"""Flux, Flux2 and Chroma. Every text slot counts, so the one saving is to pack the branches."""

from dataclasses import replace
from functools import partial
from typing import Any

from diffusers.models.transformers.transformer_chroma import ChromaTransformer2DModel
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxTransformer2DModel
from diffusers.models.transformers.transformer_flux2 import (
    Flux2AttnProcessor,
    Flux2ParallelSelfAttnProcessor,
    Flux2Transformer2DModel,
)

from cfgcache.context import Context

from ...common.fallback import Unsupported
from ..family import PACKING, TEXT, Arguments, Family, Plan
from ..merging import stack, stack_text, with_longest
from ..plans.joint import JointPlan

LAYERS = r"(single_)?transformer_blocks\.\d+\.attn"


def plan(model: Any, arguments: Arguments, call: Context, num_layers: int) -> Plan:
    keep = arguments.get(PACKING)
    return Plan(call, num_layers) if keep is None else JointPlan(call, num_layers, {}, keep, keep.shape[1])


def pack(calls: list[Arguments], rows: int) -> Arguments:
    # A mask among these would be ignored, and a K/V cache has one row.
    if any(set(call.get("joint_attention_kwargs") or ()) - {"scale"} or call.get("kv_cache_mode") for call in calls):
        raise Unsupported("their attention takes further arguments")
    return stack_text(with_longest(calls, "txt_ids"), rows, ("pooled_projections", "guidance"))


FLUX = Family(
    name="Flux",
    model=FluxTransformer2DModel,
    layers=LAYERS,
    processors=(FluxAttnProcessor,),
    plan=plan,
    pack=pack,
)
FLUX2 = replace(
    FLUX,
    name="Flux2",
    model=Flux2Transformer2DModel,
    processors=(Flux2AttnProcessor, Flux2ParallelSelfAttnProcessor),
)
# Chroma's 0/1 mask is added to the scores, so its padding has weight, and no more can be added.
CHROMA = Family(
    name="Chroma",
    model=ChromaTransformer2DModel,
    layers=LAYERS,
    processors=(FluxAttnProcessor,),
    pack=partial(stack, batched=(TEXT, "attention_mask")),
)
