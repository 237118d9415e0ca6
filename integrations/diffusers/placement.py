"""Keeps the weights that a table makes idle off the GPU."""

from typing import Any

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import Tensor, nn

from ..common import modules, offload
from .spec import DenoiserSpec


def offload_modulation(pipe: Any, device: torch.device | str) -> None:
    """In place of `pipe.to(device)`: moves all but the denoiser's modulation layers, which stay on the host.

    They then come to the device whenever they are called, which under `cfgcache.enable` is once or twice a call.
    Do it before compiling.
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
    for layer, (owner, name) in places.items():
        layer.cpu()
        _hook(owner, name, device)


def _hook(owner: nn.Module, name: str, device: torch.device) -> None:
    for module in owner.get_submodule(name).modules():
        if _weights(module) and not modules.accelerate_hooks(module):
            add_hook_to_module(module, FromHost(owner, name, device))


class FromHost(ModelHook):
    """Lends a module a copy of its weights on the device.

    accelerate's own offload leaves placeholders in the module, into which a LoRA would be loaded or fused to no effect.
    """

    def __init__(self, owner: nn.Module, name: str, device: torch.device) -> None:
        self._owner, self._name, self._device = owner, name, device
        self._host: dict[str, Tensor] = {}
        self.offload = True  # as in accelerate's hook: while it is False, the weights stay where they are

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        _hook(self._owner, self._name, self._device)  # a LoRA loaded since then runs after its base layer
        if self.offload:
            self._host = _place(module, _weights(module), "cpu")  # they are on the device only after an error
            _place(module, self._host, self._device)
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        if self.offload:
            _place(module, self._host, "cpu")
            self._host = {}
        return output


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))


def _place(module: nn.Module, weights: dict[str, Tensor], device: torch.device | str) -> dict[str, Tensor]:
    for name, weight in weights.items():
        moved = weight.to(device)
        is_stripped = isinstance(weight, nn.Parameter) and not isinstance(moved, nn.Parameter)
        setattr(module, name, nn.Parameter(moved, requires_grad=False) if is_stripped else moved)
    return _weights(module)
