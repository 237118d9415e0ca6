"""Pipelines built on `UNet2DConditionModel`."""

from functools import partial

import diffusers
import torch
import transformers
from diffusers.pipelines.kandinsky.text_encoder import MCLIPConfig, MultilingualCLIP

from tests.fixtures.pipelines import noise_image, stable_diffusion, words

from . import parts
from .assembly import Recipe, each, expand, frames, prompts
from .outcomes import CONSTANT, CROSS, FOLDED_KEYS, IMAGE_STAGES, OTHER_FAMILY, left
from .parts import WIDTH

_SD = CROSS | IMAGE_STAGES
_XL = CROSS | FOLDED_KEYS | CONSTANT  # the negative is SDXL's default, all zeros
_OTHER_BLOCKS = left("the UNet has down_block_types=")
_OTHER_PROCESSOR = left("is not a known Stable Diffusion attention processor")

_sd = partial(stable_diffusion, 32, cross_attention_dim=WIDTH)
_xl = partial(_sd, negative=(0,), pipeline="StableDiffusionXLPipeline")
_unclip = partial(_sd, class_embed_type="projection", projection_class_embeddings_input_dim=2 * WIDTH)
_DDIM = {"scheduler": parts.ddim}
_VISION = {"image_encoder": {}, "feature_extractor": {}}
_UNION = {"control_image": frames(2, seed=2), "control_mode": [0, 3]}
_GUESS = {"guess_mode": True, "control_guidance_end": 0.7}
_LATENT_UPSCALER = {
    "in_channels": 8,
    "out_channels": 5,
    "down_block_types": ("KDownBlock2D", *["KCrossAttnDownBlock2D"] * 3),
    "up_block_types": (*["KCrossAttnUpBlock2D"] * 3, "KUpBlock2D"),
    "block_out_channels": (32, 32, 64, 64),
    "layers_per_block": 2,
    "attention_head_dim": 16,
    "mid_block_type": None,
    "norm_num_groups": None,
    "time_embedding_type": "fourier",
    "time_cond_proj_dim": 128 + WIDTH,
    "resnet_time_scale_shift": "scale_shift",
}

RECIPES = {
    **each("StableDiffusion{,Img2Img,Inpaint,Adapter}", Recipe(_SD, _sd)),
    **each("StableDiffusionControlNet{,Img2Img,Inpaint}", Recipe(_SD, _sd)),
    "StableDiffusionControlNet-guess-mode": Recipe(_SD, _sd, inputs=_GUESS),
    **each("StableDiffusion{PAG,PAGImg2Img,PAGInpaint,ControlNetPAG,ControlNetPAGInpaint}", Recipe(CROSS, _sd)),
    "StableDiffusionPAG-first-block": Recipe(CROSS, _sd, {"pag_applied_layers": "down_blocks.0"}),
    **each("StableDiffusionXL{,Img2Img,Inpaint,Adapter,PAG,PAGImg2Img,PAGInpaint}", Recipe(_XL, _xl)),
    "StableDiffusionXLAdapter-ends-early": Recipe(_XL, _xl, inputs={"adapter_conditioning_factor": 0.5}),
    **each("StableDiffusionXLControlNet{,Img2Img,Inpaint,PAG,PAGImg2Img}", Recipe(_XL, _xl)),
    **each("StableDiffusionXLControlNetUnion{,Img2Img,Inpaint}", Recipe(_XL, _xl, inputs=_UNION)),
    "StableDiffusionInstructPix2Pix": Recipe(CROSS, partial(_sd, in_channels=8)),
    "StableDiffusionXLInstructPix2Pix": Recipe(_XL, partial(_xl, in_channels=8)),
    "StableDiffusionDepth2Img": Recipe(
        _SD, partial(_sd, in_channels=5), {"depth_estimator": None}, {"depth_map": partial(torch.rand, 1, 32, 32)}
    ),
    "StableDiffusionImageVariation": Recipe(_SD | CONSTANT, _sd, _VISION),
    "StableDiffusionUpscale": Recipe(
        CROSS, partial(_sd, in_channels=7, num_class_embeds=30), inputs={"image": noise_image(8)}
    ),
    "StableDiffusionLatentUpscale": Recipe(
        _OTHER_BLOCKS,
        None,
        {"unet": _LATENT_UPSCALER, "scheduler": {"prediction_type": "sample"}},
        prompts() | {"image": noise_image(64)},
    ),
    "StableUnCLIP": Recipe(CROSS, _unclip, {"prior_scheduler": diffusers.DDPMScheduler}, prompts()),
    "StableUnCLIPImg2Img": Recipe(CROSS, _unclip, _VISION, prompts()),
    **each("LatentConsistencyModel{,Img2Img}", Recipe(CROSS, partial(_sd, time_cond_proj_dim=8), {"scheduler": {}})),
    "LDMTextToImage": Recipe(
        _SD,
        _sd,
        _DDIM | {"vqvae": diffusers.AutoencoderKL, "bert": transformers.CLIPTextModel, "tokenizer": parts.tokenizer},
        {"prompt": words(7)},
    ),
}


