"""HunyuanVideo 1. Its text refiner reads the timestep, so nothing of the prompt can be kept."""

from typing import Any

import torch
from torch import Tensor

from ..model.family import Family, Modulation, as_given, is_plain
from .flux import MODULATION


def schedule(pipe: Any, dtype: torch.dtype) -> Tensor:
    """Returns the timesteps in both roundings.

    A timestep has the latents' dtype, which is the model's only from the second step on.
    """
    return torch.cat([as_given(pipe, dtype), as_given(pipe, pipe.transformer.dtype).to(dtype)])


FAMILY = Family(
    name="HunyuanVideo",
    model="HunyuanVideoTransformer3DModel",
    processors=("HunyuanVideoAttnProcessor2_0", "AttnProcessor2_0"),
    modulation=Modulation(
        MODULATION, "time_text_embed", ("pooled_projections", "guidance"), schedule, "context_embedder"
    ),
    blockwise=is_plain,
)
