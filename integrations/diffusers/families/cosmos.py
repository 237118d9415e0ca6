"""Cosmos Predict 1, 2 and 2.5, and Anima. The savings are in the weights that are read."""

from ..model.family import Family, is_plain

FAMILY = Family(
    name="Cosmos Predict, Anima",
    model="CosmosTransformer3DModel",
    processors=("CosmosAttnProcessor2_0", "CosmosAttnProcessor2_5"),
    blockwise=is_plain,
)
