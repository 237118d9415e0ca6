"""More transformer pipelines in the style of `pipelines`, all with guidance on.

Most of these attend over text and image tokens jointly, so the prompt's states change with every step.
"""

from typing import Any

import diffusers
import torch
from transformers import Qwen3VLConfig, Qwen3VLModel

from benchmarks.pipelines import Case, Lengths, _image_vae, _tokenizer, embeddings, picture, words

_BLOCKS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
_ROPE_AXES = (4, 6, 6)  # must add up to the head size


class ListCase(Case):
    """For a pipeline that takes its embeddings as a list of rows."""

    def to(self, device: str, dtype: torch.dtype) -> Case:
        for name in ("prompt_embeds", "negative_prompt_embeds"):
            self.inputs[name] = [row.to(device, dtype) for row in self.inputs[name]]
        return super().to(device, dtype)


class AudioVideoCase(Case):
    """Returns the video and audio latents side by side, one row per sample, so a comparison covers both."""

    def __call__(self, **changes: Any) -> Any:
        defaults = {"num_inference_steps": 3, "generator": torch.Generator().manual_seed(0)}
        output = self.pipe(**{**defaults, **self.inputs, **changes})
        return torch.cat([output[0].flatten(1), output[1].flatten(1)], dim=1)


def _shifted_vae(channels: int) -> Any:
    return diffusers.AutoencoderKL.from_config(_image_vae().config, latent_channels=channels, shift_factor=0.1)


def _pooled_embeddings(prompt: Lengths, negative: Lengths, slots: int, config: dict[str, Any]) -> dict[str, Any]:
    inputs = embeddings(prompt, negative, slots, config["joint_attention_dim"], masked=False)
    for prefix in ("", "negative_"):
        inputs[f"{prefix}pooled_prompt_embeds"] = torch.randn(len(prompt), config["pooled_projection_dim"])
    return inputs


def _masked_embeddings(prompt: Lengths, negative: Lengths, slots: int, width: int, suffix: str = "") -> dict[str, Any]:
    """Masked `embeddings`, under the names that Qwen-Image and HunyuanVideo use."""
    text = embeddings(prompt, negative, slots, width, masked=True)
    return {name.replace("attention", "embeds") + suffix: value for name, value in text.items() if value is not None}


def qwen_image(
    size: int = 64, prompt: Lengths = (7,), negative: Lengths = (3,), slots: int | None = None, **config: Any
) -> Case:
    """Without `slots`, each branch is as long as its longest row, which is what the text encoder gives."""
    config = _BLOCKS | {"in_channels": 16, "joint_attention_dim": 24, "axes_dims_rope": _ROPE_AXES} | config
    channels = config["in_channels"] // 4
    model = diffusers.QwenImageTransformer2DModel(out_channels=channels, **config)
    statistics = {"latents_mean": [0.0] * channels, "latents_std": [1.0] * channels}
    vae = diffusers.AutoencoderKLQwenImage(base_dim=4, z_dim=channels, dim_mult=[1] * 4, num_res_blocks=1, **statistics)
    text = _masked_embeddings(prompt, negative, slots or max(*prompt, *negative), config["joint_attention_dim"])
    if slots is None:
        text = {name: value[:, : max(negative if "negative" in name else prompt)] for name, value in text.items()}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipe = diffusers.QwenImagePipeline(scheduler, vae, None, None, model)
    return Case(pipe, {**text, "height": size, "width": size, "true_cfg_scale": 4.0})


