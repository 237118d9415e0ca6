"""A model of your own on the public blocks: three guidance branches in one forward, in the manner of Bagel.

    generation   sees the input image and the text
    text CFG     sees nothing, so its cache has length 0
    image CFG    sees the text alone

The weights are random: the point is that one merged forward equals three serial ones. A budget then skips
most of those forwards.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

import cfgcache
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


def guided(model: Model, caches: list[NaiveCache], latents: Tensor, time: float) -> Tensor:
    """Returns the velocity of one image. It makes one forward for each cache, so just one for a merged cache."""
    full, no_text, no_image = torch.cat([model(latents[0], time, cache) for cache in caches])
    return torch.lerp(no_image, torch.lerp(no_text, full, 4.0), 1.5)[None]


def euler(velocity: Callable[[Tensor, float], Tensor], latents: Tensor, times: list[float]) -> Tensor:
    for time, later in pairwise(times):
        latents = latents + (later - time) * velocity(latents, time)
    return latents


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = Model()
    noise = torch.randn(1, 16, WIDTH)
    times = torch.linspace(1, 0, 25).tolist()
    caches = branches(model, image=torch.randn(16, WIDTH), text=torch.randn(7, WIDTH))
    merged = NaiveCache.merge(caches)
    print(f"branch lengths {merged.key_values_lens}, {merged.nbytes:,} bytes")

    serial = euler(partial(guided, model, caches), noise, times)
    velocity = partial(guided, model, [merged])
    difference = (euler(velocity, noise, times) - serial).abs().max()
    print(f"one merged forward differs from three serial ones by {difference:.1e}")

    budgeted = cfgcache.sample(euler, velocity, noise, times, budget=0.5, prediction="flow", on_report=print)
    print(f"with half of the steps predicted, by {(budgeted - serial).abs().max():.1e}")


if __name__ == "__main__":
    main()
