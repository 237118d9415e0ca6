"""Stock pipeline classes with random weights, and inputs to call them with.

The defaults are tiny, for tests; extra keywords go to the denoiser's config. The autoencoders are always tiny, and
prompts are given as embeddings wherever the pipeline allows it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import CLIPImageProcessorPil, CLIPVisionConfig, CLIPVisionModel, PreTrainedTokenizerFast

Lengths = Sequence[int]


@dataclass
class Case:
    pipe: Any
    inputs: dict[str, Any]

    def __post_init__(self) -> None:
        self.pipe.set_progress_bar_config(disable=True)
        for component in self.pipe.components.values():
            if isinstance(component, torch.nn.Module):
                component.eval()

    @property
    def denoiser(self) -> Any:
        return self.pipe.unet if hasattr(self.pipe, "unet") else self.pipe.transformer

    def __call__(self, **changes: Any) -> Any:
        torch.manual_seed(0)  # some pipelines sample their image latents without the generator
        defaults = {"num_inference_steps": 3, "generator": torch.Generator().manual_seed(0), "output_type": "np"}
        return self.pipe(**{**defaults, **self.inputs, **changes})[0]

    def to(self, device: str, dtype: torch.dtype) -> "Case":
        for component in self.pipe.components.values():
            if isinstance(component, torch.nn.Module):
                torch.nn.Module.to(component, device, dtype)  # diffusers' own `to` logs a warning per cast
        for name, value in self.inputs.items():
            if isinstance(value, torch.Tensor):
                self.inputs[name] = value.to(device, dtype if value.is_floating_point() else None)
        return self


def picture(size: int, seed: int = 0) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size, size, 3), dtype=np.uint8))


def words(count: int, seed: int = 0) -> str:
    return " ".join(f"w{index}" for index in np.random.default_rng(seed).integers(0, 90, count))


def embeddings(prompt: Lengths, negative: Lengths, slots: int, width: int, masked: bool) -> dict[str, Any]:
    """Rows of `slots` tokens. Those past a row's length are either masked noise or unmasked zeros."""
    inputs: dict[str, Any] = {"negative_prompt": None}
    for prefix, lengths in (("", prompt), ("negative_", negative)):
        mask = torch.arange(slots) < torch.tensor(lengths)[:, None]
        noise = torch.randn(len(lengths), slots, width)
        inputs[f"{prefix}prompt_embeds"] = noise if masked else noise * mask[..., None]
        if masked:
            inputs[f"{prefix}prompt_attention_mask"] = mask.long()
    return inputs


def _tokenizer() -> Any:
    vocabulary = ["<unk>", "<s>", "</s>", "<|vision_start|>", *(f"w{index}" for index in range(90))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=template)


def _image_vae() -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(4, 4, 8, 8),
        norm_num_groups=2,
    )


def _video_vae(channels: int) -> Any:
    statistics = {"latents_mean": [0.0] * channels, "latents_std": [1.0] * channels}
    return diffusers.AutoencoderKLWan(base_dim=2, z_dim=channels, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)


def omnigen(size: int = 32, images: int = 0, prompt: int = 6, **config: Any) -> Case:
    config = {
        "hidden_size": 32,
        "num_attention_heads": 2,
        "intermediate_size": 48,
        "num_layers": 2,
        "vocab_size": 100,
        "pad_token_id": 2,
        "pos_embed_max_size": 64,
    } | config
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    factors = {"short_factor": [1.1] * half, "long_factor": np.linspace(2, 9, half).tolist()}
    model = diffusers.OmniGenTransformer2DModel(
        num_key_value_heads=config["num_attention_heads"], rope_scaling=factors, **config
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True, num_train_timesteps=1)
    tags = "".join(f" <img><|image_{index + 1}|></img> and" for index in range(images))
    inputs = {"prompt": words(prompt) + tags, "height": size, "width": size}
    if images:
        inputs["input_images"] = [picture(size, seed) for seed in range(images)]
    return Case(diffusers.OmniGenPipeline(model, scheduler, _image_vae(), _tokenizer()), inputs)