def flux(
    size: int = 64,
    prompt: Lengths = (7,),
    negative: Lengths = (1,),
    slots: int = 12,
    pipeline: str = "FluxPipeline",
    true_cfg_scale: float = 4.0,
    **config: Any,
) -> Case:
    """FLUX.1 and Kontext, by the name of the pipeline class. A `true_cfg_scale` of 1 leaves one call per step."""
    config = {
        **_BLOCKS,
        "in_channels": 16,
        "num_single_layers": 2,
        "joint_attention_dim": 24,
        "pooled_projection_dim": 16,
        "guidance_embeds": True,
        "axes_dims_rope": _ROPE_AXES,
    } | config
    model = diffusers.FluxTransformer2DModel(**config)
    inputs = _pooled_embeddings(prompt, negative, slots, config)
    if pipeline == "FluxKontextPipeline":
        # Both the input and the output are otherwise resized to a megapixel.
        inputs |= {"image": picture(size), "max_area": size**2, "_auto_resize": False}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    vae = _shifted_vae(config["in_channels"] // 4)
    pipe = getattr(diffusers, pipeline)(scheduler, vae, None, None, None, None, model)
    return Case(pipe, {**inputs, "height": size, "width": size, "true_cfg_scale": true_cfg_scale})


def sd3(size: int = 64, prompt: Lengths = (7,), negative: Lengths = (1,), slots: int = 12, **config: Any) -> Case:
    """Call it with `skip_guidance_layers=[1]` for a third branch in the first fifth of the steps."""
    config = {
        **_BLOCKS,
        "num_layers": 3,
        "in_channels": 4,
        "joint_attention_dim": 24,
        "pooled_projection_dim": 16,
        "sample_size": size // 8,
    } | config
    width = config["num_attention_heads"] * config["attention_head_dim"]
    model = diffusers.SD3Transformer2DModel(out_channels=config["in_channels"], caption_projection_dim=width, **config)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipe = diffusers.StableDiffusion3Pipeline(model, scheduler, _shifted_vae(config["in_channels"]), *[None] * 6)
    return Case(pipe, {**_pooled_embeddings(prompt, negative, slots, config), "height": size, "width": size})


def z_image(size: int = 64, prompt: Lengths = (7,), negative: Lengths = (3,), **config: Any) -> Case:
    config = {
        "in_channels": 4,
        "dim": 32,
        "n_heads": 2,
        "n_layers": 2,
        "n_refiner_layers": 1,
        "cap_feat_dim": 24,
        "axes_dims": _ROPE_AXES,
    } | config
    model = diffusers.ZImageTransformer2DModel(**{"n_kv_heads": config["n_heads"]} | config)
    text = {
        f"{prefix}prompt_embeds": [torch.randn(length, config["cap_feat_dim"]) for length in lengths]
        for prefix, lengths in (("", prompt), ("negative_", negative))
    }
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipe = diffusers.ZImagePipeline(scheduler, _shifted_vae(config["in_channels"]), None, None, model)
    return ListCase(pipe, {**text, "height": size, "width": size})


def ltx2(
    size: int = 64, frames: int = 9, prompt: Lengths = (7,), negative: Lengths = (1,), slots: int = 12, **config: Any
) -> Case:
    """Four branches: negative and prompt in one call, then spatio-temporal guidance, then isolated modalities."""
    config = {
        **_BLOCKS,
        "in_channels": 8,
        "audio_num_attention_heads": 2,
        "audio_attention_head_dim": 8,
        "perturbed_attn": True,  # without it the spatio-temporal branch equals the prompt branch
        "caption_channels": 24,
    } | config
    model = diffusers.LTX2VideoTransformer3DModel(
        out_channels=config["in_channels"],
        cross_attention_dim=config["num_attention_heads"] * config["attention_head_dim"],
        audio_in_channels=8,
        audio_out_channels=8,
        audio_cross_attention_dim=config["audio_num_attention_heads"] * config["audio_attention_head_dim"],
        **config,
    )
    width = config["caption_channels"]
    shape = {"num_attention_heads": 1, "attention_head_dim": width, "num_layers": 1, "num_learnable_registers": slots}
    halves = {f"{half}_connector_{name}": value for half in ("video", "audio") for name, value in shape.items()}
    connectors = diffusers.LTX2TextConnectors(caption_channels=width, text_proj_in_factor=2, **halves)
    # Nothing is decoded, but the pipeline reads its latent statistics from both autoencoders.
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=config["in_channels"],
        block_out_channels=(8,) * 4,
        decoder_block_out_channels=(8,) * 3,
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 4,
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
    )
    audio_vae = diffusers.AutoencoderKLLTX2Audio(base_channels=8, num_res_blocks=1, latent_channels=2, mel_bins=16)
    audio_vae.latents_std.fill_(1.0)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.LTX2Pipeline(scheduler, vae, audio_vae, None, None, connectors, model, None)
    inputs = embeddings(prompt, negative, slots, 2 * width, masked=True)
    for name in ("prompt_attention_mask", "negative_prompt_attention_mask"):
        inputs[name] = inputs[name].flip(1)  # the connectors expect padding on the left
    inputs |= {"stg_scale": 1.0, "modality_scale": 3.0, "spatio_temporal_guidance_blocks": [config["num_layers"] - 1]}
    return AudioVideoCase(pipe, inputs | {"height": size, "width": size, "num_frames": frames, "output_type": "latent"})


