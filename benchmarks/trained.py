"""The three small trained models behind one interface, with the schedulers that each can take."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
from cfgcache.integrations.diffusers import demo
from cfgcache.integrations.diffusers.demo import scenes
from torch import Tensor

from . import unets

MODELS = {"flow": "Demo (flow)", "epsilon": "UNet (noise)", "v_prediction": "UNet (v)"}
SCALE = 4.5

# A class, less "Scheduler", and its settings.
Choice = tuple[str, dict[str, Any]]
SDE = {"algorithm_type": "sde-dpmsolver++"}
FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
FLOW_SCHEDULERS: dict[str, Choice] = {
    "Euler": ("FlowMatchEulerDiscrete", {}),
    "Euler, shift 3": ("FlowMatchEulerDiscrete", {"shift": 3.0}),
    "UniPC": ("UniPCMultistep", FLOW),
    "DPM++": ("DPMSolverMultistep", FLOW),
    "Heun": ("FlowMatchHeunDiscrete", {}),
    "Euler ancestral": ("FlowMatchEulerDiscrete", {"stochastic_sampling": True}),
    "DPM++ SDE": ("DPMSolverMultistep", FLOW | SDE),
}
UNET_SCHEDULERS: dict[str, Choice] = {
    "DDIM": ("DDIM", {}),
    "Euler, Karras": ("EulerDiscrete", {"use_karras_sigmas": True}),
    "UniPC": ("UniPCMultistep", {}),
    "DPM++": ("DPMSolverMultistep", {}),
    "PNDM": ("PNDM", {"skip_prk_steps": True}),
    "Heun": ("HeunDiscrete", {}),
    "KDPM2": ("KDPM2Discrete", {}),
    "Euler ancestral": ("EulerAncestralDiscrete", {}),
    "DPM++ SDE": ("DPMSolverMultistep", SDE),
}


def prompts(count: int, seed: int) -> list[str]:
    groups = (scenes.COLOURS, scenes.SUBJECTS, scenes.GROUNDS, scenes.TIMES)
    pick = random.Random(seed).choice
    return ["a {} {} on the {} at {}".format(*(pick(list(group)) for group in groups)) for _ in range(count)]


class Trained:
    def __init__(self, model: str, pictures: int, seed: int = 0) -> None:
        self.seed, texts = seed, prompts(pictures, seed)
        self.pipe = demo.load()
        self.vae = self.pipe.vae
        if model == "flow":
            self.inputs, self.schedulers = {"prompt": texts, **demo.SETTINGS}, FLOW_SCHEDULERS
        else:
            self.pipe, self.schedulers = unets.load(model), UNET_SCHEDULERS
            self.inputs = {"prompt_embeds": unets.embed(texts), "negative_prompt_embeds": unets.embed([""] * pictures)}
        self.pipe.set_progress_bar_config(disable=True)

    @contextmanager
    def using(self, scheduler: str) -> Iterator[None]:
        name, settings = self.schedulers[scheduler]
        own = self.pipe.scheduler
        self.pipe.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(own.config, **settings)
        try:
            yield
        finally:
            self.pipe.scheduler = own

    def latents(self, steps: int, **changes: Any) -> Tensor:
        torch.manual_seed(self.seed)  # Sana does not hand its generator to every scheduler
        settings = {"guidance_scale": SCALE, "generator": torch.Generator().manual_seed(self.seed), **changes}
        return self.pipe(**self.inputs | settings, num_inference_steps=steps, output_type="latent")[0]

    def draw(self, steps: int) -> Tensor:
        return self.decode(self.latents(steps))

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        return (self.vae.decode(latents / self.vae.config.scaling_factor)[0] / 2 + 0.5).clamp(0, 1)


def psnr(pictures: Tensor, stock: Tensor) -> float:
    """The mean over the pictures, in dB."""
    return (-10 * (pictures - stock).square().mean((1, 2, 3)).log10()).mean().item()
