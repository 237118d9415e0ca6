"""Trains the tests' model of video with sound, on drawn clips: `python -m training.bounce`. It resumes if stopped."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import LTX2VideoTransformer3DModel
from torch import Tensor

from tests.fixtures import bounce
from tests.fixtures.bounce import BALLS, CELL, FRAMES, NO_BALL, RATE, SIZE, SOUND_SCALE, TICKS, TONES
from tests.fixtures.unets import FOLDER

from .fitting import fit

UNLABELLED = 0.15
SIDE = SIZE // 2  # drawn pixels


def clips(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Packed latents, of the video and of the sound. A larger ball rings lower, and a higher fall louder."""
    start, speed, height, landing = torch.rand(4, len(labels), 1)
    radius, period = 2 + 0.75 * labels[:, None], 0.6 + 0.3 * height

    def phase(count: int) -> Tensor:
        return ((torch.arange(count) + 0.5) / count - landing) / period % 1

    across = 4 + (SIDE - 8) * torch.lerp(start, speed, torch.linspace(0, 1, FRAMES))
    down = SIDE - radius - (4 + 5 * height) * 4 * phase(FRAMES) * (1 - phase(FRAMES))
    places = torch.arange(SIDE) + 0.5
    distance = torch.hypot(places - across[..., None, None], places[:, None] - down[..., None, None])
    frames = 2 * (radius[..., None, None] + 0.5 - distance).clamp(0, 1) - 1
    video = F.pixel_unshuffle(frames[:, :, None], 4).permute(0, 1, 3, 4, 2).flatten(1, 3)

    since = phase(TICKS) * period
    ringing = (0.6 + 0.4 * height) * (since / 0.04).clamp(max=1) * torch.exp(-since / 0.15)
    timbre = torch.exp(-((torch.arange(TONES) - (6 - 2.5 * labels[:, None])) ** 2) / 3)
    return video, SOUND_SCALE * ringing[..., None] * timbre[:, None]


def new_model() -> LTX2VideoTransformer3DModel:
    video = {"in_channels": 16, "out_channels": 16, "num_attention_heads": 2, "attention_head_dim": 32}
    sound = {"in_channels": TONES, "out_channels": TONES, "num_attention_heads": 1, "attention_head_dim": 32}
    sound |= {"cross_attention_dim": 32, "scale_factor": 1, "sampling_rate": RATE, "hop_length": RATE // TICKS}
    return LTX2VideoTransformer3DModel(
        **video,
        **{f"audio_{name}": value for name, value in sound.items()},
        cross_attention_dim=64,
        vae_scale_factors=(1, CELL, CELL),
        pos_embed_max_pos=1,
        audio_pos_embed_max_pos=1,
        base_height=SIZE,
        base_width=SIZE,
        rope_theta=8.0,
        num_layers=3,
        caption_channels=bounce.WIDTH,
    )


def loss(model: LTX2VideoTransformer3DModel, batch: int) -> Tensor:
    labels, level = torch.randint(len(BALLS), (batch,)), (torch.randn(batch) + 0.7).sigmoid()
    clean = clips(labels)
    noise = [torch.randn_like(each) for each in clean]
    text = bounce.embed(labels.masked_fill(torch.rand(batch) < UNLABELLED, NO_BALL))
    noisy = [a.lerp(b, level[:, None, None]) for a, b in zip(clean, noise, strict=True)]
    shape = {"num_frames": FRAMES, "height": SIZE // CELL, "width": SIZE // CELL, "audio_num_frames": TICKS}
    outputs = model(*noisy, text, text, 1000 * level, sigma=1000 * level, **shape, fps=FRAMES, return_dict=False)
    return sum(F.mse_loss(output, b - a) for output, a, b in zip(outputs, clean, noise, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--batch", type=int, default=12)
    parser.add_argument("--checkpoint", type=Path, default=Path("build/bounce.pt"))
    options = parser.parse_args()

    torch.manual_seed(0)
    model = new_model()
    options.checkpoint.parent.mkdir(exist_ok=True)
    fit(model, lambda: loss(model, options.batch), 5e-3, options.seconds, options.checkpoint)
    model.half().save_pretrained(FOLDER / "bounce")


if __name__ == "__main__":
    main()
