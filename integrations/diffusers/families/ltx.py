from ..batching import MASK, TEXT
from ..family import Family
from ..plans.cross import CrossPlan

FAMILY = Family(
    name="LTX",
    model="LTXVideoTransformer3DModel",
    layers=r"transformer_blocks\.\d+\.attn2",
    processors=("LTXVideoAttnProcessor",),
    sources=("caption_projection",),
    condition=(TEXT, MASK),
    plan=CrossPlan,
)