def cosmos3(size: int = 32, prompt: int = 11, negative: int = 4, **config: Any) -> Case:
    config = {
        "hidden_size": 32,
        "head_dim": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "latent_channel": 4,
        "vocab_size": 100,
        "rope_axes_dim": [4, 2, 2],
    } | config
    model = diffusers.Cosmos3OmniTransformer(patch_latent_dim=4 * config["latent_channel"], **config)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipe = diffusers.Cosmos3OmniPipeline(
        model, _tokenizer(), _video_vae(config["latent_channel"]), scheduler, enable_safety_checker=False
    )
    text = {"prompt": words(prompt - 2), "negative_prompt": words(negative - 2, 1)}  # two special tokens are added
    plain = {"use_system_prompt": False, "add_resolution_template": False, "add_duration_template": False}
    return Case(pipe, {**text, **plain, "height": size, "width": size, "num_frames": 1})


def sana(size: int = 32, prompt: Lengths = (7,), negative: Lengths = (1,), slots: int = 12, **config: Any) -> Case:
    config = {
        "in_channels": 4,
        "num_attention_heads": 4,
        "attention_head_dim": 8,
        "num_cross_attention_heads": 2,
        "num_layers": 2,
        "caption_channels": 24,
    } | config
    width = config["num_attention_heads"] * config["attention_head_dim"]
    model = diffusers.SanaTransformer2DModel(
        out_channels=config["in_channels"],
        cross_attention_dim=width,
        cross_attention_head_dim=width // config["num_cross_attention_heads"],
        **config,
    )
    shape = {"block_out_channels": (4, 8, 32, 32), "layers_per_block": (1,) * 4, "qkv_multiscales": ((),) * 4}
    halves = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in shape.items()}
    vae = diffusers.AutoencoderDC(latent_channels=config["in_channels"], **halves)
    scheduler = diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    text = embeddings(prompt, negative, slots, config["caption_channels"], masked=True)
    pipe = diffusers.SanaPipeline(None, None, vae, model, scheduler)
    return Case(pipe, {**text, "height": size, "width": size, "use_resolution_binning": False})


def pixart(
    size: int = 32,
    prompt: Lengths = (7,),
    negative: Lengths = (1,),
    slots: int = 12,
    pipeline: str = "PixArtSigmaPipeline",
    **config: Any,
) -> Case:
    config = {
        "num_attention_heads": 3,
        "attention_head_dim": 8,
        "num_layers": 2,
        "caption_channels": 24,
        "use_additional_conditions": pipeline == "PixArtAlphaPipeline",
    } | config
    width = config["num_attention_heads"] * config["attention_head_dim"]
    model = diffusers.PixArtTransformer2DModel(cross_attention_dim=width, **config)
    pipe = getattr(diffusers, pipeline)(None, None, _image_vae(), model, diffusers.DPMSolverMultistepScheduler())
    text = embeddings(prompt, negative, slots, config["caption_channels"], masked=True)
    return Case(pipe, {**text, "height": size, "width": size, "use_resolution_binning": False})


def ltx(
    size: int = 64,
    frames: int = 9,
    prompt: Lengths = (7,),
    negative: Lengths = (1,),
    slots: int = 12,
    pipeline: str = "LTXPipeline",
    **config: Any,
) -> Case:
    config = {
        "in_channels": 8,
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "num_layers": 2,
        "caption_channels": 24,
    } | config
    width = config["num_attention_heads"] * config["attention_head_dim"]
    model = diffusers.LTXVideoTransformer3DModel(
        out_channels=config["in_channels"], cross_attention_dim=width, **config
    )
    shape = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 5}
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=config["in_channels"], **shape, **{f"decoder_{name}": value for name, value in shape.items()}
    )
    pipe = getattr(diffusers, pipeline)(diffusers.FlowMatchEulerDiscreteScheduler(), vae, None, None, model)
    inputs = embeddings(prompt, negative, slots, config["caption_channels"], masked=True)
    if pipeline != "LTXPipeline":
        inputs["image"] = picture(size)
    return Case(pipe, {**inputs, "height": size, "width": size, "num_frames": frames})


