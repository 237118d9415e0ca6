from ..batching import MASK, TEXT
from ..family import Family
from ..plans.cross import CrossPlan

FAMILY = Family(
    name="PixArt",
    model="PixArtTransformer2DModel",
    layers=r"transformer_blocks\.\d+\.attn2",
    processors=("AttnProcessor2_0", "FusedAttnProcessor2_0"),
    sources=("caption_projection",),
    condition=(TEXT, MASK),
    plan=CrossPlan,
)
