from diffusers.models.transformers.transformer_ltx import LTXVideoAttnProcessor, LTXVideoTransformer3DModel

from ..family import MASK, TEXT, Family
from ..plans.cross import CrossPlan

FAMILY = Family(
    name="LTX",
    model=LTXVideoTransformer3DModel,
    layers=r"transformer_blocks\.\d+\.attn2",
    processors=(LTXVideoAttnProcessor,),
    sources=("caption_projection",),
    condition=(TEXT, MASK, "attention_kwargs"),
    plan=CrossPlan,
)
