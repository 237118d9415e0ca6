"""Krea2. All its text sits at one position, so the slots can be closed up around the hole in its mask."""

import torch

from ...common.fallback import Unsupported
from ..model.family import Family, is_plain
from ..passes.batching import MASK, TEXT, Arguments, stack_text
from ..passes.branches import DenoiserCall
from ..plans.joint import JointPlan, compact
from ..plans.plan import Plan


def _with_slots(arguments: Arguments, slots: int) -> Arguments:
    text, image = arguments["position_ids"].tensor_split([arguments[TEXT].shape[1]])
    if (text != text[:1]).any():
        raise Unsupported("Krea2's text tokens have different positions")
    return {"position_ids": torch.cat([text[:1].expand(slots, -1), image])}


def plan(call: DenoiserCall) -> Plan:
    arguments = call.arguments
    mask = call.arguments.get(MASK)
    if mask is None:
        return Plan(call)
    if mask.dtype != torch.bool:
        raise Unsupported("Krea2's mask is not boolean, so attention adds it to the scores")
    text, keep = compact(mask, arguments[TEXT], mask)
    changes = {TEXT: text, MASK: None if keep.all() else keep} | _with_slots(arguments, keep.shape[1])
    return JointPlan(call, changes, keep, mask.shape[1])


def pack(calls: list[Arguments], rows: int) -> Arguments:
    if any(call.get(MASK) is not None and call[MASK].dtype != torch.bool for call in calls):
        raise Unsupported("Krea2's mask is not boolean")
    slots = max(call[TEXT].shape[1] for call in calls)
    return stack_text([call | _with_slots(call, slots) for call in calls], rows, mask=MASK)


FAMILY = Family(
    name="Krea2",
    model="Krea2Transformer2DModel",
    layers=r"transformer_blocks\.\d+\.attn",
    processors=("Krea2AttnProcessor",),
    condition=(TEXT, MASK, "position_ids"),
    plan=plan,
    text_stages=(("text_fusion", "txt_in"),),
    blockwise=is_plain,
    pack=pack,
)
