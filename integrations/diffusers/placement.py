"""Keeps the weights that a table makes idle off the GPU."""

from typing import Any

import accelerate
import torch
from torch import nn

from ..common import offload
from .spec import DenoiserSpec


def offload_modulation(pipe: Any, device: torch.device | str) -> None:
    """In place of `pipe.to(device)`: moves all but the denoiser's modulation layers, which stay on the host.

    They then come to the device whenever they are called, which under `cfgcache.enable` is once or twice a call.
    Do it after loading LoRAs and before compiling. As after sequential offload, the pipeline cannot be moved again.
    """
    models = {name: part for name, part in vars(pipe).items() if isinstance(part, nn.Module)}
    specs = [DenoiserSpec(name, model, False, False) for name, model in models.items()]
    tabled = [spec for spec in specs if spec.family and spec.family.modulation]
    if not tabled:
        raise ValueError(f"this {type(pipe).__name__} has no modulation that cfgcache computes ahead; use its to()")
    if any(offload.is_offloaded(model) for model in models.values()):
        raise ValueError("the pipeline is already offloaded; call this in place of its other ways to offload")
    device = torch.empty(0, device=device).device  # raises before anything has moved
    for spec in tabled:
        spec.refresh()
    layers = {layer for spec in tabled for layer in spec.modulation}
    owners = (module for spec in tabled for module in spec.model.modules())
    places = {child: (owner, name) for owner in owners for name, child in owner.named_children() if child in layers}
    try:
        for owner, name in places.values():
            setattr(owner, name, nn.Identity())
        pipe.to(device)
    finally:
        for layer, (owner, name) in places.items():
            setattr(owner, name, layer)
    for layer in places:
        accelerate.cpu_offload(layer, device)
