"""More rows in the form of `workloads`, mostly with a prompt of 30 tokens and an empty negative.

An empty negative still holds its template's tokens. Flux's T5 padding is all distinct, so its rows count as full.
"""

import atexit
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import diffusers
import torch

from tests.fixtures.joint_pipelines import flux, hunyuan_video15, ideogram4, ltx2, lumina2, qwen_image, z_image
from tests.fixtures.more_pipelines import auraflow, chroma, flux2, flux3, krea2, sana_video, sd3_without_t5
from tests.fixtures.pipelines import Case

from .building import called_with

PROMPT = {"prompt": (30,), "negative": (1,)}
TEMPLATED = {"prompt": (30,), "negative": (5,)}


def _hunyuan(*args: Any, glyphs: int, vision: int, **config: Any) -> Case:
    """With more slots for glyph and image tokens. All are masked, as for a prompt that quotes no text."""
    case = hunyuan_video15(*args, **TEMPLATED, **config)
    case.pipe.vision_num_semantic_tokens = vision
    for prefix in ("", "negative_"):
        case.inputs[f"{prefix}prompt_embeds_2"] = torch.zeros(1, glyphs, case.denoiser.config.text_embed_2_dim)
        case.inputs[f"{prefix}prompt_embeds_mask_2"] = torch.zeros(1, glyphs, dtype=torch.long)
    return case


def _on_disk(build: Callable[[], Case]) -> Case:
    """Each block's weights are read from a file whenever it runs."""
    case = build()
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    case.denoiser.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=folder)
    return case


def _defaults(model: Any, *derived: str, **changes: Any) -> dict[str, Any]:
    """The config that the class defaults to, without the keys that its builder derives."""
    parameters = signature(model.__init__).parameters
    return {name: parameters[name].default for name in parameters if name not in ("self", *derived)} | changes


WIDTH = {"num_attention_heads": 4, "attention_head_dim": 64}
AXES = (16, 24, 24)
FLUX = {**WIDTH, "num_layers": 1, "num_single_layers": 3, "joint_attention_dim": 344, "axes_dims_rope": AXES}
WIDE = {"num_attention_heads": 16, "attention_head_dim": 64, "axes_dims_rope": AXES}  # the weights outweigh the host
FLUX2 = {**WIDTH, "num_layers": 1, "axes_dims_rope": (16,) * 4}
KREA2 = {"text_hidden_dim": 104, "num_text_layers": 12, "text_intermediate_size": 288, "intermediate_size": 680}
LTX2 = {**WIDTH, "num_layers": 2, "audio_num_attention_heads": 4, "audio_attention_head_dim": 32}

# Width 256 and 256 image tokens, with fewer text slots where they would swamp the image. For a CPU, in fp32.
NARROW = {
    "Krea2": partial(krea2, 256, (9,), (3,), 128, **WIDTH, **KREA2, num_layers=4, axes_dims_rope=AXES),
    "Ideogram4": partial(
        ideogram4, 256, (10,), 512, **WIDTH, num_layers=4, intermediate_size=680, mrope_section=(12, 10, 10)
    ),
    "HunyuanVideo 1.5": partial(
        _hunyuan, 128, 13, slots=64, glyphs=16, vision=48, **WIDTH, num_layers=4, text_embed_dim=448, rope_axes_dim=AXES
    ),
    "AuraFlow": partial(
        auraflow, 256, **PROMPT, slots=64, **WIDTH, num_mmdit_layers=1, num_single_dit_layers=4, joint_attention_dim=168
    ),
    "SD3 without T5": partial(sd3_without_t5, 256, slots=77 + 128, **WIDTH, num_layers=4, joint_attention_dim=680),
    "Qwen-Image": partial(
        qwen_image, 256, **TEMPLATED, **WIDTH, num_layers=4, joint_attention_dim=296, axes_dims_rope=AXES
    ),
    "Qwen-Image on disk, 16 blocks, 4 image tokens": partial(
        _on_disk,
        partial(qwen_image, 32, (3,), (2,), **WIDTH, num_layers=16, axes_dims_rope=AXES),
    ),
    "Qwen-Image on disk, width 1,024, 4 blocks, 4 image tokens": partial(
        _on_disk, partial(qwen_image, 32, (3,), (2,), **WIDE, num_layers=4)
    ),
    "Flux on disk, width 1,024, 2 + 4 blocks, 4 image tokens": partial(
        _on_disk, partial(flux, 32, (4,), (4,), 4, **WIDE, num_layers=2, num_single_layers=4)
    ),
    "Flux on disk, 6 + 12 blocks, 4 image tokens": partial(
        _on_disk, partial(flux, 32, (4,), (4,), 4, **FLUX | {"num_layers": 6, "num_single_layers": 12})
    ),
    "Flux": partial(flux, 256, (128,), (128,), 128, **FLUX),
    "Flux2": partial(flux2, 256, **PROMPT, slots=128, **FLUX2, num_single_layers=4, joint_attention_dim=640),
    "Chroma": partial(chroma, 256, **PROMPT, slots=128, **FLUX, approximator_hidden_dim=424),
    "Z-Image": partial(z_image, 256, (30,), (8,), dim=256, n_heads=4, n_layers=4, cap_feat_dim=168, axes_dims=AXES),
    "Lumina2": partial(
        lumina2,
        256,
        **PROMPT,
        slots=64,
        hidden_size=256,
        num_attention_heads=4,
        num_layers=4,
        cap_feat_dim=256,
        axes_dim_rope=AXES,
    ),
    "LTX-2": partial(
        called_with,
        partial(ltx2, 256, 25, **PROMPT, slots=64, **LTX2, caption_channels=240),
        spatio_temporal_guidance_blocks=[1],
    ),
    "Flux3": partial(flux3, 256, **PROMPT, slots=80, **FLUX2, num_single_layers=4, joint_attention_dim=1704),
    "Sana video": partial(
        sana_video, 128, 13, **PROMPT, slots=300, **WIDTH, num_layers=4, caption_channels=264, mlp_ratio=3.0
    ),
}

