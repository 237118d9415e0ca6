"""More pipelines in the style of `pipelines`, all with guidance on, and with padding laid out as their encoders do."""

import sys
from typing import Any
from unittest import mock

import diffusers
import torch

from benchmarks.composed_pipelines import ModularCase, _silence
from benchmarks.joint_pipelines import _BLOCKS, _ROPE_AXES, _masked_embeddings, _shifted_vae, qwen_image, sd3
from benchmarks.pipelines import Case, Lengths, _image_vae, _video_vae, embeddings, picture, wan

_FOUR_ROPE_AXES = (4, 4, 4, 4)
_KREA2_SUFFIX = 5  # the tokens that close the chat template


class EditCase(Case):
    """Keeps the input image at its own size. Qwen-Image Edit scales it to a megapixel, with no option not to."""

    def __call__(self, **changes: Any) -> Any:
        image = changes.get("image", self.inputs["image"])
        size = (image[0] if isinstance(image, list) else image).size
        module = sys.modules[diffusers.QwenImageEditPipeline.__module__]
        with mock.patch.object(module, "calculate_dimensions", return_value=(*size, None)):
            return super().__call__(**changes)


def _flux2_vae(packed_channels: int) -> Any:
    return diffusers.AutoencoderKLFlux2(
        block_out_channels=(4, 4, 8, 8), norm_num_groups=2, latent_channels=packed_channels // 4
    )


def _modular(blocks: Any, inputs: dict[str, Any], **components: Any) -> Case:
    """A component given as None, such as the guider, is left to the blocks' own default."""
    for name in ("prompt_upsampler", "text_encoder"):  # the remaining blocks then take embeddings as inputs
        blocks.sub_blocks.pop(name, None)
    _silence(blocks)
    pipe = blocks.init_pipeline()
    pipe.update_components(**{name: part for name, part in components.items() if part is not None})
    return ModularCase(pipe, {name: value for name, value in inputs.items() if value is not None})


def krea2(size: int = 64, prompt: Lengths = (7,), negative: Lengths = (5,), slots: int = 12, **config: Any) -> Case:
    """A row's last five tokens come after its padding, so the mask has a hole. An empty prompt is just those five."""
    config = {
        **_BLOCKS,
        "in_channels": 16,
        "num_key_value_heads": 1,
        "intermediate_size": 48,
        "text_hidden_dim": 24,
        "num_text_layers": 3,
        "text_num_attention_heads": 2,
        "text_intermediate_size": 32,
        "num_layerwise_text_blocks": 1,
        "num_refiner_text_blocks": 1,
        "axes_dims_rope": _ROPE_AXES,
    } | config
    model = diffusers.Krea2Transformer2DModel(
        **{"text_num_key_value_heads": config["text_num_attention_heads"]} | config
    )
    for block in model.transformer_blocks:
        torch.nn.init.normal_(block.scale_shift_table, std=0.5)  # at zero the gates let little of the prompt through
    channels = config["in_channels"] // 4
    statistics = {"latents_mean": [0.0] * channels, "latents_std": [1.0] * channels}
    vae = diffusers.AutoencoderKLQwenImage(base_dim=4, z_dim=channels, dim_mult=[1] * 4, num_res_blocks=1, **statistics)
    text = _masked_embeddings(prompt, negative, slots, config["num_text_layers"] * config["text_hidden_dim"])
    for name in ("prompt_embeds", "negative_prompt_embeds"):
        text[name] = text[name].unflatten(2, (config["num_text_layers"], -1))
        rows = [row.roll(-min(_KREA2_SUFFIX, int(row.sum()))) for row in text[f"{name}_mask"]]
        text[f"{name}_mask"] = torch.stack(rows).bool()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return Case(diffusers.Krea2Pipeline(scheduler, vae, None, None, model), {**text, "height": size, "width": size})


def qwen_image_edit(
    size: int = 64, prompt: Lengths = (7,), negative: Lengths = (3,), slots: int | None = None, **config: Any
) -> Case:
    """One input image, as large as the output and shared by all rows."""
    base = qwen_image(size, prompt, negative, slots, **config)
    pipe = diffusers.QwenImageEditPipeline(**base.pipe.components, processor=None)
    return EditCase(pipe, {**base.inputs, "image": picture(size)})


def flux2(size: int = 64, prompt: Lengths = (7,), negative: Lengths = (1,), slots: int = 12, **config: Any) -> Case:
    """FLUX.2 klein base, the one with a negative branch. Its padding is unmasked, and no two tokens of it are alike."""
    config = {
        **_BLOCKS,
        "in_channels": 16,
        "num_single_layers": 2,
        "joint_attention_dim": 24,
        "guidance_embeds": False,
        "axes_dims_rope": _FOUR_ROPE_AXES,
    } | config
    model = diffusers.Flux2Transformer2DModel(**config)
    text = embeddings(prompt, negative, slots, config["joint_attention_dim"], masked=False)
    padding = torch.randn(slots, config["joint_attention_dim"])
    text = {name: rows.where(rows != 0, padding) for name, rows in text.items() if rows is not None}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipe = diffusers.Flux2KleinPipeline(scheduler, _flux2_vae(config["in_channels"]), None, None, model)
    return Case(pipe, {**text, "height": size, "width": size})


