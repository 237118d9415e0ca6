from dataclasses import replace

from ..batching import MASK, TEXT
from ..family import Family
from ..plans.cross import CrossPlan

IMAGE = Family(
    name="Sana",
    model="SanaTransformer2DModel",
    layers=r"transformer_blocks\.\d+\.attn2",
    processors=("SanaAttnProcessor2_0",),
    sources=("caption_projection", "caption_norm"),
    condition=(TEXT, MASK),
    plan=CrossPlan,
)
VIDEO = replace(
    IMAGE,
    name="Sana video",
    model="SanaVideoTransformer3DModel",
    processors=("SanaAttnProcessor2_0",),
)
