"""Pipelines whose denoiser is of no supported family, or of one that saves little unless it is offloaded."""

from dataclasses import replace
from functools import partial

import diffusers
import torch

from tests.fixtures import composed_pipelines as composed

from . import parts
from .assembly import Recipe, each, expand, frames, prompts
from .outcomes import CROSS, NO_DENOISER, NOTHING, OTHER_FAMILY
from .parts import SLOTS, WIDTH

RECIPES = {"DiT": Recipe(OTHER_FAMILY, composed.dit)}
_SHORT = {"output_type": "latent", "num_inference_steps": 2, "strength": 1.0}
_SIDES = ("", "negative_")


def _add(names, config=None, inputs=None, outcome=OTHER_FAMILY, prepare=None, **components):
    """`config` is the transformer's. Nothing is decoded, to save time."""
    components, inputs = {"transformer": config or {}} | components, _SHORT | (inputs or {})
    RECIPES.update(each(names, Recipe(outcome, None, components, inputs, prepare)))


def noise_of(*shape):
    return partial(torch.randn, *shape)


def _set(name, value):
    """Replaces a fixed size that the pipeline would scale every input to."""
    return lambda case: setattr(case.pipe, name, value)


def _amplify_video(case):
    """Beside VACE's 64 channels of mask, the tiny autoencoder's 8 would hardly show."""
    case.denoiser.vace_patch_embedding.weight.data[:, :8] *= 1000


def _keep_size(case):
    case.pipe.vae_image_processor.get_default_height_width = lambda *_: (32, 32)


def both_sides(name, value):
    return {f"{side}{name}": value for side in _SIDES}


class _NoGuardrail(torch.nn.Module):
    """Cosmos insists on a checker, and would download its own."""

    device = torch.device("cpu")
    dtype = torch.float32

    def check_text_safety(self, prompt):
        return True


class _Processor:
    """For pipelines that read their vision-language processor when they are built, though given embeddings."""

    def __init__(self):
        self.tokenizer = parts.tokenizer()

    def apply_chat_template(self, *_, **__):
        return [[1]]


_NO_VIDEO = {"video": ...}
_NO_IMAGES = {"image": ..., "video": ...}
_FLOW_SIGMAS = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
_GUIDER = partial(diffusers.ClassifierFreeGuidance, 4.0)
_VISION = {"image_encoder": {}, "feature_extractor": {}}

# Images
_add("Bria", {"in_channels": 16, "pooled_projection_dim": None}, prompts())
_FIBO = {"joint_attention_dim": 2 * WIDTH, "text_encoder_dim": WIDTH}
_add("BriaFibo", _FIBO, prompts())
_add("BriaFiboEdit", _FIBO, prompts() | {"prompt": '{"edit_instruction": "w1 w2"}'})
_add("CogView3Plus CogView4")
_add("CogView4Control", {"in_channels": 8})
_add(
    "ErnieImage",
    {"in_channels": 16, "out_channels": 16},
    both_sides("prompt_embeds", lambda: [torch.randn(7, WIDTH)]),
)
_add(
    "GlmImage",
    {"prior_vq_quantizer_codebook_size": 8},
    {"image": ..., "prior_token_ids": partial(torch.randint, 8, (1, 4))},
    vision_language_encoder=None,
)
_add(
    "HiDreamImage",
    {"patch_size": 2, "caption_channels": [WIDTH] * 2, "text_emb_dim": WIDTH, "llama_layers": (0, 1)},
    both_sides("prompt_embeds_llama3", noise_of(2, 1, SLOTS, WIDTH)),
    prepare=_set("default_sample_size", 4),
)
_HUNYUAN_DIT = {"patch_size": 2, "num_layers": 4, "text_len": SLOTS, "text_len_t5": SLOTS}
_add("HunyuanDiT{,PAG}", _HUNYUAN_DIT)
_add("HunyuanDiTControlNet", _HUNYUAN_DIT, controlnet={"transformer_num_layers": 4})
_add("HunyuanImage", {"rope_axes_dim": (8, 8), "text_embed_2_dim": WIDTH}, guider=_GUIDER)
_add(
    "HunyuanImageRefiner",
    {"in_channels": 16, "out_channels": 8, "patch_size": (1, 1, 1), "guidance_embeds": True},
    guider=_GUIDER,
)
_add("JoyImageEdit", {"rope_dim_list": [4, 6, 6]}, prepare=_keep_size)
_add("Kandinsky3{,Img2Img}", inputs=prompts(), unet={"layers_per_block": 2})
_add("Kandinsky{Prior,V22Prior,V22PriorEmb2Emb}", None, prompts() | {"output_type": "pt"}, NO_DENOISER, **_VISION)
_add("Lumina")
_add("NucleusMoEImage", {"in_channels": 16, "num_experts": 2, "moe_intermediate_dim": WIDTH})
_add("OvisImage", {"in_channels": 16, "out_channels": 16})
_add("PRX", vae=diffusers.AutoencoderKL)
_add("PRXPixel", {"in_channels": 3, "patch_size": 8})
_add("QwenImage21", inputs={"image": ...}, processor=lambda: _Processor())
_SHAP_E = {
    "prior": {
        "num_embeddings": 4,
        "additional_embeddings": 0,
        "added_emb_type": None,
        "encoder_hid_proj_type": None,
        "clip_embed_dim": 2 * WIDTH,
    },
    "scheduler": {"prediction_type": "sample"},
    "shap_e_renderer": None,
}
_add("ShapE", None, {"prompt": "w1 w2"}, NO_DENOISER, **_SHAP_E)
_add("ShapEImg2Img", None, None, NO_DENOISER, **_SHAP_E, image_encoder={})