# Kolors projects its text before the blocks read it.
def _pass_pooled_embeddings(case):
    """The pipeline takes them, but does not hand them on."""
    pooled = {name: value for name, value in case.inputs.items() if "pooled" in name}
    case.pipe.encode_prompt = partial(case.pipe.encode_prompt, **pooled)


_PROJECTED = left("encoder_hid_dim_type='text_proj'")
_kolors = partial(_xl, encoder_hid_dim=WIDTH)
RECIPES |= {
    **each("Kolors{,PAG}", Recipe(_PROJECTED, _kolors)),
    "KolorsImg2Img": Recipe(_PROJECTED, _kolors, prepare=_pass_pooled_embeddings),
}


# LEDITS++ swaps the attention processors when it inverts an image.
def invert(case, steps=3):
    case.pipe.invert(noise_image(64), num_inversion_steps=steps, skip=0.0, generator=torch.Generator().manual_seed(0))


_EDITS = {"prompt": ..., "editing_prompt": [words(4), words(2, 1)], "reverse_editing_direction": [False, True]}
_DPM = {"scheduler": partial(diffusers.DPMSolverMultistepScheduler, algorithm_type="sde-dpmsolver++", steps_offset=1)}
_THREE_LEVELS = {  # its masks come from the attention at a quarter of the resolution
    "block_out_channels": (8, 8, 16),
    "down_block_types": ("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
}
_HALVES = {"text_encoder": {"hidden_size": 16}, "text_encoder_2": {"hidden_size": 16, "projection_dim": 16}}
RECIPES |= {
    "LEditsPPStableDiffusion": Recipe(_OTHER_PROCESSOR, partial(_sd, **_THREE_LEVELS), _DPM, _EDITS, invert),
    "LEditsPPStableDiffusionXL": Recipe(_OTHER_PROCESSOR, _xl, _DPM | _HALVES, _EDITS, invert),
}

# AnimateDiff turns the UNet into a model of another class.
_BRIEF = {"num_frames": 2, "video": frames(2), "num_inference_steps": 2, "strength": 1.0, "output_type": "latent"}
_HINTS = _BRIEF | {"conditioning_frames": frames(2, seed=9)}
RECIPES |= {
    **each("AnimateDiff{,PAG,VideoToVideo}", Recipe(OTHER_FAMILY, _sd, _DDIM, _BRIEF)),
    **each("AnimateDiff{,VideoToVideo}ControlNet", Recipe(OTHER_FAMILY, _sd, _DDIM, _HINTS)),
    "AnimateDiffSparseControlNet": Recipe(OTHER_FAMILY, _sd, _DDIM, _BRIEF | {"conditioning_frames": frames(1)}),
    "AnimateDiffSDXL": Recipe(OTHER_FAMILY, _xl, _DDIM, _BRIEF),
}

# DeepFloyd IF and Kandinsky 2 add the text's keys to self-attention.
_ADDED_KEYS = {
    "down_block_types": ("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
    "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
    "up_block_types": ("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
    "attention_head_dim": 16,
    "encoder_hid_dim": WIDTH,
}


def _deepfloyd(name):
    unet = _ADDED_KEYS | {"in_channels": 3, "out_channels": 6, "sample_size": 16}
    unet |= {"addition_embed_type": "text", "addition_embed_type_num_heads": 2}
    inputs = {"height": 16, "width": 16} if name in ("IF", "IFSuperResolution") else {}
    if "SuperResolution" in name:
        unet |= {"in_channels": 6, "class_embed_type": "timestep"}
    return Recipe(_OTHER_BLOCKS, None, {"unet": unet, "scheduler": {"variance_type": "learned_range"}}, inputs)


def _multilingual_clip():
    shape = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 1}
    return MultilingualCLIP(MCLIPConfig(transformerDimSize=WIDTH, imageDimSize=WIDTH, vocab_size=100, **shape))


def _kandinsky(name):
    reads = "image" if "V22" in name else "text_image"
    unet = _ADDED_KEYS | {"out_channels": 8, "addition_embed_type": reads, "encoder_hid_dim_type": f"{reads}_proj"}
    inputs = {"height": 64, "width": 64} | ({} if "V22" in name and "Combined" not in name else prompts())
    if "Inpaint" in name:
        unet["in_channels"] = 9
    if "Controlnet" in name:
        unet |= {"in_channels": 8, "addition_embed_type": "image_hint"}
        inputs["hint"] = partial(torch.rand, 1, 3, 64, 64)
    return Recipe(_OTHER_BLOCKS, None, {"unet": unet, "text_encoder": _multilingual_clip, **_DDIM}, inputs)


RECIPES |= {name: _deepfloyd(name) for name in expand("IF{,Img2Img,Inpainting}{,SuperResolution}")}
RECIPES |= {
    name: _kandinsky(name)
    for name in expand("Kandinsky{,V22}{,Img2Img,Inpaint}{,Combined} KandinskyV22Controlnet{,Img2Img}")
}
