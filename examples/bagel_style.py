"""A model of your own on the public blocks: three guidance branches in one forward, in the manner of Bagel.

    generation   sees the input image and the text
    text CFG     sees nothing, so its cache has length 0
    image CFG    sees the text alone

The weights are random: the point is that one merged forward equals three serial ones.
"""

import torch
from torch import Tensor, nn

from cfgcache import NaiveCache

WIDTH = 64
HEADS = 4
KV_HEADS = 2
HEAD_DIM = 16
LAYERS = 3


class Block(nn.Module):
    def __init__(self, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.norm = nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor, lens: list[int], cache: NaiveCache, causal: bool, remember: bool) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        x = x + self.out(cache.attend(self.layer, q, k, v, lens, causal=causal).flatten(1))
        if remember:
            cache.append(self.layer, k, v)
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.position = nn.Embedding(256, WIDTH)
        self.time = nn.Linear(1, WIDTH)
        self.blocks = nn.ModuleList(Block(layer) for layer in range(LAYERS))
        self.head = nn.Linear(WIDTH, WIDTH)

    def read(self, tokens: Tensor, cache: NaiveCache, causal: bool) -> None:
        """Add context to one branch's cache."""
        x = tokens + self.position(cache.seq_lens + torch.arange(len(tokens)))
        for block in self.blocks:
            x = block(x, [len(x)], cache, causal, remember=True)

    def forward(self, latents: Tensor, time: float, cache: NaiveCache) -> Tensor:
        """The velocity under each of the cache's branches: [branches, tokens, width]."""
        prefixes = cache.key_values_lens or [cache.seq_lens]
        latents = latents + self.time(torch.tensor([time]))
        x = torch.cat([latents + self.position(prefix + torch.arange(len(latents))) for prefix in prefixes])
        for block in self.blocks:
            x = block(x, [len(latents)] * len(prefixes), cache, causal=False, remember=False)
        return self.head(x).unflatten(0, (len(prefixes), -1))


def branches(model: Model, image: Tensor, text: Tensor) -> list[NaiveCache]:
    generation, text_cfg, image_cfg = (NaiveCache(LAYERS) for _ in range(3))
    model.read(image, generation, causal=False)
    model.read(text, generation, causal=True)
    model.read(text, image_cfg, causal=True)
    return [generation, text_cfg, image_cfg]


def sample(model: Model, noise: Tensor, caches: list[NaiveCache], steps: int = 8) -> Tensor:
    """One forward per cache and step, so a merged cache makes it one forward per step."""
    latents = noise
    for step in range(steps):
        full, no_text, no_image = torch.cat([model(latents, 1 - step / steps, cache) for cache in caches])
        velocity = torch.lerp(no_image, torch.lerp(no_text, full, 4.0), 1.5)
        latents = latents - velocity / steps
    return latents


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = Model()
    noise = torch.randn(16, WIDTH)
    caches = branches(model, image=torch.randn(16, WIDTH), text=torch.randn(7, WIDTH))
    merged = NaiveCache.merge(caches)
    difference = (sample(model, noise, [merged]) - sample(model, noise, caches)).abs().max()
    print(f"branch lengths {merged.key_values_lens}, {merged.nbytes:,} bytes")
    print(f"one merged forward differs from three serial ones by {difference:.1e}")


if __name__ == "__main__":
    main()