def chroma(size: int = 64, prompt: Lengths = (7,), negative: Lengths = (1,), slots: int = 12, **config: Any) -> Case:
    """The mask holds floats, as the pipeline's own does. Attention adds it as a bias, so the padding still counts."""
    config = {
        **_BLOCKS,
        "in_channels": 16,
        "num_single_layers": 2,
        "joint_attention_dim": 24,
        "axes_dims_rope": _ROPE_AXES,
        "approximator_hidden_dim": 32,
        "approximator_layers": 1,
    } | config
    model = diffusers.ChromaTransformer2DModel(**config)
    kept = [[length + 1 for length in lengths] for lengths in (prompt, negative)]  # one padding token is left unmasked
    text = embeddings(kept[0], kept[1], slots, config["joint_attention_dim"], masked=True)
    text = {name: value.float() for name, value in text.items() if value is not None}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipe = diffusers.ChromaPipeline(scheduler, _shifted_vae(config["in_channels"] // 4), None, None, model)
    return Case(pipe, {**text, "height": size, "width": size})


def auraflow(size: int = 64, prompt: Lengths = (7,), negative: Lengths = (1,), slots: int = 12, **config: Any) -> Case:
    """The padding is zeros. The pipeline asks for masks, but the denoiser never sees them."""
    config = {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "num_mmdit_layers": 2,
        "num_single_dit_layers": 2,
        "joint_attention_dim": 24,
        "pos_embed_max_size": max(32, size // 16) ** 2,
    } | config
    width = config["num_attention_heads"] * config["attention_head_dim"]
    model = diffusers.AuraFlowTransformer2DModel(caption_projection_dim=width, **config)
    torch.nn.init.normal_(model.time_step_proj.linear_2.bias, std=2.0)  # opens the gates, so that the prompt matters
    text = embeddings(prompt, negative, slots, config["joint_attention_dim"], masked=True)
    for prefix in ("", "negative_"):
        text[f"{prefix}prompt_embeds"] *= text[f"{prefix}prompt_attention_mask"][..., None]
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=1.73)
    pipe = diffusers.AuraFlowPipeline(None, None, _image_vae(), model, scheduler)
    return Case(pipe, {**text, "height": size, "width": size})


def sana_video(
    size: int = 32, frames: int = 5, prompt: Lengths = (7,), negative: Lengths = (1,), slots: int = 12, **config: Any
) -> Case:
    config = _BLOCKS | {"in_channels": 4, "caption_channels": 24} | config
    model = diffusers.SanaVideoTransformer3DModel(
        out_channels=config["in_channels"],
        num_cross_attention_heads=config["num_attention_heads"],
        cross_attention_head_dim=config["attention_head_dim"],
        cross_attention_dim=config["num_attention_heads"] * config["attention_head_dim"],
        **config,
    )
    scheduler = diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipe = diffusers.SanaVideoPipeline(None, None, _video_vae(config["in_channels"]), model, scheduler)
    text = embeddings(prompt, negative, slots, config["caption_channels"], masked=True)
    return Case(pipe, {**text, "height": size, "width": size, "frames": frames, "use_resolution_binning": False})


def flux3(
    size: int = 64,
    prompt: Lengths = (7,),
    negative: Lengths = (1,),
    slots: int = 12,
    guider: Any = None,
    **config: Any,
) -> Case:
    """Each branch is padded to a multiple of `slots`, with no mask.

    The encoder gives all padding one position, so it repeats one state. The denoiser gives each token its own.
    """
    config = {
        **_BLOCKS,
        "in_channels": 16,
        "num_single_layers": 2,
        "joint_attention_dim": 24,
        "axes_dims_rope": _FOUR_ROPE_AXES,
    } | config
    model = diffusers.Flux3Transformer2DModel(cond_in_channels=config["in_channels"], **config)
    inputs: dict[str, Any] = {"height": size, "width": size}
    for name, lengths in (("prompt_embeds", prompt), ("negative_prompt_embeds", negative)):
        positions = torch.arange(max(lengths) + -max(lengths) % slots)
        rows = [torch.randn(length + 1, config["joint_attention_dim"]) for length in lengths]
        inputs[name] = torch.stack([row[positions.clamp(max=len(row) - 1)] for row in rows])
    vae = _flux2_vae(config["in_channels"])
    return _modular(diffusers.Flux3AutoBlocks(), inputs, transformer=model, vae=vae, guider=guider)


def modular_qwen_image(
    size: int = 64,
    prompt: Lengths = (7,),
    negative: Lengths = (3,),
    slots: int | None = None,
    guider: Any = None,
    **config: Any,
) -> Case:
    base = qwen_image(size, prompt, negative, slots, **config)
    parts = {"transformer": base.denoiser, "vae": base.pipe.vae, "scheduler": base.pipe.scheduler, "guider": guider}
    return _modular(diffusers.QwenImageAutoBlocks(), base.inputs | {"true_cfg_scale": None}, **parts)


def modular_wan(
    size: int = 32,
    frames: int = 5,
    prompt: Lengths = (7,),
    negative: Lengths = (1,),
    slots: int = 512,
    guider: Any = None,
    **config: Any,
) -> Case:
    base = wan(size, frames, prompt, negative, slots, **config)
    parts = {"transformer": base.denoiser, "vae": base.pipe.vae, "scheduler": base.pipe.scheduler, "guider": guider}
    return _modular(diffusers.WanBlocks(), base.inputs | {"output": "videos"}, **parts)


def sd3_without_t5(
    size: int = 64, prompt: Lengths = (77,), negative: Lengths = (77,), slots: int = 77 + 256, **config: Any
) -> Case:
    """CLIP's 77 tokens, which differ however short the prompt is, then zero rows in place of T5's."""
    case = sd3(size, prompt, negative, slots, **config)
    for name in ("prompt_embeds", "negative_prompt_embeds"):
        case.inputs[name].chunk(2, dim=2)[1].zero_()  # the two CLIP models together are half as wide as T5
    return case
