"""Flux3. Text, input images and the image each pass blocks of their own, and only the image's see the time."""

from ..model.family import Family
from ..passes.batching import TEXT

FAMILY = Family(
    name="Flux3",
    model="Flux3Transformer2DModel",
    processors=("Flux3AttnProcessor",),
    condition=(TEXT, "txt_ids", "image_cond_hidden_states", "image_cond_ids", "target_timestep"),
    text_stages=("txt_mode_blocks", r"mode_blocks\.image_cond"),
    image_stages=lambda *_: (r"mode_blocks\.image",),
    image_inputs="timestep|hidden_states|img_ids|target_timestep|attention_kwargs",
)