# The published models' widths and depths, at each pipeline's default size.
HUNYUAN_REAL = _defaults(diffusers.HunyuanVideo15Transformer3DModel, "in_channels", task_type="t2v")
LTX2_REAL = {
    "in_channels": 128,
    "num_attention_heads": 32,
    "attention_head_dim": 128,
    "num_layers": 48,
    "audio_num_attention_heads": 32,
    "audio_attention_head_dim": 64,
    "caption_channels": 3840,
}
SANA_REAL = {"in_channels": 16, "num_attention_heads": 20, "attention_head_dim": 112, "caption_channels": 2304}
KLEIN_4B = {"num_attention_heads": 24, "num_layers": 5, "num_single_layers": 20, "joint_attention_dim": 7680}
SD3_MEDIUM = {"num_attention_heads": 24, "num_layers": 24, "pos_embed_max_size": 192}
REAL = {
    "Krea2, 1024 px": partial(krea2, 1024, **TEMPLATED, slots=512, **_defaults(diffusers.Krea2Transformer2DModel)),
    # Its text features stay narrow: at their real width, the pipeline fills 7 GB with zeros.
    "Ideogram4, 2048 px": partial(
        ideogram4, 2048, (30,), 2048, **_defaults(diffusers.Ideogram4Transformer2DModel, "llm_features_dim")
    ),
    "HunyuanVideo 1.5, 848 x 480 px, 121 frames": partial(
        called_with, partial(_hunyuan, 480, 121, slots=1000, glyphs=256, vision=729, **HUNYUAN_REAL), width=848
    ),
    "AuraFlow, 1024 px": partial(
        auraflow,
        1024,
        **PROMPT,
        slots=256,
        **_defaults(diffusers.AuraFlowTransformer2DModel, "caption_projection_dim", pos_embed_max_size=9216),
    ),
    "SD3 Medium without T5, 1024 px": partial(
        sd3_without_t5,
        1024,
        **_defaults(diffusers.SD3Transformer2DModel, "out_channels", "caption_projection_dim", **SD3_MEDIUM),
    ),
    "Qwen-Image, 1024 px": partial(
        qwen_image, 1024, **TEMPLATED, **_defaults(diffusers.QwenImageTransformer2DModel, "out_channels")
    ),
    "Flux dev, 1024 px": partial(
        flux, 1024, (512,), (512,), 512, **_defaults(diffusers.FluxTransformer2DModel, guidance_embeds=True)
    ),
    "Flux2 klein base 4B, 1024 px": partial(
        flux2,
        1024,
        **PROMPT,
        slots=512,
        **_defaults(diffusers.Flux2Transformer2DModel, guidance_embeds=False, **KLEIN_4B),
    ),
    "Chroma, 1024 px": partial(chroma, 1024, **PROMPT, slots=512, **_defaults(diffusers.ChromaTransformer2DModel)),
    "Z-Image, 1024 px": partial(z_image, 1024, (30,), (8,), **_defaults(diffusers.ZImageTransformer2DModel)),
    "Lumina2, 1024 px": partial(
        lumina2, 1024, **PROMPT, slots=256, **_defaults(diffusers.Lumina2Transformer2DModel, cap_feat_dim=2304)
    ),
    "LTX-2, 768 x 512 px, 121 frames": partial(
        called_with,
        partial(ltx2, 512, 121, **PROMPT, slots=1024, **LTX2_REAL),
        width=768,
        spatio_temporal_guidance_blocks=[28],
    ),
    "Flux3, 1024 px": partial(
        flux3, 1024, **PROMPT, slots=80, **_defaults(diffusers.Flux3Transformer2DModel, "cond_in_channels")
    ),
    "Sana video 2B, 832 x 480 px, 81 frames": partial(
        called_with,
        partial(sana_video, 480, 81, **PROMPT, slots=300, **SANA_REAL, num_layers=20, mlp_ratio=3.0),
        width=832,
    ),
}
