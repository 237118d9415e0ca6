"""The pipelines that the parts run, each at real size and tiny."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tests.fixtures.joint_pipelines import flux, qwen_image
from tests.fixtures.pipelines import Case, ltx, omnigen, pixart, sana, stable_diffusion, wan

from ..building import build_on
from ..speed import REAL
from .bench import Bench


class Model(NamedTuple):
    workload: str  # at real size
    tiny: Callable[[], Case]


_unet = partial(
    stable_diffusion,
    16,
    block_out_channels=(8,),
    down_block_types=("CrossAttnDownBlock2D",),
    up_block_types=("UpBlock2D",),
    mid_block_type=None,
)
MODELS = {
    "SD 1.5": Model("SD 1.5, 512 px", _unet),
    "SDXL": Model("SDXL, 1024 px", partial(_unet, negative=(0,), pipeline="StableDiffusionXLPipeline")),
    "Sana": Model("Sana 1.6B, 1024 px", partial(sana, num_layers=1)),
    "PixArt": Model("PixArt-Sigma, 1024 px", partial(pixart, num_layers=1)),
    "LTX": Model("LTX 2B, 512 px, 121 frames", partial(ltx, num_layers=1)),
    "Wan": Model("Wan 1.3B, 640 px, 17 frames", partial(wan, frames=1, slots=12)),
    "Flux": Model("Flux dev, 1024 px", partial(flux, 32, num_single_layers=1)),
    "Qwen-Image": Model("Qwen-Image, 1024 px", partial(qwen_image, 32, (3,))),
    "OmniGen": Model("OmniGen edit, 512 px", partial(omnigen, images=1, num_layers=1)),
}


def build(bench: Bench, name: str, config: dict[str, Any] | None = None, **inputs: Any) -> Case:
    real = partial(REAL[MODELS[name].workload], **config or {})
    case = build_on(bench.device, MODELS[name].tiny if bench.tiny else real)
    case.inputs |= {"output_type": "latent", **inputs}
    return case


def finite(latents: Tensor) -> Tensor:
    """Random weights may overflow. NaN equals nothing, so a cache that compares values would take another path."""
    if not torch.isfinite(latents).all():
        raise ArithmeticError("the latents are not finite, so the time would mean nothing")
    return latents


def difference(latents: Tensor, expected: Tensor) -> str:
    return f"{(finite(latents).float() - finite(expected).float()).norm() / expected.float().norm():.1e}"
