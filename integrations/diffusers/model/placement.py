"""Keeps the weights that precomputed modulation makes idle off the GPU."""

import weakref
from typing import Any

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import Tensor, nn

from ...common import modules, offload
from ..families import specs_of
from .survey import Survey

Place = tuple[nn.Module, str, Tensor]


def offload_modulation(pipe: Any, device: torch.device | str) -> None:
    """Move all but the denoiser's modulation layers, which stay on the host. Call it in place of `pipe.to(device)`.

    They then come to the device whenever they are called, which under `cfgcache.enable` is once or twice a call.
    Do it before compiling.
    """
    specs = specs_of(pipe)
    modulated = [spec for spec in specs if spec.family and spec.family.modulation]
    if not modulated:
        raise ValueError(f"this {type(pipe).__name__} has no modulation that cfgcache computes ahead; use its to()")
    if any(offload.is_offloaded(spec.module) for spec in specs):
        raise ValueError("the pipeline is already offloaded; call this in place of its other ways to offload")
    device = torch.empty(0, device=device).device  # raises before anything has moved
    layers = {layer for spec in modulated for layer in Survey(spec).modulation}
    owners = (module for spec in modulated for module in spec.model.modules())
    places = {child: (owner, name) for owner in owners for name, child in owner.named_children() if child in layers}
    try:
        for owner, name in places.values():
            setattr(owner, name, nn.Identity())
        pipe.to(device)
    finally:
        for layer, (owner, name) in places.items():
            setattr(owner, name, layer)
    watch = _LoraWatch()
    for layer in places:
        add_hook_to_module(layer.cpu(), FromHost(device, watch))


class FromHost(ModelHook):
    """Lends a module a copy of its weights on the device.

    accelerate's own offload leaves placeholders in the module, into which a LoRA would be loaded or fused to no effect.
    """

    def __init__(self, device: torch.device, watch: "_LoraWatch") -> None:
        self.device = device
        self.watch = watch
        self.offload = True  # as in accelerate's hook: while it is False, the weights stay where they are
        self._lent: list[Place] = []

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.offload:
            if self._lent:  # an error kept the last call from ending
                _move(_places(module), torch.device("cpu"))
            self._lent = [place for place in _places(module) if place[2].is_cpu]  # a wrapper may have lent them
            _move(self._lent, self.device)
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        while self.offload and self._lent:
            setattr(*self._lent.pop())
        return output


class _LoraWatch:
    """Hooks the wrapper that a LoRA puts in a layer's place, so that its weights move with the layer's.

    torch tells of that only through a global hook, which lasts as long as some layer holds this object.
    """

    def __init__(self) -> None:
        weakref.finalize(self, nn.modules.module.register_module_module_registration_hook(_follow).remove)

    def __reduce__(self) -> Any:
        return type(self), ()


def _follow(owner: nn.Module, name: str, wrapper: nn.Module | None) -> None:
    layer = modules.child(owner, name)
    if layer is not None and wrapper is not None and not modules.accelerate_hooks(wrapper):
        for hook in modules.accelerate_hooks(layer):
            if isinstance(hook, FromHost):
                add_hook_to_module(wrapper, FromHost(hook.device, hook.watch))


def _places(layer: nn.Module) -> list[Place]:
    return [(module, name, weight) for module in layer.modules() for name, weight in modules.own_weights(module)]


def _move(places: list[Place], device: torch.device) -> None:
    for module, name, weight in places:
        moved = weight.to(device)
        is_stripped = isinstance(weight, nn.Parameter) and not isinstance(moved, nn.Parameter)
        setattr(module, name, nn.Parameter(moved, requires_grad=False) if is_stripped else moved)
