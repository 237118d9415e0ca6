"""PixArt, LTX and Sana. They project a masked prompt once, and read it in plain cross-attention."""

from dataclasses import replace

from ..model.family import Family
from ..passes.batching import MASK, TEXT
from ..plans.cross import CrossPlan

PIXART = Family(
    name="PixArt",
    model="PixArtTransformer2DModel",
    layers=r"transformer_blocks\.\d+\.attn2",
    processors=("AttnProcessor2_0", "FusedAttnProcessor2_0"),
    sources=("caption_projection", "caption_norm"),
    condition=(TEXT, MASK),
    plan=CrossPlan,
)
LTX = replace(PIXART, name="LTX", model="LTXVideoTransformer3DModel", processors=("LTXVideoAttnProcessor",))
SANA = replace(PIXART, name="Sana", model="SanaTransformer2DModel", processors=("SanaAttnProcessor2_0",))
SANA_VIDEO = replace(SANA, name="Sana video", model="SanaVideoTransformer3DModel")
