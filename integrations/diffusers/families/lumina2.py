"""Lumina2. Each row is `text, image`, and the shorter rows are padded at the end."""

from functools import partial

import torch

from ..model.family import Family, is_plain
from ..passes.batching import MASK, TEXT, stack_text
from ..passes.branches import DenoiserCall
from ..plans.joint import JointPlan, used_slots
from ..plans.plan import Plan


def plan(call: DenoiserCall) -> Plan:
    mask = call.arguments[MASK]
    slots = used_slots(mask)
    lengths = mask.sum(1, keepdim=True).cpu()
    changes = {name: call.arguments[name][:, :slots].clone() for name in (TEXT, MASK)}
    counts = torch.arange(int(lengths.max()), device="cpu") < lengths
    return JointPlan(call, changes, counts, mask.shape[1], text_first=False)


FAMILY = Family(
    name="Lumina2",
    model="Lumina2Transformer2DModel",
    layers=r"layers\.\d+\.attn",
    processors=("Lumina2AttnProcessor2_0",),
    condition=(TEXT, MASK),
    plan=plan,
    text_stages=("context_refiner",),
    # The prompt's length shifts all the image's positions alike, which rotary attention does not see.
    image_stages=lambda *_: ("noise_refiner",),
    image_inputs="hidden_states|timestep|attention_kwargs",
    blockwise=is_plain,
    pack=partial(stack_text, mask=MASK),
)
