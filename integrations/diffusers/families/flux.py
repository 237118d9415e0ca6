"""Flux, Flux2 and Chroma. Every text slot counts, so the one saving is to pack the branches."""

from dataclasses import replace
from functools import partial

from ...common.fallback import Unsupported
from ..batching import TEXT, Arguments, stack, stack_text, with_longest
from ..branches import DenoiserCall
from ..family import Family
from ..plans.joint import JointPlan
from ..plans.plan import Plan
from ..plans.text_keys import padding_mask

LAYERS = r"(single_)?transformer_blocks\.\d+\.attn"


def plan(call: DenoiserCall) -> Plan:
    keep = padding_mask(call)
    return Plan(call) if keep is None else JointPlan(call, {}, keep, keep.shape[1])


def pack(calls: list[Arguments], rows: int) -> Arguments:
    # A mask among these would be ignored, and a K/V cache has one row.
    if any(set(call.get("joint_attention_kwargs") or ()) - {"scale"} or call.get("kv_cache_mode") for call in calls):
        raise Unsupported("their attention takes further arguments")
    return stack_text(with_longest(calls, "txt_ids"), rows, ("pooled_projections", "guidance"))


FLUX = Family(
    name="Flux",
    model="FluxTransformer2DModel",
    layers=LAYERS,
    processors=("FluxAttnProcessor",),
    plan=plan,
    pack=pack,
)
FLUX2 = replace(
    FLUX,
    name="Flux2",
    model="Flux2Transformer2DModel",
    processors=("Flux2AttnProcessor", "Flux2ParallelSelfAttnProcessor"),
)
# Chroma's 0/1 mask is added to the scores, so its padding has weight, and no more can be added.
CHROMA = Family(
    name="Chroma",
    model="ChromaTransformer2DModel",
    layers=LAYERS,
    processors=("FluxAttnProcessor",),
    plan=Plan,
    pack=partial(stack, batched=(TEXT, "attention_mask")),
)
