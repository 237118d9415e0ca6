"""Qwen-Image, and its edit models. Text is numbered by its slot, so only the padding at the end can be cut off."""

from ..model.family import Family, Modulation, is_plain
from ..passes.batching import TEXT, Arguments, check_mask, stack_text
from ..passes.branches import DenoiserCall
from ..plans.joint import JointPlan, used_slots
from ..plans.plan import Plan

MASK = "encoder_hidden_states_mask"


def plan(call: DenoiserCall) -> Plan:
    text = call.arguments[TEXT]
    mask = call.arguments.get(MASK)
    if mask is None:
        return Plan(call)
    check_mask(mask, text)
    slots = used_slots(mask)
    return JointPlan(call, {TEXT: text[:, :slots].clone(), MASK: None}, mask[:, :slots] != 0, text.shape[1])


def pack(calls: list[Arguments], rows: int) -> Arguments:
    # The pipelines list a size for each prompt, not for each row.
    sizes = [call["img_shapes"] for call in calls]
    if all(size == sizes[0][0] for own in sizes for size in own):
        calls = [call | {"img_shapes": sizes[0][:1]} for call in calls]
    return stack_text(calls, rows, ("img_shapes", "guidance", "additional_t_cond"), MASK)


def _take_shapes(arguments: Arguments, rows: slice) -> Arguments:
    shapes = arguments["img_shapes"]
    return {"img_shapes": shapes[rows] if len(shapes) == len(arguments["hidden_states"]) else shapes}


FAMILY = Family(
    name="Qwen-Image",
    model="QwenImageTransformer2DModel",
    layers=r"transformer_blocks\.\d+\.attn",
    processors=("QwenDoubleStreamAttnProcessor2_0",),
    condition=(TEXT, MASK),
    plan=plan,
    modulation=Modulation(
        r"transformer_blocks\.\d+\.(img|txt)_mod|norm_out\.linear", "time_text_embed", ("guidance", "additional_t_cond")
    ),
    text_stream=r"txt_in|transformer_blocks\.\d+\.(attn\.(add_[qkv]_proj|to_add_out)|txt_mlp)",
    blockwise=is_plain,
    pack=pack,
    take_rows=_take_shapes,
)
