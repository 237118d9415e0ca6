"""Qwen-Image, and its edit models. Text is numbered by its slot, so only the padding at the end can be cut off."""

from functools import partial
from typing import Any

from diffusers.models.transformers.transformer_qwenimage import (
    QwenDoubleStreamAttnProcessor2_0,
    QwenImageTransformer2DModel,
)

from cfgcache.context import Context

from ..family import TEXT, Arguments, Family, Plan, check_mask
from ..merging import stack_text
from ..plans.joint import JointPlan, used_slots

MASK = "encoder_hidden_states_mask"


def plan(model: Any, arguments: Arguments, call: Context, num_layers: int) -> Plan:
    text, mask = arguments[TEXT], arguments.get(MASK)
    if mask is None:
        return Plan(call, num_layers)
    check_mask(mask, text)
    slots = used_slots(mask)
    return JointPlan(call, num_layers, {TEXT: text[:, :slots].clone(), MASK: None}, mask[:, :slots] != 0, text.shape[1])


def _take_shapes(arguments: Arguments, rows: slice) -> Arguments:
    shapes = arguments["img_shapes"]
    return {"img_shapes": shapes[rows] if len(shapes) == len(arguments["hidden_states"]) else shapes}


FAMILY = Family(
    name="Qwen-Image",
    model=QwenImageTransformer2DModel,
    layers=r"transformer_blocks\.\d+\.attn",
    processors=(QwenDoubleStreamAttnProcessor2_0,),
    condition=(TEXT, MASK),
    plan=plan,
    pack=partial(stack_text, batched=("img_shapes", "guidance", "additional_t_cond"), mask=MASK),
    take_rows=_take_shapes,
)
