"""Trains the Fashion-MNIST model, and distils its students: `python -m training.fashion teacher`, then `8`, then `4`.

The data is Zalando Research's (MIT licence), as Debian's dataset-fashion-mnist installs it.
"""

import argparse
import gzip
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel
from torch import Tensor

from tests.fixtures import fashion
from tests.fixtures.fashion import FOLDER, NO_CLASS, SIZE, WIDTH, embed

from .demo import EMPTY_CAPTIONS
from .fitting import fit

BATCH, GRID = 64, SIZE // 4
TEACHERS = {8: ("fashion", 32, 1536), 4: ("fashion_8_steps", 8, 6144)}  # its name, steps, and samples to draw
POSITIONS = F.pad(torch.cartesian_prod(torch.arange(GRID), torch.arange(GRID)), (1, 0)).float()  # as Flux's pipeline


def read_data(folder: Path) -> tuple[Tensor, Tensor]:
    """The images as Flux packs its latents, [60000, 49, 16], and their labels."""
    pixels, labels = (
        torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header))
        for name, header in (("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8))
    )
    latents = F.pixel_unshuffle(pixels.view(-1, 1, SIZE, SIZE) / 127.5 - 1, 2)
    return F.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2).contiguous(), labels.long()


def velocity(model: Any, latents: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
    return model(latents, embed(labels)[:, None], embed(labels), sigma, POSITIONS, torch.zeros(1, 3))[0]


def train_teacher(data: Path, seconds: float, checkpoint: Path) -> Any:
    images, labels = read_data(data)
    model = FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=5,
        num_attention_heads=4,
        attention_head_dim=32,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(2, 14, 16),
    )

    def loss() -> Tensor:
        picks = torch.randint(len(images), (BATCH,))
        clean, noise = images[picks], torch.randn_like(images[:BATCH])
        sigma = torch.sigmoid(0.3 + 1.5 * torch.randn(BATCH))
        given = labels[picks].masked_fill(torch.rand(BATCH) < EMPTY_CAPTIONS, NO_CLASS)
        return F.mse_loss(velocity(model, clean.lerp(noise, sigma.view(-1, 1, 1)), sigma, given), noise - clean)

    fit(model, loss, 3e-3, seconds, checkpoint)
    return model


def distil(steps: int, seconds: float, checkpoint: Path) -> Any:
    """Progressive distillation: one step of the student lands where several guided ones of its teacher do."""
    name, length, samples = TEACHERS[steps]
    pipe, labels = fashion.load(name), torch.randint(NO_CLASS, (samples,))
    pipe.set_progress_bar_config(disable=True)
    paths = torch.randn(samples, steps + 1, GRID**2, 16)  # the latents before each of the student's steps, and after
    for path, chunk in zip(paths.split(BATCH), labels.split(BATCH), strict=True):

        def record(pipe: Any, index: int, timestep: Any, tensors: dict[str, Tensor], path: Tensor = path) -> dict:
            path[:, index * steps // length + 1] = tensors["latents"]
            return {}

        inputs = fashion.inputs(chunk, guided=name == "fashion")
        pipe(**inputs, latents=path[:, 0].clone(), num_inference_steps=length, callback_on_step_end=record)
    model, sigmas = pipe.transformer, pipe.scheduler.sigmas[:: length // steps]

    def loss() -> Tensor:
        picks, step = torch.randint(samples, (BATCH,)), torch.randint(steps, (BATCH,))
        before, after = paths[picks, step], paths[picks, step + 1]
        target = (after - before) / (sigmas[step + 1] - sigmas[step]).view(-1, 1, 1)
        return F.mse_loss(velocity(model, before, sigmas[step], labels[picks]), target)

    fit(model, loss, 5e-4, seconds, checkpoint)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["teacher", "8", "4"])
    parser.add_argument("--seconds", type=float, help="default: 3600 for the teacher, 240 for a student")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--checkpoints", type=Path, default=Path("build"), help="the folder to resume from")
    options = parser.parse_args()

    torch.manual_seed(0)
    name = "fashion" if options.model == "teacher" else f"fashion_{options.model}_steps"
    options.checkpoints.mkdir(exist_ok=True)
    checkpoint = options.checkpoints / f"{name}.pt"
    if options.model == "teacher":
        model = train_teacher(options.data, options.seconds or 3600, checkpoint)
    else:
        model = distil(int(options.model), options.seconds or 240, checkpoint)
    model.half().save_pretrained(FOLDER / name)


if __name__ == "__main__":
    main()
