"""MiniMax-H3. It has one branch, and a pass takes the distinct timesteps of its video, sound and given frames."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..model.family import Family, Modulation


def schedule(pipe: Any, dtype: torch.dtype) -> Tensor:
    own = [part.timesteps.cpu() for name, part in vars(pipe).items() if name.endswith("scheduler") and part is not None]
    return torch.cat([*own, torch.tensor([getattr(pipe, "keyframe_noise_aug", 1.0), 1.0])]).to(dtype).sort().values


VIDEO = Family(
    name="MiniMax-H3",
    model="MiniMaxH3Transformer3DModel",
    processors=("MiniMaxH3AttnProcessor",),
    modulation=Modulation(r"transformer_blocks\.\d+\.adaln_proj", "time_proj|time_embedder", (), schedule, "norm_out"),
)
IMAGE = replace(
    VIDEO,
    name="MiniMax-H3 image",
    model="MiniMaxH3ImageTransformer2DModel",
    processors=("MiniMaxH3ImageAttnProcessor",),
)
