"""How much of a small error in the latents an `AutoencoderKL` passes on: `python -m benchmarks.decoders VAE PHOTO...`.

The error leads towards the latents of the same photo moved by two pixels, as a budget's moves details.
"""

import argparse

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image

CROP, SIZE = (100, 20, 356, 276), 0.03  # the error's root mean square


@torch.no_grad()
def gain(vae: AutoencoderKL, photo: Image.Image) -> float:
    """In dB, as `MEASURED` in the budget layer's decoders.py has it."""
    pixels, scale = torch.tensor(np.array(photo)).permute(2, 0, 1)[None] / 127.5 - 1, vae.config.scaling_factor
    latents, moved = (vae.encode(each).latent_dist.mean * scale for each in (pixels, pixels.roll(2, 3)))
    error = SIZE * (moved - latents) / (moved - latents).square().mean().sqrt()
    plain, changed = ((vae.decode(each / scale).sample / 2 + 0.5).clamp(0, 1) for each in (latents, latents + error))
    return 10 * ((changed - plain).square().mean() / SIZE**2).log10().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vae", help="a Hub id or a folder")
    parser.add_argument("photos", nargs="+")
    options = parser.parse_args()
    vae = AutoencoderKL.from_pretrained(options.vae)
    for path in options.photos:
        print(f"{path}: {gain(vae, Image.open(path).convert('RGB').crop(CROP)):.1f} dB")


if __name__ == "__main__":
    main()
