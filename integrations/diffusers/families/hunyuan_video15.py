"""HunyuanVideo 1.5. After the video come an input image's tokens and two texts, which the model closes up."""

from typing import Any

import torch

from cfgcache.patching import Slot

from ..model.family import Family, Modulation, as_given, is_plain
from ..passes.batching import MASK, TEXT
from ..passes.branches import DenoiserCall
from ..plans.joint import JointPlan, compact
from ..plans.plan import skip_if_empty
from .flux import MODULATION

TEXTS = {TEXT: MASK, f"{TEXT}_2": f"{MASK}_2"}


class HunyuanVideo15Plan(JointPlan):
    def __init__(self, call: DenoiserCall) -> None:
        arguments = call.arguments
        image = call.arguments["image_embeds"]
        changes = {"image_embeds": (image if image.any() else image[:, :0]).clone()}  # zeros mean no image
        slots = lengths = changes["image_embeds"].shape[1]
        for text, mask in TEXTS.items():
            changes[text], changes[mask] = compact(arguments[mask].bool(), arguments[text], arguments[mask])
            slots = slots + changes[mask].shape[1]
            lengths = lengths + changes[mask].bool().sum(1, keepdim=True).cpu()
        stock_slots = sum(arguments[name].shape[1] for name in ("image_embeds", *TEXTS))
        super().__init__(call, changes, torch.arange(slots, device="cpu") < lengths, stock_slots, text_first=False)

    def slots(self) -> list[Slot]:
        model = self.survey.model
        return [*super().slots(), skip_if_empty(model, "image_embedder", model.cond_type_embed.embedding_dim)]

    def attention(self, stock: Any, attn: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Stock's processor builds a [tokens, tokens] mask in every layer. On the meta device that costs nothing.
        kwargs["attention_mask"] = torch.empty(kwargs["attention_mask"].shape, dtype=torch.bool, device="meta")
        return super().attention(stock, attn, *args, **kwargs)


FAMILY = Family(
    name="HunyuanVideo 1.5",
    model="HunyuanVideo15Transformer3DModel",
    layers=r"transformer_blocks\.\d+\.attn",
    processors=("HunyuanVideo15AttnProcessor2_0", "AttnProcessor2_0"),
    condition=("image_embeds", *TEXTS, *TEXTS.values()),
    plan=HunyuanVideo15Plan,
    modulation=Modulation(MODULATION, "time_embed", (), as_given, also_read_by="context_embedder"),
    blockwise=is_plain,
)
