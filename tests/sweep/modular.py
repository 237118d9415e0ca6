"""Modular pipelines. Each runs the denoising blocks of its class's default, on what its encoders would give them."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import diffusers
import torch

from tests.fixtures import joint_pipelines as joint
from tests.fixtures import more_pipelines as more
from tests.fixtures import offloaded_pipelines as offloaded
from tests.fixtures import pipelines
from tests.fixtures.composed_pipelines import ModularCase, silence

from . import parts
from .assembly import each, frames
from .others import both_sides, noise_of
from .outcomes import (
    CONSTANT,
    CROSS,
    FOLDED_KEYS,
    FOLDED_TOKENS,
    IMAGE_KEYS,
    IMAGE_STAGES,
    MASKED,
    NOTHING,
    OTHER_FAMILY,
    PACKED,
    PADDING,
    PREFIX,
    TEXT_STAGES,
    Outcome,
)
from .parts import WIDTH


@dataclass
class Blocks:
    """As `Recipe`, but that every value of `parts` is the config of the class that the blocks name, or a function."""

    outcome: Outcome
    base: Any = None
    parts: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    keeps: str = ""  # blocks to run beside "denoise"
    config: dict[str, Any] = field(default_factory=dict)  # of the pipeline
    output: str = "latents"


def assemble(name, recipe):
    torch.manual_seed(0)
    kind = getattr(diffusers, f"{name}Pipeline")
    blocks, base = getattr(diffusers, kind.default_blocks_name)(), recipe.base and recipe.base()
    hints = {spec.name: spec.type_hint for spec in blocks.expected_components}
    for spare in blocks.sub_blocks.keys() - {"denoise", *recipe.keeps.split()}:
        blocks.sub_blocks.pop(spare)
    silence(blocks)
    pipe = kind(blocks)

    lent = base.pipe.components if base else {}
    found = {name: part for name, part in lent.items() if name in hints and part is not None}
    for name, given in recipe.parts.items():
        found[name] = given() if callable(given) else parts.component(hints[name], **given)
    for part in found.values():
        if isinstance(part, torch.nn.Module):
            parts.wake(part)
    # The autoencoders have left with their blocks, but the pipeline still reads its sizes from them.
    vars(pipe).update({name: found.pop(name) for name in found.keys() - set(pipe.component_names)})
    pipe.update_components(**found, **recipe.config)

    taken = {each.name for each in blocks.inputs}
    known = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 3} | (base.inputs if base else {})
    inputs = {name: value for name, value in known.items() if name in taken and value is not None} | recipe.inputs
    inputs = {name: value() if callable(value) else value for name, value in inputs.items() if value is not ...}
    return _Case(pipe, inputs | {"output": recipe.output})


class _Case(ModularCase):
    def __call__(self, **changes):
        torch.manual_seed(0)
        with torch.compiler.set_stance("force_eager"):  # Wan-Animate-2 would compile its attention mask
            return self.pipe(**self.inputs | {"generator": torch.Generator().manual_seed(0)} | changes)


def _text(*rows):
    return {"prompt_embeds": noise_of(*rows, 7, WIDTH), "negative_prompt_embeds": noise_of(*rows, 3, WIDTH)}


_GUIDED = {"guider": partial(diffusers.ClassifierFreeGuidance, 4.0)}
_PADDED = both_sides("prompt_embeds", noise_of(1, 7, WIDTH))
_SIGMAS = {"sigmas": [1.0, 0.6, 0.3], "num_inference_steps": ...}
_SIGMAS_TO_ZERO = _SIGMAS | {"sigmas": [1.0, 0.6, 0.3, 0.0]}

# Images
_flux = partial(joint.flux, 32, in_channels=64)
_qwen = partial(joint.qwen_image, 32, slots=12, in_channels=64)
_QWEN_IMAGE = noise_of(1, 16, 1, 4, 4)
_QWEN_21 = {"transformer": {}, "scheduler": {}, "vae": {}}
_QWEN_21_TEXT = {
    "prompt_embeds": noise_of(1, 7, WIDTH),
    "prompt_embeds_mask": torch.ones(1, 7, dtype=torch.long),
    "image_pad_mask": torch.zeros(1, 7, dtype=torch.bool),
}
RECIPES = {
    "Anima": Blocks(NOTHING, offloaded.anima),
    "ErnieImage": Blocks(NOTHING, partial(offloaded.swept, "ErnieImage")),
    "Flux": Blocks(NOTHING, _flux),
    "FluxKontext": Blocks(NOTHING, _flux, inputs={"image_latents": noise_of(1, 16, 4, 4), "max_area": 32**2}),
    "Flux2": Blocks(NOTHING, partial(more.flux2, guidance_embeds=True)),
    "Flux2Klein": Blocks(NOTHING, more.flux2),
    "Flux2KleinBase": Blocks(PACKED, more.flux2),
    "Flux3": Blocks(TEXT_STAGES | IMAGE_STAGES, more.flux3),
    "Flux3Distilled": Blocks(NOTHING, partial(more.flux3, flow_map=True)),
    "Ideogram4": Blocks(
        TEXT_STAGES | PADDING, joint.ideogram4, inputs={"guidance_schedule": [4.0] * 3}, keeps="text_encoder"
    ),
    "Krea2": Blocks(TEXT_STAGES | PADDING | PACKED, more.krea2),
    "Krea2Turbo": Blocks(TEXT_STAGES | PADDING, more.krea2),
    "QwenImage": Blocks(PADDING | PACKED, _qwen),
    "QwenImageEdit": Blocks(PADDING | PACKED, _qwen, inputs={"image_latents": _QWEN_IMAGE}),
    "QwenImageEditPlus": Blocks(
        PADDING | PACKED,
        partial(_qwen, zero_cond_t=True),
        inputs={"image_latents": lambda: [_QWEN_IMAGE(), _QWEN_IMAGE()]},
    ),
    "QwenImageLayered": Blocks(
        PADDING | PACKED,
        partial(_qwen, use_additional_t_cond=True, use_layer3d_rope=True),
        inputs={"image_latents": noise_of(1, 1, 16, 4, 4), "layers": 2},
    ),
    "QwenImage21": Blocks(
        NOTHING,
        parts=_QWEN_21 | _GUIDED,
        inputs=_QWEN_21_TEXT | {f"negative_{name}": value for name, value in _QWEN_21_TEXT.items()},
    ),
    "QwenImage21Turbo": Blocks(NOTHING, parts=_QWEN_21, inputs=_QWEN_21_TEXT | _SIGMAS),
    "StableDiffusion3": Blocks(FOLDED_TOKENS, partial(more.sd3_without_t5, 32, (7,), (7,), 24, in_channels=16)),
    "StableDiffusionXL": Blocks(CROSS, partial(pipelines.stable_diffusion, 32, pipeline="StableDiffusionXLPipeline")),
    # Its own guider is off, as Qwen-Image 2.1's is.
    "ZImage": Blocks(TEXT_STAGES | IMAGE_STAGES, partial(joint.z_image, 128, (40,)), _GUIDED),
}

# MiniMax-H3, and the models derived from it
RECIPES |= {
    **each("MiniMaxH3 PikaH3Flex", Blocks(NOTHING, offloaded.minimax_h3, inputs={"num_frames": ...})),
    "MiniMaxH3Image": Blocks(NOTHING, partial(offloaded.minimax_h3, image=True)),
    "PH3Image": Blocks(NOTHING, offloaded.minimax_h3, inputs=_SIGMAS_TO_ZERO),
}

# Video
_NO_CHECKER = {"enable_safety_checker": False}
_CONNECTED = {
    "connector_prompt_embeds": noise_of(1, 12, 24),
    "connector_audio_prompt_embeds": noise_of(1, 12, 24),
    "connector_attention_mask": torch.ones(1, 12),
}
_BOTH_CONNECTED = _CONNECTED | {f"negative_{name}": value for name, value in _CONNECTED.items()}
_GUIDERS = dict.fromkeys(("guider", "audio_guider"), partial(diffusers.LTX2Guidance, 3.0, 1.0, 3.0, 0.7, [1]))
_HELIOS = {"transformer": {"rope_dim": (4, 6, 6)}, "vae": {}}
_CHUNK = _PADDED | {"height": 64, "width": 64, "history_sizes": [4, 2, 1], "num_latent_frames_per_chunk": 2}
_PYRAMID = _CHUNK | {"pyramid_num_inference_steps_list": [2] * 3}
_S2V = {"in_visual_dim": 4, "out_visual_dim": 4, "in_audio_dim": WIDTH, "num_audio_blocks": 1}
_S2V |= {"frame_buckets": (1, 2, 4), "audio_inject_layers": (0,)}
_SPEECH = {
    "prompt_embeds": noise_of(7, WIDTH),
    "pooled_prompt_embeds": noise_of(1, WIDTH),
    "reference_latents": noise_of(1, 8, 8, 4),
    "audio_embeds": noise_of(28, WIDTH),
    "num_chunks": 2,
    "num_latent_frames": 7,
    "num_inference_steps": 4,
}
RECIPES |= {
    "Cosmos3Omni": Blocks(PREFIX | PACKED, pipelines.cosmos3, keeps="text_encoder", config=_NO_CHECKER),
    "Cosmos3Distilled": Blocks(
        PREFIX,
        pipelines.cosmos3,
        {"scheduler": {}},
        {"num_inference_steps": ...},
        "text_encoder",
        _NO_CHECKER | {"distilled_sigmas": [1.0, 0.9, 0.8, 0.6, 0.4, 0.2]},
    ),
    "Echo": Blocks(NOTHING, joint.ltx2, inputs=_CONNECTED | _SIGMAS_TO_ZERO),
    "Helios": Blocks(
        OTHER_FAMILY,
        None,
        _HELIOS | {"scheduler": {"stages": 1, "stage_range": [0, 1]}},
        _CHUNK,
        output="latent_chunks",
    ),
    "HeliosPyramid": Blocks(  # its own guider would zero the first steps
        OTHER_FAMILY, None, _HELIOS | _GUIDED | {"scheduler": {"gamma": 0.3}}, _PYRAMID, output="latent_chunks"
    ),
    "HeliosPyramidDistilled": Blocks(
        OTHER_FAMILY,
        None,
        _HELIOS | {"scheduler": partial(diffusers.HeliosDMDScheduler, gamma=0.3)},
        _PYRAMID,
        output="latent_chunks",
    ),
    "HunyuanVideo15": Blocks(PADDING, joint.hunyuan_video15, inputs={"batch_size": 1}),
    "KandinskyS2V": Blocks(
        OTHER_FAMILY,
        None,
        {"transformer": _S2V, "scheduler": {}},
        _SPEECH | _text() | both_sides("pooled_prompt_embeds", noise_of(1, WIDTH)),
        output="latent_chunks",
    ),
    "KandinskyS2VDistilled": Blocks(
        OTHER_FAMILY,
        None,
        {"transformer": _S2V | {"out_visual_dim": 8}, "scheduler": {"n_grid": 2, "num_policy_substeps": 8}},
        _SPEECH,
        output="latent_chunks",
    ),
    "LTX": Blocks(CROSS | MASKED | CONSTANT, pipelines.ltx),
    **each(
        "LTX{2,25}",
        Blocks(NOTHING, joint.ltx2, _GUIDERS, _BOTH_CONNECTED | {"batch_size": 1, "dtype": torch.float32}),
    ),
    "PAN2": Blocks(
        OTHER_FAMILY, None, {"transformer": {"in_channels": 97, "out_channels": 48}, "scheduler": {}}, _text(1)
    ),
}

# Wan
_WAN = CROSS | FOLDED_KEYS | PACKED
_wan_image = partial(pipelines.wan, pipeline="WanImageToVideoPipeline")
_FIRST_FRAME = {"image_condition_latents": noise_of(1, 20, 2, 4, 4)}
_BOUNDARY = {"boundary_ratio": 0.6}
_vace = partial(parts.model, diffusers.WanVACETransformer3DModel, vace_layers=[0], vace_in_channels=72)
_ANIMATE = Blocks(
    OTHER_FAMILY,
    partial(pipelines.wan, slots=12),
    {
        "transformer": {"dim": WIDTH, "text_dim": 24, "text_len": 12},
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler,
    },
    {
        "reference_image_latents": noise_of(20, 1, 4, 4),
        "driving_video_pixels": noise_of(1, 3, 5, 32, 32),
        "prompt_ref_embeds": noise_of(1, 12, 24),
        "condition_clip_context": noise_of(1, 257, 1280),
        "denoiser_input_fields": lambda: {"encoder_hidden_states_image": torch.randn(1, 257, 1280)},
        "segment_frame_length": 5,
        "effective_segment": 4,
        "num_segments": 1,
    },
    output="segment_frames",
)
RECIPES |= {
    "Wan": Blocks(_WAN, pipelines.wan),
    "WanImage2Video": Blocks(_WAN | IMAGE_KEYS, _wan_image, inputs=_FIRST_FRAME | {"image_embeds": noise_of(1, 5, 8)}),
    "Wan22": Blocks(_WAN, partial(pipelines.wan, two_stage=True), config=_BOUNDARY),
    "Wan22Image2Video": Blocks(_WAN, partial(_wan_image, two_stage=True), inputs=_FIRST_FRAME, config=_BOUNDARY),
    "Wan22Vace": Blocks(
        CROSS,
        None,
        {
            **dict.fromkeys(("transformer", "transformer_2"), _vace),
            **{"vae": {}, "scheduler": {"prediction_type": "flow_prediction", "use_flow_sigmas": True}},
        },
        _PADDED | {"video": frames(), "num_inference_steps": 4},
        "vace_encoder",
        _BOUNDARY,
    ),
    **each("WanAnimate2{,Distilled}", _ANIMATE),
}

# Audio
RECIPES["MiniMaxMusic3"] = Blocks(
    OTHER_FAMILY,
    None,
    {
        "transformer": {"condition_dim": WIDTH, "ff_inner_dim": WIDTH, "rotary_dim": 8},
        "condition_encoder": {"condition_hidden_dim": WIDTH, "num_condition_layers": 2, "out_dim": WIDTH},
        "scheduler": {"num_train_timesteps": 1, "invert_sigmas": True},
    },
    {"frame_hiddens": noise_of(1, 6, 2 * WIDTH)},
    output="latent_chunks",
)
