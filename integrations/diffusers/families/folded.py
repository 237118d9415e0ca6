"""AuraFlow, and SD3 without T5. Their padding is unmasked zeros with no positions, so it stays alike in every layer."""

from typing import Any

import torch.nn.functional as F
from diffusers.models import attention_processor as stock
from diffusers.models.transformers.auraflow_transformer_2d import AuraFlowTransformer2DModel
from diffusers.models.transformers.transformer_sd3 import SD3Transformer2DModel

from cfgcache.context import Context

from .. import internals
from ..family import TEXT, Arguments, Family, Plan
from ..plans.joint import JointPlan, fold

MIN_FOLDED = 0.25  # of the text slots; an estimate of where folding repays gathering the keys


def plan(model: Any, arguments: Arguments, call: Context, num_layers: int) -> Plan:
    slots, (text, counts) = arguments[TEXT].shape[1], fold(arguments[TEXT])
    if text.shape[1] > (1 - MIN_FOLDED) * slots or internals.chunks_tokens(model):
        return Plan(call, num_layers)
    is_aura = isinstance(model, AuraFlowTransformer2DModel)
    registers = model.register_tokens.shape[1] if is_aura else 0  # they come before the text
    joint = JointPlan(call, num_layers, {TEXT: text}, F.pad(counts, (registers, 0), value=1), registers + slots)
    joint.text_first = is_aura
    return joint


AURAFLOW = Family(
    name="AuraFlow",
    model=AuraFlowTransformer2DModel,
    layers=r"(joint|single)_transformer_blocks\.\d+\.attn",
    processors=(stock.AuraFlowAttnProcessor2_0, stock.FusedAuraFlowAttnProcessor2_0),
    condition=(TEXT,),
    plan=plan,
)
SD3 = Family(
    name="SD3",
    model=SD3Transformer2DModel,
    layers=r"transformer_blocks\.\d+\.attn",
    processors=(stock.JointAttnProcessor2_0, stock.FusedJointAttnProcessor2_0),
    condition=(TEXT,),
    plan=plan,
)