_SEQUENCES = both_sides("prompt_cu_seqlens", torch.tensor([0, SLOTS], dtype=torch.int32))
_add("Kandinsky5T2V", inputs=_SEQUENCES)
_add("Kandinsky5I2V", {"visual_cond": True}, _SEQUENCES | {"num_frames": 17})  # with fewer, stock returns NaN
_add("Kandinsky5T2I", inputs=_SEQUENCES, prepare=_set("resolutions", [(32, 32)]))
_add("Kandinsky5I2I", {"visual_cond": True}, _SEQUENCES, prepare=_set("resolutions", [(32, 32)]))

# Video
_add("Allegro", {"sample_height": 4, "sample_width": 4, "attention_head_dim": 12, "cross_attention_dim": 24})
_add("AnyFlow", inputs=_NO_VIDEO)
_add("AnyFlowFAR", {"chunk_partition": (1, 1), "rope_max_seq_len": 32}, _NO_VIDEO)
_add(
    "Latte",
    {"patch_size": 2, "out_channels": 8, "norm_type": "ada_norm_single", "video_length": 2},
    {"video_length": 2, "mask_feature": False},
)
_add("Mochi", {"in_channels": 12, "out_channels": 12}, {"num_frames": 7})
_add(
    "MotifVideo{,Image2Video}",
    {"in_channels": 9},
    {"prompt": None},
    scheduler=diffusers.FlowMatchEulerDiscreteScheduler,
    guider=_GUIDER,
)
_add("StableVideoDiffusion", image_encoder={"image_size": 224, "patch_size": 56}, feature_extractor={})

_COG = {"sample_height": 4, "sample_width": 4, "sample_frames": 5, "use_rotary_positional_embeddings": True}
_add("CogVideoX{,VideoToVideo}", _COG)
_add("CogVideoXImageToVideo ConsisID", _COG | {"in_channels": 8})
_add("CogVideoXFunControl", _COG | {"in_channels": 8}, {"control_video": frames()})

_COSMOS = {"safety_checker": _NoGuardrail}
_KARRAS = {"use_karras_sigmas": True}
_add("CosmosTextToWorld", inputs={"num_frames": 9}, **_COSMOS)
_add("CosmosVideoToWorld", {"in_channels": 5}, _NO_VIDEO | {"num_frames": 9}, **_COSMOS)
_add("Cosmos2TextToImage", scheduler=_KARRAS, **_COSMOS)
_add("Cosmos2VideoToWorld", {"in_channels": 5}, _NO_VIDEO, scheduler=_KARRAS, **_COSMOS)
_add("Cosmos2_5_PredictBase", {"in_channels": 5}, _NO_VIDEO, scheduler=_FLOW_SIGMAS, **_COSMOS)

