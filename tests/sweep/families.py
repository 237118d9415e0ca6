"""Pipelines built on a transformer of a supported family."""

from functools import partial

import diffusers
import torch
import transformers
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from diffusers.pipelines.ltx2.pipeline_ltx2_hdr_lora import LTX2HDRReferenceCondition
from diffusers.pipelines.ltx2.pipeline_ltx2_ic_lora import LTX2ReferenceCondition

from tests.fixtures import joint_pipelines as joint
from tests.fixtures import more_pipelines as more
from tests.fixtures import pipelines
from tests.fixtures.pipelines import noise_image, words

from .assembly import Recipe, each, frames, prompts
from .outcomes import (
    CONSTANT,
    CROSS,
    FOLDED_KEYS,
    FOLDED_TOKENS,
    IMAGE_KEYS,
    IMAGE_STAGES,
    MASKED,
    NOTHING,
    PACKED,
    PADDING,
    PREFIX,
    TEXT_STAGES,
    left,
)
from .parts import WIDTH

_MASKED_CROSS = CROSS | MASKED | CONSTANT
_VISION = {"image_encoder": {}, "feature_extractor": {}}

RECIPES = {
    "AuraFlow": Recipe(FOLDED_TOKENS, more.auraflow),
    "Cosmos3Omni": Recipe(PREFIX | PACKED, pipelines.cosmos3, inputs={"image": ..., "video": ...}),
    "Cosmos3Omni-image": Recipe(PREFIX | PACKED, pipelines.cosmos3, inputs={"video": ..., "num_frames": 5}),
    "Cosmos3Omni-video": Recipe(PREFIX | PACKED, pipelines.cosmos3, inputs={"image": ..., "num_frames": 9}),
    "HunyuanVideo15": Recipe(PADDING, joint.hunyuan_video15),
    "HunyuanVideo15ImageToVideo": Recipe(
        PADDING, partial(joint.hunyuan_video15, task_type="i2v", image_embed_dim=WIDTH, target_size=32), _VISION
    ),
    "Ideogram4": Recipe(TEXT_STAGES | PADDING, joint.ideogram4),
    "Krea2": Recipe(TEXT_STAGES | PADDING | PACKED, more.krea2),
    "Lumina2": Recipe(TEXT_STAGES | IMAGE_STAGES | PADDING | PACKED, joint.lumina2),
    "OmniGen": Recipe(PREFIX | PADDING, partial(pipelines.omnigen, images=1)),
    "PixArtAlpha": Recipe(_MASKED_CROSS, partial(pipelines.pixart, pipeline="PixArtAlphaPipeline")),
    **each("PixArtSigma{,PAG}", Recipe(_MASKED_CROSS, pipelines.pixart)),
}


# Flux, Flux2 and Chroma
def _channels(count):
    """Flux Control and Fill take their images as further channels."""
    return {"transformer": {"in_channels": count, "out_channels": 16, "guidance_embeds": True}}


def _declare_no_guidance_embedding(case):
    case.denoiser.register_to_config(guidance_embeds=False)  # read by the pipeline, but not a parameter of the model


_flux = partial(joint.flux, 32)
_CLOZE = {
    "prompt": ...,
    "task_prompt": words(4),
    "content_prompt": words(3, 1),
    "image": [frames(2), [noise_image(32, 3), None]],
}
_CLOZE_PARTS = _channels(288) | {"resolution": 32}
_REFERENCE = {"image_reference": noise_image(64, 4)}
RECIPES |= {
    **each("Flux{,Img2Img,Inpaint,Kontext,KontextInpaint,ControlNet}", Recipe(PACKED, _flux)),
    "FluxKontextInpaint-reference": Recipe(PACKED, _flux, inputs=_REFERENCE),
    "FluxControlNet-ends-early": Recipe(PACKED, _flux, inputs={"control_guidance_end": 0.5, "num_inference_steps": 5}),
    **each("FluxControlNet{Img2Img,Inpaint}", Recipe(NOTHING, _flux)),
    **each("FluxControl{,Img2Img,Inpaint}", Recipe(NOTHING, parts=_channels(32))),
    "FluxFill": Recipe(NOTHING, parts=_channels(288)),
    "VisualCloze": Recipe(NOTHING, None, _CLOZE_PARTS, _CLOZE | {"upsampling_height": 32, "upsampling_width": 32}),
    "VisualClozeGeneration": Recipe(NOTHING, None, _CLOZE_PARTS, _CLOZE),
    "Flux2": Recipe(NOTHING, partial(more.flux2, guidance_embeds=True)),
    **each("Flux2Klein{,Inpaint}", Recipe(PACKED, more.flux2)),
    "Flux2KleinInpaint-reference": Recipe(PACKED, more.flux2, inputs=_REFERENCE),
    **each("Chroma{,Img2Img}", Recipe(PACKED, more.chroma)),
    "ChromaInpaint": Recipe(PACKED, more.chroma, prepare=_declare_no_guidance_embedding),
}

