"""Cosmos Predict 1, 2 and 2.5, and Anima. The savings are in the weights that are read."""

from ..family import Family, is_plain
from ..plans.plan import Plan

FAMILY = Family(
    name="Cosmos Predict, Anima",
    model="CosmosTransformer3DModel",
    processors=("CosmosAttnProcessor2_0", "CosmosAttnProcessor2_5"),
    plan=Plan,
    replaceable=True,
    in_turns=is_plain,
)
