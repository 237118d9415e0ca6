from diffusers.models.transformers.sana_transformer import SanaAttnProcessor2_0, SanaTransformer2DModel

from ..family import Family
from ..processors.cross import MASK, TEXT, CrossPlan

FAMILY = Family(
    name="Sana",
    model=SanaTransformer2DModel,
    layers=r"transformer_blocks\.\d+\.attn2",
    processors=(SanaAttnProcessor2_0,),
    sources=("caption_projection", "caption_norm"),
    condition=(TEXT, MASK, "attention_kwargs"),
    plan=CrossPlan,
)
