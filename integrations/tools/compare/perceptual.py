"""Measures a perceptual distance in the manner of LPIPS, from DINOv2's features."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..outputs import Images, Outputs

MODEL = "facebook/dinov2-small"
MIN_SIDE, MAX_SIDE = 112, 518  # of the longer side, in pixels; the model was trained up to 518
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
LAYERS = 4  # spread over the model's depth
MAX_FRAMES = 8


class Perceptual:
    """It stays on the host, so that it takes no memory from the pipeline."""

    def __init__(self, name: str = MODEL) -> None:
        from transformers import AutoModel

        self._model: Any = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
        if not self._model.config.model_type.startswith("dinov2"):
            raise ValueError(f"the perceptual distance needs a DINOv2 model, and {name} is not one")

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        """[images, height, width, channels], from 0 to 1, become unit vectors: [images, layers, patches, width]."""
        pixels = images[..., :3].permute(0, 3, 1, 2).expand(-1, 3, -1, -1)
        patch = self._model.config.patch_size
        longer = max(pixels.shape[2:])
        size = [
            patch * max(round(side * min(max(longer, MIN_SIDE), MAX_SIDE) / longer / patch), 1)
            for side in pixels.shape[2:]
        ]
        pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
        pixels = (pixels - pixels.new_tensor(MEAN)[:, None, None]) / pixels.new_tensor(DEVIATION)[:, None, None]
        _, *states = self._model(pixels, output_hidden_states=True).hidden_states
        patches = size[0] * size[1] // patch**2
        return F.normalize(torch.stack(states[:: -max(len(states) // LAYERS, 1)], 1)[:, :, -patches:], dim=-1)


def frames_of(outputs: Outputs) -> Tensor:
    """Returns a few images of a batch or a video, evenly spread."""
    if not isinstance(output := next(iter(outputs.values())), Images):
        raise ValueError(f"a perceptual distance is for images and videos, not for {', '.join(outputs)} of this shape")
    frames = torch.from_numpy(output.frames(output))
    return frames[torch.linspace(0, len(frames) - 1, min(len(frames), MAX_FRAMES)).round().long()]


def distances(features: Tensor, stock: Tensor) -> Tensor:
    """Returns each image's mean cosine distance between its patches and stock's. 0 is identical."""
    return (features - stock).square().sum(-1).mean((1, 2)) / 2