def stable_diffusion(
    size: int = 64,
    prompt: Lengths = (77,),
    negative: Lengths = (77,),
    pipeline: str = "StableDiffusionPipeline",
    **config: Any,
) -> Case:
    """SD 1.5, SD 2 and SDXL, by the name of the pipeline class. A negative of length 0 is SDXL's default."""
    config = {
        "block_out_channels": (16, 32),
        "down_block_types": ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        "layers_per_block": 1,
        "attention_head_dim": 2,  # the number of heads, in spite of the name
        "norm_num_groups": 4,
        "cross_attention_dim": 24,
        "sample_size": size // 8,
    } | config
    inputs = embeddings(prompt, negative, 77, config["cross_attention_dim"], masked=False)
    parts: dict[str, Any] = {"text_encoder": None, "tokenizer": None}
    if "XL" in pipeline:
        config |= {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 6 * 8 + 16,
            "use_linear_projection": True,
        }
        parts |= {"text_encoder_2": None, "tokenizer_2": None}
        inputs["pooled_prompt_embeds"] = torch.randn(len(prompt), 16)
        inputs["negative_pooled_prompt_embeds"] = torch.zeros(len(prompt), 16)
    else:
        parts |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    if "Img2Img" in pipeline or "Inpaint" in pipeline:
        inputs |= {"image": picture(size), "strength": 0.8, "num_inference_steps": 4}
    if "Inpaint" in pipeline:
        inputs["mask_image"] = picture(size, 1).convert("L")
    if "Img2Img" not in pipeline:
        inputs |= {"height": size, "width": size}
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    unet = diffusers.UNet2DConditionModel(**config)
    return Case(getattr(diffusers, pipeline)(vae=_image_vae(), unet=unet, scheduler=scheduler, **parts), inputs)


def wan(
    size: int = 32,
    frames: int = 5,
    prompt: Lengths = (7,),
    negative: Lengths = (1,),
    slots: int = 512,
    pipeline: str = "WanPipeline",
    two_stage: bool = False,
    expand_timesteps: bool = False,
    **config: Any,
) -> Case:
    """`two_stage` is Wan 2.2 A14B, and `expand_timesteps` Wan 2.2 5B."""
    config = {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "text_dim": 24,
        "ffn_dim": 48,
        "num_layers": 2,
    } | config
    inputs = embeddings(prompt, negative, slots, config["text_dim"], masked=False)
    parts: dict[str, Any] = {"expand_timesteps": True} if expand_timesteps else {}
    if pipeline == "WanImageToVideoPipeline":
        inputs["image"] = picture(size)
        config["in_channels"] = 16 if expand_timesteps else 36
        if not (two_stage or expand_timesteps):
            config |= {
                "image_dim": 8,
                "added_kv_proj_dim": config["num_attention_heads"] * config["attention_head_dim"],
            }
            vision = CLIPVisionConfig(
                hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=1, image_size=64
            )
            parts["image_encoder"] = CLIPVisionModel(vision)
            parts["image_processor"] = CLIPImageProcessorPil(size=64, crop_size=64)
    if pipeline == "WanVideoToVideoPipeline":
        inputs |= {"video": [picture(size, seed) for seed in range(frames)], "num_inference_steps": 4}
    else:
        inputs["num_frames"] = frames
    if two_stage:
        parts |= {"transformer_2": diffusers.WanTransformer3DModel(**config), "boundary_ratio": 0.6}
        inputs["num_inference_steps"] = 4
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    model = diffusers.WanTransformer3DModel(**config)
    pipe = getattr(diffusers, pipeline)(
        tokenizer=None, text_encoder=None, vae=_video_vae(16), transformer=model, scheduler=scheduler, **parts
    )
    return Case(pipe, {**inputs, "height": size, "width": size})
