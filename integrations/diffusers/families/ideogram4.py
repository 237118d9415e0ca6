"""Ideogram4. A row is `padding, text, image`, and the unconditional model's has no text at all."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_ideogram4 import (
    OUTPUT_IMAGE_INDICATOR,
    Ideogram4AttnProcessor,
    Ideogram4Transformer2DModel,
)

from cfgcache.context import Context

from ...common.fallback import Unsupported
from ..family import TEXT, Arguments, Family
from ..plans.joint import JointPlan
from ..trees import map_tensors

BY_TOKEN = ("position_ids", "segment_ids", "indicator")


class Ideogram4Plan(JointPlan):
    def __init__(self, model: Any, arguments: Arguments, call: Context, num_layers: int) -> None:
        segments, is_image = arguments["segment_ids"], arguments["indicator"] == OUTPUT_IMAGE_INDICATOR
        keep = segments == segments[:, -1:]
        slots = int((~is_image[0]).sum())
        if not (is_image[:, slots:].all() and keep[:, slots:].all()) or is_image[:, :slots].any():
            raise Unsupported("Ideogram4's rows do not each end in one image")
        self.start = int(keep.any(0).byte().argmax())
        changes = {name: arguments[name][:, self.start :].clone() for name in BY_TOKEN}
        super().__init__(call, num_layers, changes, keep[:, self.start : slots], slots)

    def arguments(self, arguments: Arguments, first: bool) -> Arguments:
        if arguments["timestep"].ndim > 1:
            raise Unsupported("Ideogram4 was given a time for each token")
        text = arguments[TEXT][:, self.start :]
        # Once its projection is kept, only elementwise work reads the text, which is hundreds of megabytes.
        text = text[..., :1] if self.stages else text
        return self.changes | {"hidden_states": arguments["hidden_states"][:, self.start :], TEXT: text}

    def output(self, output: Any) -> Any:
        """The pipeline cuts the text slots off, so they come back as zeros."""
        return map_tensors(lambda tensor: torch.nn.functional.pad(tensor, (0, 0, self.start, 0)), output)


FAMILY = Family(
    name="Ideogram4",
    model=Ideogram4Transformer2DModel,
    layers=r"layers\.\d+\.attention",
    processors=(Ideogram4AttnProcessor,),
    condition=(*BY_TOKEN, "attention_kwargs"),
    bulky=(TEXT,),
    plan=Ideogram4Plan,
    text_stages=(("llm_cond_norm", "llm_cond_proj"),),
)
