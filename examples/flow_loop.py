"""A budget for a loop of your own: Euler's method on a flow model, as the Flux and Wan repositories write it.

The demo's pipeline only lends its parts here. It draws stock's picture on the left, and the budget's on the right.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

import cfgcache
from cfgcache.integrations.diffusers import demo

torch.set_grad_enabled(False)
pipe = demo.load()
prompt, prompt_mask, negative, negative_mask = pipe.encode_prompt("a red lighthouse on the sea at dusk")
text = torch.cat([negative, prompt])
mask = torch.cat([negative_mask, prompt_mask])


def velocity(x: Tensor, sigma: float) -> Tensor:
    time = torch.full([2], 1000 * sigma)
    unguided, guided = pipe.transformer(torch.cat([x, x]), text, time, encoder_attention_mask=mask).sample.chunk(2)
    return unguided.lerp(guided, 4.5)


def euler(model: Callable[[Tensor, float], Tensor], x: Tensor, sigmas: list[float]) -> Tensor:
    for sigma, lower in pairwise(sigmas):
        x = x + (lower - sigma) * model(x, sigma)
    return x


noise = torch.randn(1, 8, 16, 16, generator=torch.Generator().manual_seed(0))
sigmas = torch.linspace(1, 0, 41).tolist()

stock = euler(velocity, noise, sigmas)
ours = cfgcache.sample(euler, velocity, noise, sigmas, budget=0.33, prediction="flow", on_report=print)

pixels = pipe.vae.decode(torch.cat([stock, ours]) / pipe.vae.config.scaling_factor).sample
pipe.image_processor.postprocess(torch.cat(tuple(pixels), dim=2)[None])[0].save("flow_loop.png")
