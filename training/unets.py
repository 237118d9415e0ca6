"""Trains one of the tests' UNets: `python -m training.unets epsilon`."""

import argparse
import multiprocessing
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import UNet2DConditionModel
from torch import Tensor

from cfgcache.integrations.diffusers import demo
from tests.fixtures.unets import FOLDER, PREDICTIONS, WIDTH, embed, scheduler

from .demo import EMPTY_CAPTIONS, LATENT_CHANNELS
from .fitting import fit
from .scenes import scene


def train(prediction: str, latents: Tensor, captions: list[str], batch: int, seconds: float) -> Any:
    device, noising = latents.device, scheduler(prediction)
    text = embed([*captions, ""]).to(device)
    unet = UNet2DConditionModel(
        sample_size=latents.shape[-1],
        in_channels=LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        block_out_channels=(32, 64, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=2,
        norm_num_groups=8,
        cross_attention_dim=WIDTH,
    ).to(device)

    def loss() -> Tensor:
        picks = torch.randint(len(latents), (batch,), device=device)
        rows = picks.masked_fill(torch.rand(batch, device=device) < EMPTY_CAPTIONS, len(captions))
        clean, noise = latents[picks], torch.randn_like(latents[:batch])
        time = (torch.rand(batch, device=device) ** 0.7 * 999).round().long()  # the layout is settled at high noise
        target = noise if prediction == "epsilon" else noising.get_velocity(clean, noise, time)
        return F.mse_loss(unet(noising.add_noise(clean, noise, time), time, text[rows]).sample.float(), target)

    fit(unet, loss, 3e-3, seconds)
    return unet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prediction", choices=PREDICTIONS)
    parser.add_argument("--seconds", type=float, default=112, help="the default suits a GPU")
    parser.add_argument("--images", "--pictures", type=int, default=60_000)
    parser.add_argument("--batch", type=int, default=384)
    options = parser.parse_args()

    with multiprocessing.Pool() as pool:
        arrays, captions = zip(*pool.map(scene, range(options.images), chunksize=256), strict=True)
    torch.manual_seed(0)
    vae = demo.load().vae.to("cuda" if torch.cuda.is_available() else "cpu")
    images = torch.from_numpy(np.stack(arrays)).to(vae.device).permute(0, 3, 1, 2)
    with torch.no_grad():
        latents = torch.cat([vae.encode(chunk / 127.5 - 1).latent for chunk in images.split(256)])
    unet = train(
        options.prediction, latents * vae.config.scaling_factor, list(captions), options.batch, options.seconds
    )
    unet.to("cpu").half().save_pretrained(FOLDER / options.prediction)


if __name__ == "__main__":
    main()