def ideogram4(size: int = 64, prompt: Lengths = (7,), slots: int = 12, **config: Any) -> Case:
    """The negative branch is a second model, `pipe.unconditional_transformer`, which sees no text."""
    config = {
        **_BLOCKS,
        "in_channels": 16,
        "intermediate_size": 48,
        "adaln_dim": 16,
        "mrope_section": (4, 2, 2),
    } | config
    # The pipeline takes no embeddings, and joins the states of 13 fixed layers of a 36-layer encoder.
    models = [diffusers.Ideogram4Transformer2DModel(llm_features_dim=13 * 8, **config) for _ in range(2)]
    shape = {"hidden_size": 8, "intermediate_size": 8}
    text = {
        "vocab_size": 100,
        "num_hidden_layers": 36,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    }
    vision = {"depth": 1, "num_heads": 1, "out_hidden_size": 8, "deepstack_visual_indexes": []}
    encoder = Qwen3VLModel(Qwen3VLConfig(text_config=shape | text, vision_config=shape | vision))
    tokenizer = _tokenizer()
    tokenizer.chat_template = "{{ messages[0].content[0].text }}"
    vae = diffusers.AutoencoderKLFlux2(
        block_out_channels=(4, 4, 8, 8), norm_num_groups=2, latent_channels=config["in_channels"] // 4
    )
    pipe = diffusers.Ideogram4Pipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae, encoder, tokenizer, *models)
    inputs = {"prompt": [words(length, seed) for seed, length in enumerate(prompt)], "max_sequence_length": slots}
    guidance = {"guidance_scale": 4.0, "guidance_schedule": None}  # the default schedule only fits 48 steps
    return Case(pipe, {**inputs, **guidance, "height": size, "width": size})


def lumina2(size: int = 64, prompt: Lengths = (7,), negative: Lengths = (1,), slots: int = 12, **config: Any) -> Case:
    config = {
        "in_channels": 4,
        "hidden_size": 32,
        "num_layers": 2,
        "num_refiner_layers": 1,
        "num_attention_heads": 2,
        "num_kv_heads": 1,
        "multiple_of": 16,
        "axes_dim_rope": _ROPE_AXES,
        "cap_feat_dim": 24,
    } | config
    model = diffusers.Lumina2Transformer2DModel(**config)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0)
    pipe = diffusers.Lumina2Pipeline(model, scheduler, _shifted_vae(config["in_channels"]), None, None)
    text = embeddings(prompt, negative, slots, config["cap_feat_dim"], masked=True)
    return Case(pipe, {**text, "height": size, "width": size})


def cogvideox(
    size: int = 32,
    frames: int = 9,
    prompt: Lengths = (7,),
    negative: Lengths = (1,),
    slots: int = 12,
    scheduler: str = "CogVideoXDDIMScheduler",
    **config: Any,
) -> Case:
    """The other `scheduler` is CogVideoXDPMScheduler, whose `step` has a signature of its own."""
    config = {
        **_BLOCKS,
        "in_channels": 4,
        "time_embed_dim": 16,
        "text_embed_dim": 24,
        "sample_height": size // 8,
        "sample_width": size // 8,
        "sample_frames": frames,
        "max_text_seq_length": slots,
        "use_rotary_positional_embeddings": True,
    } | config
    model = diffusers.CogVideoXTransformer3DModel(out_channels=config["in_channels"], **config)
    vae = diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(4,) * 4, latent_channels=config["in_channels"], layers_per_block=1, norm_num_groups=2
    )
    sampler = getattr(diffusers, scheduler)(
        prediction_type="v_prediction", timestep_spacing="trailing", rescale_betas_zero_snr=True, clip_sample=False
    )
    text = embeddings(prompt, negative, slots, config["text_embed_dim"], masked=False)
    pipe = diffusers.CogVideoXPipeline(None, None, vae, model, sampler)
    return Case(pipe, {**text, "height": size, "width": size, "num_frames": frames})


def hunyuan_video15(
    size: int = 32, frames: int = 5, prompt: Lengths = (7,), negative: Lengths = (1,), slots: int = 12, **config: Any
) -> Case:
    """The guidance scale is not an input: assign another guider to `pipe.guider`."""
    config = {
        **_BLOCKS,
        "out_channels": 4,
        "num_refiner_layers": 1,
        "text_embed_dim": 24,
        "text_embed_2_dim": 8,
        "image_embed_dim": 8,
        "rope_axes_dim": _ROPE_AXES,
        "task_type": "t2v",
    } | config
    channels = config["out_channels"]
    model = diffusers.HunyuanVideo15Transformer3DModel(in_channels=2 * channels + 1, **config)
    vae = diffusers.AutoencoderKLHunyuanVideo15(
        latent_channels=channels, block_out_channels=(16,) * 5, layers_per_block=1
    )
    vae.enable_slicing()  # its attention mask only fits a batch of one
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    guider = diffusers.ClassifierFreeGuidance(guidance_scale=6.0)
    pipe = diffusers.HunyuanVideo15Pipeline(None, None, model, vae, scheduler, None, None, guider)
    pipe.vision_num_semantic_tokens = 4  # the stock 729 masked image tokens would take most of the time
    text = _masked_embeddings(prompt, negative, slots, config["text_embed_dim"])
    glyphs = _masked_embeddings([2] * len(prompt), [0] * len(prompt), 4, config["text_embed_2_dim"], "_2")
    return Case(pipe, {**text, **glyphs, "height": size, "width": size, "num_frames": frames})
