from dataclasses import replace

from diffusers.models.transformers import sana_transformer, transformer_sana_video

from ..family import MASK, TEXT, Family
from ..plans.cross import CrossPlan

IMAGE = Family(
    name="Sana",
    model=sana_transformer.SanaTransformer2DModel,
    layers=r"transformer_blocks\.\d+\.attn2",
    processors=(sana_transformer.SanaAttnProcessor2_0,),
    sources=("caption_projection", "caption_norm"),
    condition=(TEXT, MASK, "attention_kwargs"),
    plan=CrossPlan,
)
VIDEO = replace(
    IMAGE,
    name="Sana video",
    model=transformer_sana_video.SanaVideoTransformer3DModel,
    processors=(transformer_sana_video.SanaAttnProcessor2_0,),
)