# LTX and LTX-2
_ltx_with_encoder = partial(pipelines.ltx, caption_channels=WIDTH)
_WINDOWS = {"num_frames": 33, "temporal_tile_size": 24, "temporal_overlap": 8, "output_type": "latent"}
_CLIP = frames(9, 64)
RECIPES |= {
    **each("LTX{,ImageToVideo}", Recipe(_MASKED_CROSS, pipelines.ltx)),
    "LTXCondition": Recipe(_MASKED_CROSS, pipelines.ltx, inputs={"video": ...}),
    "LTXCondition-video": Recipe(_MASKED_CROSS, pipelines.ltx, inputs={"image": ..., "video": _CLIP, "num_frames": 17}),
    "LTXI2VLongMultiPrompt": Recipe(
        CROSS | MASKED,
        _ltx_with_encoder,
        inputs=prompts() | _WINDOWS | {"prompt": f"{words(7)} | {words(4, 2)}", "cond_image": noise_image(64)},
    ),
    "LTX2": Recipe(IMAGE_STAGES, joint.ltx2),
    "LTX2ImageToVideo": Recipe(IMAGE_STAGES, joint.ltx2, inputs={"image_crf": 0}),
    "LTX2Condition": Recipe(IMAGE_STAGES, joint.ltx2, inputs={"conditions": [LTX2VideoCondition(_CLIP[0], crf=0)]}),
    "LTX2InContext": Recipe(IMAGE_STAGES, joint.ltx2, inputs={"reference_conditions": [LTX2ReferenceCondition(_CLIP)]}),
    "LTX2InContext-masked": Recipe(
        IMAGE_STAGES,
        joint.ltx2,
        inputs={"reference_conditions": [LTX2ReferenceCondition(_CLIP)], "conditioning_attention_strength": 0.5},
    ),
    "LTX2HDR": Recipe(IMAGE_STAGES, joint.ltx2, inputs={"reference_conditions": [LTX2HDRReferenceCondition(_CLIP)]}),
    "LTX2DFR": Recipe(
        NOTHING,
        partial(joint.ltx2, frames=25, use_keyframes_abs_pos_embedding=True),
        inputs={"sigmas": [1, 0.6, 0.3]},
    ),
}


# Qwen-Image. The editing pipelines scale their images to a megapixel, with no option not to.
def _skip_caption(case):
    case.pipe.get_image_caption = lambda *_, **__: None


_qwen = partial(joint.qwen_image, 32, slots=12)
_OWN_SIZE = {"calculate_dimensions": lambda *_: (32, 32)}
_UNPACKED = PADDING | left("the branches cannot be packed, since they are given different arguments")
RECIPES |= {
    **each("QwenImage{,Img2Img,Inpaint}", Recipe(PADDING | PACKED, _qwen)),
    "QwenImageControlNet": Recipe(_UNPACKED, _qwen),
    "QwenImageControlNetInpaint": Recipe(_UNPACKED, _qwen, {"controlnet": {"extra_condition_channels": 4}}),
    **each(
        "QwenImageEdit{,Inpaint}",
        Recipe(PADDING | PACKED, _qwen, patches={"calculate_dimensions": lambda *_: (32, 32, None)}),
    ),
    "QwenImageEditPlus": Recipe(
        PADDING | PACKED, partial(_qwen, zero_cond_t=True), inputs={"image": frames(2)}, patches=_OWN_SIZE
    ),
    "QwenImageLayered": Recipe(
        PADDING | PACKED,
        partial(_qwen, use_additional_t_cond=True, use_layer3d_rope=True),
        {"text_encoder": transformers.CLIPTextModel},  # only its dtype is read
        {"layers": 2},
        _skip_caption,
        _OWN_SIZE,
    ),
}