_CLIP = partial(torch.rand, 1, 3, 5, 32, 32)
_add("EasyAnimate", {"patch_size": 2})
_add(
    "EasyAnimateInpaint",
    {"patch_size": 2, "in_channels": 9},
    {"video": _CLIP, "mask_video": partial(torch.rand, 1, 1, 5, 32, 32)},
    prepare=lambda case: case.pipe.vae.register_to_config(cache_mag_vae=True),
)

_HELIOS = _NO_IMAGES | {"height": 64, "width": 64}
_add("Helios", {"rope_dim": (4, 6, 6)}, _HELIOS, scheduler={"stages": 1, "stage_range": [0, 1]})
_add(
    "HeliosPyramid",
    {"rope_dim": (4, 6, 6)},
    _HELIOS | {"pyramid_num_inference_steps_list": [2] * 3},
    scheduler={"gamma": 0.3},
)

_add("HunyuanVideo")
_add("HunyuanSkyreelsImageToVideo", {"in_channels": 8})
_add("HunyuanVideoImageToVideo", {"image_condition_type": "token_replace"})
_add(
    "HunyuanVideoFramepack",
    {"has_image_proj": True, "image_proj_dim": WIDTH, "has_clean_x_embedder": True},
    {"latent_window_size": 2},
    **_VISION,
)

# Models derived from Wan, in classes of their own
_IMAGE_KEYS = {"in_channels": 12, "image_dim": WIDTH, "added_kv_proj_dim": WIDTH}
_add("ChronoEdit", _IMAGE_KEYS, image_encoder={})
_add("SkyReelsV2{,DiffusionForcing,DiffusionForcingImageToVideo}", inputs={"prompt": None}, scheduler=_FLOW_SIGMAS)
_add("SkyReelsV2DiffusionForcingVideoToVideo", inputs={"overlap_history": 5, "num_frames": 9}, scheduler=_FLOW_SIGMAS)
_add(
    "SkyReelsV2ImageToVideo",
    _IMAGE_KEYS,
    scheduler=_FLOW_SIGMAS,
    image_encoder={},
    image_processor=parts.image_processor,
)
_add("WanVACE", {"vace_layers": [0], "vace_in_channels": 72}, None, CROSS, prepare=_amplify_video)
_add(
    "WanAnimate",
    _IMAGE_KEYS
    | {
        "motion_encoder_channel_sizes": {"4": 8, "8": 8},
        "motion_encoder_size": 8,
        "motion_style_dim": 8,
        "motion_dim": 4,
        "motion_encoder_dim": 8,
        "face_encoder_hidden_dim": 8,
        "face_encoder_num_heads": 2,
        "inject_face_latents_blocks": 1,
    },
    {"pose_video": frames(), "face_video": frames(size=8), "segment_frame_length": 5},
    image_encoder={},
)

# Audio
_add(
    "LongCatAudioDiT",
    {"dit_dim": 32, "dit_depth": 1, "dit_heads": 2, "dit_text_dim": WIDTH, "latent_dim": 4},
    prompts() | {"audio_duration_s": 0.5},
    vae={"in_channels": 1, "channels": 4, "latent_dim": 4, "encoder_latent_dim": 8},
    scheduler={},
)

_SAVE_UNDER_OFFLOAD = (
    "ErnieImage GlmImage QwenImage21 Kandinsky5{T2V,I2V,T2I,I2I} Cosmos{,2}VideoToWorld CosmosTextToWorld "
    "Cosmos2TextToImage Cosmos2_5_PredictBase HunyuanVideo{,ImageToVideo} HunyuanSkyreelsImageToVideo WanAnimate"
)
for _name in expand(_SAVE_UNDER_OFFLOAD):
    RECIPES[_name] = replace(RECIPES[_name], outcome=NOTHING)
