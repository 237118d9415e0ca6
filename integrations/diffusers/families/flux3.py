"""Flux3. Text, input images and the picture each pass blocks of their own, and only the picture's see the time."""

from diffusers.models.transformers.transformer_flux3 import Flux3AttnProcessor, Flux3Transformer2DModel

from ..family import TEXT, Family

BOTH = ("target_timestep", "attention_kwargs")

FAMILY = Family(
    name="Flux3",
    model=Flux3Transformer2DModel,
    processors=(Flux3AttnProcessor,),
    condition=(TEXT, "txt_ids", "image_cond_hidden_states", "image_cond_ids", *BOTH),
    text_stages=("txt_mode_blocks", r"mode_blocks\.image_cond"),
    image_stages=lambda *_: (r"mode_blocks\.image",),
    image_inputs=("timestep", "hidden_states", "img_ids", *BOTH),
)