# Sana
_sprint = partial(pipelines.sana, guidance_embeds=True)
RECIPES |= {
    **each("Sana{,ControlNet,PAG}", Recipe(_MASKED_CROSS, pipelines.sana)),
    **each(
        "SanaSprint{,Img2Img}",
        Recipe(CROSS | MASKED, _sprint, {"scheduler": diffusers.SCMScheduler}, {"intermediate_timesteps": None}),
    ),
    "SanaVideo": Recipe(_MASKED_CROSS, more.sana_video),
    "SanaImageToVideo": Recipe(
        _MASKED_CROSS, more.sana_video, {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler}
    ),
}

# SD3
_sd3 = partial(more.sd3_without_t5, 32, (7,), (7,), 24, in_channels=16)
_SKIPS = {"skip_guidance_layers": [1], "skip_layer_guidance_stop": 0.9, "num_inference_steps": 4}
RECIPES |= {
    **each("StableDiffusion3{,Img2Img,Inpaint,ControlNet}", Recipe(FOLDED_TOKENS, _sd3)),
    "StableDiffusion3-skips-layers": Recipe(FOLDED_TOKENS, _sd3, inputs=_SKIPS),
    "StableDiffusion3ControlNetInpainting": Recipe(
        FOLDED_TOKENS, _sd3, {"controlnet": {"extra_conditioning_channels": 1}}
    ),
    **each("StableDiffusion3PAG{,Img2Img}", Recipe(left("PAGCFGJointAttnProcessor2_0 is not a known"), _sd3)),
}

# Wan
_WAN = CROSS | FOLDED_KEYS | PACKED
_wan_image = partial(pipelines.wan, pipeline="WanImageToVideoPipeline")
RECIPES |= {
    **each("Wan{,VideoToVideo}", Recipe(_WAN, pipelines.wan)),
    "WanImageToVideo": Recipe(_WAN | IMAGE_KEYS, _wan_image),
    "WanImageToVideo-last-frame": Recipe(
        CROSS | FOLDED_KEYS | IMAGE_KEYS | left("encoder_hidden_states_image has 2 rows"),
        partial(_wan_image, pos_embed_seq_len=10),
        inputs={"last_image": noise_image(32, 5)},
    ),
    "LucyEdit": Recipe(_WAN, partial(pipelines.wan, in_channels=32)),
}


# Z-Image. Its ControlNet runs the denoiser's own refiners, which are shared stages.
def _z_controlnet(channels, refiner=None):
    places = {"control_layers_places": [0, 1], "control_refiner_layers_places": [0]}
    return {"controlnet": places | {"control_in_dim": channels, "add_control_noise_refiner": refiner}}


def _encode_in_fp32(case):
    case.pipe.vae.encoder.register_forward_pre_hook(lambda _, args: args[0].float())  # the pipeline casts to bf16


_z_image = partial(joint.z_image, 128, (40,))
_STAGES = TEXT_STAGES | IMAGE_STAGES
RECIPES |= {
    **each("ZImage{,Img2Img,Inpaint}", Recipe(_STAGES, _z_image)),
    "ZImageControlNet": Recipe(_STAGES, _z_image, _z_controlnet(4)),
    "ZImageControlNetInpaint": Recipe(_STAGES, _z_image, _z_controlnet(9, "control_noise_refiner")),
    "ZImageOmni": Recipe(
        left("Z-Image was given input images"),
        partial(_z_image, siglip_feat_dim=WIDTH),
        {"siglip": {}, "siglip_processor": partial(transformers.Siglip2ImageProcessorPil, max_num_patches=16)},
        {
            "prompt_embeds": lambda: [[torch.randn(length, 24) for length in (5, 9)]],
            "negative_prompt_embeds": lambda: [[torch.randn(length, 24) for length in (5, 2)]],
        },
        _encode_in_fp32,
    ),
}
