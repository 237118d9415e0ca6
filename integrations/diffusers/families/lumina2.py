"""Lumina2. Each row is `text, image`, and the shorter rows are padded at the end."""

from functools import partial
from typing import Any

import torch
from diffusers.models.transformers.transformer_lumina2 import Lumina2AttnProcessor2_0, Lumina2Transformer2DModel

from cfgcache.context import Context

from ..family import MASK, TEXT, Arguments, Family
from ..merging import stack_text
from ..plans.joint import JointPlan, used_slots


class Lumina2Plan(JointPlan):
    text_first = False

    def __init__(self, model: Any, arguments: Arguments, call: Context, num_layers: int) -> None:
        mask = arguments[MASK]
        slots, lengths = used_slots(mask), mask.sum(1, keepdim=True).cpu()
        changes = {name: arguments[name][:, :slots].clone() for name in (TEXT, MASK)}
        super().__init__(
            call, num_layers, changes, torch.arange(int(lengths.max()), device="cpu") < lengths, mask.shape[1]
        )


FAMILY = Family(
    name="Lumina2",
    model=Lumina2Transformer2DModel,
    layers=r"layers\.\d+\.attn",
    processors=(Lumina2AttnProcessor2_0,),
    condition=(TEXT, MASK, "attention_kwargs"),
    plan=Lumina2Plan,
    text_stages=("context_refiner",),
    # The prompt's length shifts all the image's positions alike, which rotary attention does not see.
    image_stages=lambda *_: ("noise_refiner",),
    image_inputs=("hidden_states", "timestep", "attention_kwargs"),
    pack=partial(stack_text, mask=MASK),
)
