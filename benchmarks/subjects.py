"""The trained models that quality is measured on, behind one interface."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import cfgcache
from cfgcache.context import Context, Options
from cfgcache.integrations.diffusers import demo, pipeline
from cfgcache.integrations.tools.schedulers import lenient, scheduler_like
from tests.fixtures import fashion, trained, unets

BATCH = 16
TEST_SEED, TUNING_SEED = 2000, 3000  # the rule's constants were fitted on neither


@dataclass
class Subject:
    name: str
    title: str
    load: Callable[[], Any]
    inputs: Callable[[int, int], dict[str, Any]]  # of a call for so many samples, from a seed
    is_flow: bool = True
    schedulers: dict[str, trained.Choice] = field(default_factory=trained.FLOW_SCHEDULERS.copy)
    as_grid: Callable[[Tensor], Tensor] = torch.clone  # latents, as [batch, channels, height, width]
    from_grid: Callable[[Tensor], Tensor] = torch.clone

    @cached_property
    def pipe(self) -> Any:
        return self.fresh()

    def fresh(self) -> Any:
        pipe = self.load()
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def using(self, scheduler: str) -> Any:
        """A pipeline with one of `schedulers`, or with "UniPC" on the model's own noise levels."""
        pipe, own = copy.copy(self.pipe), self.pipe.scheduler
        if scheduler == "UniPC":
            vars(pipe)["scheduler"] = lenient(scheduler_like(own, scheduler))
        else:
            name, settings = self.schedulers[scheduler]
            vars(pipe)["scheduler"] = getattr(diffusers, f"{name}Scheduler").from_config(own.config, **settings)
        return pipe

    def draw(self, count: int, steps: int, seed: int = TEST_SEED, pipe: Any = None, **tools: Any) -> Tensor:
        """[count, height, width, 3], from 0 to 1. `tools` are a run's `policy` and `observer`."""
        batches = [(min(BATCH, count - start), seed + start) for start in range(0, count, BATCH)]
        return torch.cat([self.decode(self.latents(size, steps, each, pipe, **tools)) for size, each in batches])

    def latents(self, count: int, steps: int, seed: int, pipe: Any = None, **tools: Any) -> Tensor:
        pipe, generator = pipe or self.pipe, torch.Generator().manual_seed(seed)
        call = self.inputs(count, seed) | {"num_inference_steps": steps, "generator": generator}
        torch.manual_seed(seed)  # Sana does not hand its generator to every scheduler
        if tools:
            return torch.as_tensor(
                pipeline.call(type(pipe), pipe, Context.begin("", Options(), None), (), call, **tools)[0]
            )
        return torch.as_tensor(pipe(**call)[0])

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        if latents.shape[-1] == 3:  # they are pixels
            return latents
        latents = self._vae.decode(latents.float() / self._vae.config.scaling_factor)[0]
        return (latents / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1)

    def budgeted(self, count: int, steps: int, pipe: Any = None, **options: Any) -> tuple[Tensor, cfgcache.Report]:
        with cfgcache.enable(pipe or self.pipe, **options) as handle:
            return self.draw(count, steps, pipe=pipe), handle.report()

    def calibrate(self, steps: int, seed: int = TUNING_SEED, pipe: Any = None, **goal: Any) -> cfgcache.Profile:
        pipe, calls = copy.copy(pipe or self.pipe), [self.inputs(1, seed + index) for index in range(32)]
        if calls[0]["output_type"] == "latent":  # so that it scores pixels
            vars(pipe)["vae"], calls = pipe.vae or _Decoder(self._vae), [call | {"output_type": "np"} for call in calls]
        return cfgcache.calibrate(pipe, calls, num_inference_steps=steps, seed=seed, **goal)

    @cached_property
    def _vae(self) -> Any:
        return demo.load().vae


class _Decoder:
    """Stable Diffusion's pipeline hands a generator to `decode`, which the demo's autoencoder does not take."""

    def __init__(self, vae: Any) -> None:
        self.config, self.decode = vae.config, lambda latents, **_: vae.decode(latents)


def _garments(name: str, title: str) -> Subject:
    def inputs(count: int, seed: int) -> dict[str, Any]:
        labels = (seed + torch.arange(count)) % fashion.NO_CLASS
        return fashion.inputs(labels, guided=name == "fashion") | {"output_type": "np"}

    def as_grid(packed: Tensor) -> Tensor:
        return F.pixel_shuffle(F.pixel_shuffle(packed.mT.unflatten(2, (fashion.SIZE // 4, -1)), 2), 2)

    def from_grid(pixels: Tensor) -> Tensor:
        return F.pixel_unshuffle(F.pixel_unshuffle(pixels, 2), 2).flatten(2).mT

    return Subject(name, title, lambda: fashion.load(name), inputs, as_grid=as_grid, from_grid=from_grid)


def _scenes(count: int, seed: int) -> dict[str, Any]:
    return {"prompt": trained.prompts(count, seed), "guidance_scale": trained.SCALE, "output_type": "latent"}


def _unet(name: str, title: str) -> Subject:
    def inputs(count: int, seed: int) -> dict[str, Any]:
        call = _scenes(count, seed)
        texts = {"prompt_embeds": call.pop("prompt"), "negative_prompt_embeds": [""] * count}
        return call | {key: unets.embed(each) for key, each in texts.items()}

    return Subject(name, title, lambda: unets.load(name), inputs, False, trained.UNET_SCHEDULERS)


SUBJECTS = {
    subject.name: subject
    for subject in (
        _garments("fashion", "Fashion-MNIST"),
        _garments("fashion_8_steps", "Its 8-step student"),
        _garments("fashion_4_steps", "Its 4-step student"),
        Subject(
            "cifar",
            "ddpm-cifar10-32",
            lambda: diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32"),
            lambda count, _: {"batch_size": count, "output_type": "np"},
            is_flow=False,
        ),
        Subject("demo", "Demo", demo.load, lambda count, seed: _scenes(count, seed) | demo.SETTINGS),
        _unet("epsilon", "UNet (noise)"),
        _unet("v_prediction", "UNet (v)"),
    )
}


def each_psnr(images: Tensor, stock: Tensor) -> Tensor:
    return -10 * (images - stock).square().flatten(1).mean(1).log10()


def psnr(images: Tensor, stock: Tensor) -> float:
    return each_psnr(images, stock).mean().item()


def silence() -> None:
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    warnings.simplefilter("ignore", UserWarning)  # the tables give what was spent, and who won
