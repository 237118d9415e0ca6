"""Tiny components of any class, from one table of small values by parameter name."""

import inspect

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WIDTH = 32  # of every encoder, and of whatever reads one
SLOTS = 12


def _each(names, value):
    return dict.fromkeys(names.split(), value)


SMALL = {
    **_each("num_layers num_single_layers num_refiner_layers layers_per_block num_res_blocks", 1),
    **_each("depth mmdit_layers num_text_blocks num_visual_blocks", 1),
    **_each("num_attention_heads num_heads num_key_value_heads num_kv_heads norm_num_groups", 2),
    **_each("attention_head_dim head_dim", 16),
    **_each("in_channels out_channels latent_channels", 4),
    **_each("hidden_size ffn_dim intermediate_size time_embed_dim embedding_dim", WIDTH),
    **_each("cross_attention_dim joint_attention_dim caption_channels pooled_projection_dim", WIDTH),
    **_each("text_dim text_embed_dim text_in_dim context_in_dim in_text_dim in_text_dim2", WIDTH),
    **_each("cross_attention_dim_t5 ffn_hidden_size model_dim ff_dim time_dim adaln_lora_dim", WIDTH),
    **_each("axes_dims_rope rope_axes_dim axes_dims", (4, 6, 6)),
    "condition_dim": 4,
    "sample_size": 8,
}
_RGB = {"in_channels": 3, "out_channels": 3}
_NARROW = _RGB | {"block_out_channels": (4,) * 4}
_FOUR_LEVELS = _NARROW | {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
_CAUSAL = {"base_dim": 2, "z_dim": 4, "dim_mult": [1] * 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
_UNET = {
    "block_out_channels": (16, 32),
    "down_block_types": ("CrossAttnDownBlock2D",) * 2,
    "up_block_types": ("CrossAttnUpBlock2D",) * 2,
    "attention_head_dim": 2,
    "num_attention_heads": None,
}
_HINT = {"conditioning_embedding_out_channels": (4, 4, 8, 8)}

# What the table above does not settle.
BY_CLASS = {
    "AutoencoderKL": _FOUR_LEVELS | {"shift_factor": 0.1},
    "AutoencoderKLAllegro": _NARROW,
    "AutoencoderKLCogVideoX": _NARROW,
    "AutoencoderKLCosmos": _RGB | {"encoder_block_out_channels": (8,) * 4, "decode_block_out_channels": (8,) * 4},
    "AutoencoderKLFlux2": _NARROW,
    "AutoencoderKLHunyuanImage": _NARROW | {"block_out_channels": (32,) * 4, "spatial_compression_ratio": 8},
    "AutoencoderKLHunyuanImageRefiner": _RGB | {"block_out_channels": (16,) * 5},
    "AutoencoderKLHunyuanVideo": _NARROW,
    "AutoencoderKLMagvit": _NARROW,
    "AutoencoderKLMochi": {
        **{f"{half}_block_out_channels": (32,) * 4 for half in ("encoder", "decoder")},
        **{"in_channels": 15, "out_channels": 3, "latent_channels": 12, "layers_per_block": (1,) * 5},
    },
    "AutoencoderKLQwenImage": _CAUSAL,
    "AutoencoderKLQwenImage21": _CAUSAL | {"decoder_base_dim": 2, "dim_mult": [1] * 5},
    "AutoencoderKLTemporalDecoder": _FOUR_LEVELS | {"block_out_channels": (32,) * 4},
    "AutoencoderKLWan": _CAUSAL | _RGB,
    "ControlNetModel": _HINT,
    "ControlNetUnionModel": _HINT | {"num_trans_channel": 16, "num_trans_head": 2, "num_proj_channel": 16},
    "MotionAdapter": {"motion_layers_per_block": 1, "motion_num_attention_heads": 2, "motion_norm_num_groups": 2},
    "Kandinsky3UNet": {"block_out_channels": (8, 16), "groups": 2, "attention_head_dim": 4, "encoder_hid_dim": WIDTH},
    "PRXTransformer2DModel": {"axes_dim": [8, 8]},
    "PriorTransformer": {"num_embeddings": SLOTS},
    "SparseControlNetModel": {"down_block_types": ("CrossAttnDownBlockMotion",) * 2, "motion_num_attention_heads": 2},
    "T2IAdapter": {"in_channels": 3, "channels": (16, 32)},
    "UNet2DConditionModel": _UNET,
    "UNetSpatioTemporalConditionModel": {
        "in_channels": 8,
        "block_out_channels": (32, 32),
        "down_block_types": ("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
        "up_block_types": ("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
    },
    "VQModel": _FOUR_LEVELS,
}
_ENCODER = {
    **_each("hidden_size intermediate_size projection_dim d_model d_ff", WIDTH),
    **_each("num_hidden_layers num_layers num_attention_heads num_key_value_heads num_heads", 2),
    **_each("head_dim d_kv patch_size", 16),
    **{"vocab_size": 100, "image_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}


def model(kind, like=None, **config):
    """`like` is the config of the denoiser that a side network must fit."""
    if issubclass(kind, transformers.PreTrainedModel):
        names = inspect.signature(kind.config_class).parameters
        return kind(kind.config_class(**{name: _ENCODER[name] for name in names if name in _ENCODER} | config))
    known = SMALL | dict(like or {}) | BY_CLASS.get(kind.__name__, {})
    return kind(**{name: known[name] for name in inspect.signature(kind.__init__).parameters if name in known} | config)


def tokenizer(**settings):
    vocabulary = ["<pad>", "<unk>", "</s>", *(f"w{index}" for index in range(90))]
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>", model_max_length=SLOTS, **settings
    )


def image_processor():
    return transformers.CLIPImageProcessorPil(size=32, crop_size=32)


def ddim():
    return diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)


def component(kind, like=None, **config):
    if "Tokenizer" in kind.__name__:
        return tokenizer()
    if "ImageProcessor" in kind.__name__:
        return image_processor()
    if kind.__name__ == "KarrasDiffusionSchedulers":
        return ddim()
    return model(kind, like, **config) if issubclass(kind, torch.nn.Module) else kind(**config)


@torch.no_grad()
def wake(module):
    """Fresh gates and zero convolutions hide their inputs, and fresh norms hide the use of a wrong one."""
    for name, weight in module.named_parameters():
        if weight.ndim == 1:
            weight += 0.1 * torch.randn_like(weight)
        elif not weight.any() or "cond_embedding" in name:  # at the default scale a hint fades out on its way
            torch.nn.init.kaiming_normal_(weight)
