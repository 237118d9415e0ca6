"""Ideogram4. A row is `padding, text, image`, and the unconditional model's has no text at all."""

from typing import Any

import torch.nn.functional as F

from ...common.fallback import Unsupported
from ...common.trees import map_tensors
from .. import internals
from ..model.family import Family
from ..passes.batching import TEXT, Arguments
from ..passes.branches import DenoiserCall
from ..plans.joint import JointPlan

BY_TOKEN = ("position_ids", "segment_ids", "indicator")


class Ideogram4Plan(JointPlan):
    def __init__(self, call: DenoiserCall) -> None:
        arguments = call.arguments
        image = internals.constant(type(call.spec.model), "OUTPUT_IMAGE_INDICATOR")
        segments = arguments["segment_ids"]
        is_image = arguments["indicator"] == image
        keep = segments == segments[:, -1:]
        slots = int((~is_image[0]).sum())
        if not (is_image[:, slots:].all() and keep[:, slots:].all()) or is_image[:, :slots].any():
            raise Unsupported("Ideogram4's rows do not each end in one image")
        self.start = int(keep.any(0).byte().argmax())
        self.text_slots = slots
        changes = {name: arguments[name][:, self.start :].clone() for name in BY_TOKEN}
        super().__init__(call, changes, keep[:, self.start : slots], slots)

    def prepare(self, arguments: Arguments) -> Arguments:
        if arguments["timestep"].ndim > 1:
            raise Unsupported("Ideogram4 was given a time for each token")
        text = arguments[TEXT][:, self.start :]
        # Once its projection is kept, only elementwise work reads the text, which is hundreds of megabytes.
        text = text[..., :1] if self.stages else text
        return self.changes | {"hidden_states": arguments["hidden_states"][:, self.start :], TEXT: text}

    def finish(self, output: Any) -> Any:
        """Pads the output back to stock's length. Zeros will do, since the pipeline cuts the text slots off."""
        return map_tensors(lambda tensor: F.pad(tensor, (0, 0, self.start, 0)), super().finish(output))

    def comparable(self, output: Any) -> Any:
        return map_tensors(lambda tensor: tensor[:, self.text_slots :], output)


FAMILY = Family(
    name="Ideogram4",
    model="Ideogram4Transformer2DModel",
    layers=r"layers\.\d+\.attention",
    processors=("Ideogram4AttnProcessor",),
    condition=(*BY_TOKEN, TEXT),
    by_reference=(TEXT,),
    plan=Ideogram4Plan,
    text_stages=(("llm_cond_norm", "llm_cond_proj"),),
)
