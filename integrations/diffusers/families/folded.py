"""AuraFlow, and SD3 without T5. Their padding is unmasked zeros with no positions, so it stays alike in every layer."""

import torch.nn.functional as F

from .. import internals
from ..model.family import Family, Modulation, as_given
from ..passes.batching import TEXT
from ..passes.branches import DenoiserCall
from ..plans.joint import JointPlan, fold
from ..plans.plan import Plan
from .flux import MODULATION

MIN_FOLDED = 0.25  # of the text slots; an estimate of where folding repays gathering the keys


def plan(call: DenoiserCall) -> Plan:
    model = call.spec.model
    slots = call.arguments[TEXT].shape[1]
    text, counts = fold(call.arguments[TEXT])
    if text.shape[1] > (1 - MIN_FOLDED) * slots or internals.chunks_tokens(model):
        return Plan(call)
    is_aura = call.spec.family is AURAFLOW
    registers = model.register_tokens.shape[1] if is_aura else 0  # they come before the text
    return JointPlan(call, {TEXT: text}, F.pad(counts, (registers, 0), value=1), registers + slots, text_first=is_aura)


AURAFLOW = Family(
    name="AuraFlow",
    model="AuraFlowTransformer2DModel",
    layers=r"(joint|single)_transformer_blocks\.\d+\.attn",
    processors=("AuraFlowAttnProcessor2_0", "FusedAuraFlowAttnProcessor2_0"),
    condition=(TEXT,),
    plan=plan,
)
SD3 = Family(
    name="SD3",
    model="SD3Transformer2DModel",
    layers=r"transformer_blocks\.\d+\.attn",
    processors=("JointAttnProcessor2_0", "FusedJointAttnProcessor2_0"),
    modulation=Modulation(MODULATION, "time_text_embed", ("pooled_projections",), as_given),
    condition=(TEXT,),
    plan=plan,
)
