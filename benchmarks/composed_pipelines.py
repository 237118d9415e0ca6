"""Pipelines in the style of `pipelines` whose loop is not one denoiser on a prompt and its negative.

They add side networks, a third branch, a guider or several views, or they take no text at all.
"""

from typing import Any

import diffusers
import torch

from benchmarks.joint_pipelines import flux
from benchmarks.pipelines import Case, Lengths, _image_vae, picture, stable_diffusion


class ModularCase(Case):
    """A modular pipeline returns its whole state unless it is asked for one value."""

    def __call__(self, **changes: Any) -> Any:
        defaults = {"num_inference_steps": 3, "generator": torch.Generator().manual_seed(0), "output_type": "np"}
        return self.pipe(**{**defaults, "output": "images", **self.inputs, **changes})


def _randomise_zeros(model: Any) -> Any:
    """A new ControlNet has no effect, because its output layers start at zero."""
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear) and not module.weight.any():
            module.reset_parameters()
    return model


def _silence(blocks: Any) -> None:
    """A modular pipeline's own `set_progress_bar_config` does not reach nested loops."""
    if hasattr(blocks, "set_progress_bar_config"):
        blocks.set_progress_bar_config(disable=True)
    for block in blocks.sub_blocks.values():
        _silence(block)


def controlnet(
    size: int = 64, prompt: Lengths = (77,), negative: Lengths = (77,), nets: int = 1, **config: Any
) -> Case:
    base = stable_diffusion(size, prompt, negative, **config)
    models = [
        _randomise_zeros(diffusers.ControlNetModel.from_unet(base.denoiser, "rgb", (4, 4, 8, 8), False))
        for _ in range(nets)
    ]
    for model in models:
        for weight in model.controlnet_cond_embedding.parameters():
            if weight.ndim > 1:
                torch.nn.init.kaiming_normal_(weight)  # at the default scale the image fades out over eight layers
    images = [picture(size, seed) for seed in range(nets)]
    pipe = diffusers.StableDiffusionControlNetPipeline(
        **base.pipe.components, controlnet=models if nets > 1 else models[0], requires_safety_checker=False
    )
    return Case(pipe, {**base.inputs, "image": images if nets > 1 else images[0]})


def flux_controlnet(
    size: int = 64,
    prompt: Lengths = (7,),
    negative: Lengths = (1,),
    slots: int = 12,
    true_cfg_scale: float = 4.0,
    **config: Any,
) -> Case:
    base = flux(size, prompt, negative, slots, true_cfg_scale=true_cfg_scale, **config)
    shared = {name: value for name, value in base.denoiser.config.items() if name[0] != "_" and name != "out_channels"}
    model = diffusers.FluxControlNetModel(**shared | {"num_layers": 1, "num_single_layers": 1})
    pipe = diffusers.FluxControlNetPipeline(**base.pipe.components, controlnet=_randomise_zeros(model))
    return Case(pipe, {**base.inputs, "control_image": picture(size)})


def instruct_pix2pix(size: int = 64, prompt: Lengths = (77,), negative: Lengths = (77,), **config: Any) -> Case:
    """Three branches in one call: prompt and image, image alone, neither."""
    base = stable_diffusion(size, prompt, negative, **{"in_channels": 8} | config)
    pipe = diffusers.StableDiffusionInstructPix2PixPipeline(**base.pipe.components, requires_safety_checker=False)
    text = {name: value for name, value in base.inputs.items() if "prompt" in name}
    return Case(pipe, {**text, "image": [picture(size, seed) for seed in range(len(prompt))]})


def modular_sdxl(
    size: int = 64, prompt: Lengths = (77,), negative: Lengths = (77,), guider: Any = None, **config: Any
) -> Case:
    """Pass a `guider`, or swap it later with `pipe.update_components(guider=...)`."""
    base = stable_diffusion(size, prompt, negative, "StableDiffusionXLPipeline", **config)
    blocks = diffusers.StableDiffusionXLAutoBlocks()
    blocks.sub_blocks.pop("text_encoder")  # the remaining blocks then take embeddings as inputs
    _silence(blocks)
    pipe = blocks.init_pipeline()
    guider = guider or diffusers.ClassifierFreeGuidance(guidance_scale=5.0)
    pipe.update_components(unet=base.denoiser, vae=base.pipe.vae, scheduler=base.pipe.scheduler, guider=guider)
    return ModularCase(pipe, {name: value for name, value in base.inputs.items() if value is not None})


def dit(size: int = 64, labels: Lengths = (7,), **config: Any) -> Case:
    """Conditioned on one class label per row. The model predicts a variance too, in channels of its own."""
    config = {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "num_layers": 2,
        "out_channels": 8,
        "sample_size": size // 8,
    } | config
    model = diffusers.DiTTransformer2DModel(**config)
    pipe = diffusers.DiTPipeline(model, _image_vae(), diffusers.DDIMScheduler(clip_sample=False))
    return Case(pipe, {"class_labels": list(labels)})


def ddpm(size: int = 16, batch: int = 1, pipeline: str = "DDPMPipeline", **config: Any) -> Case:
    """Unconditional, so there is one branch. The other `pipeline` is DDIMPipeline."""
    config = {
        "block_out_channels": (8, 16),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "sample_size": size,
    } | config
    pipe = getattr(diffusers, pipeline)(diffusers.UNet2DModel(**config), diffusers.DDPMScheduler())
    return Case(pipe, {"batch_size": batch})


def panorama(views: int = 2, prompt: Lengths = (77,), negative: Lengths = (77,), **config: Any) -> Case:
    """One call and one scheduler step per view, all at the same timestep. The pipeline is deprecated."""
    # A view is always 64 latents wide, so the strip is low and attention runs at half the resolution only.
    config = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    } | config
    base = stable_diffusion(16, prompt, negative, **config)
    parts = base.pipe.components | {"scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)}
    pipe = diffusers.StableDiffusionPanoramaPipeline(**parts, requires_safety_checker=False)
    return Case(pipe, {**base.inputs, "width": 512 + 64 * (views - 1)})
