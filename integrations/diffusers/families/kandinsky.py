"""Kandinsky 5 and 6. Their text blocks read the timestep, so nothing of the prompt can be kept."""

from dataclasses import replace

from ..model.family import Family, Modulation, as_given, is_plain

KANDINSKY_5 = Family(
    name="Kandinsky 5",
    model="Kandinsky5Transformer3DModel",
    processors=("Kandinsky5AttnProcessor",),
    modulation=Modulation(r".*[._]modulation", r"\w*(time|pooled_text)_embeddings", ("pooled_projections",), as_given),
    blockwise=is_plain,
)
KANDINSKY_6 = replace(
    KANDINSKY_5, name="Kandinsky 6", model="Kandinsky6Transformer3DModel", processors=("Kandinsky6AttnProcessor",)
)
