"""Decides whether a denoiser, as it stands now, is one that its family understands."""

import inspect
import re
from typing import Any

import torch
from torch import nn

from . import internals
from .families import FAMILIES
from .family import Unsupported
from .overlay import beneath


def find_denoisers(pipe: Any) -> list[nn.Module]:
    found = {
        id(model): model
        for name, model in vars(pipe).items()
        if isinstance(model, nn.Module) and (type(model) in FAMILIES or re.search("unet|transformer", name))
    }
    return list(found.values())


class Denoiser:
    """A model of a known family. Raises `Unsupported` for any other."""

    def __init__(self, model: nn.Module) -> None:
        if internals.is_compiled(model):
            raise Unsupported("the denoiser is compiled")
        if type(model) not in FAMILIES:
            raise Unsupported(f"{type(model).__name__} is not of a supported family")
        self.model = model
        self.family = FAMILIES[type(model)]
        self.parameter_names = list(inspect.signature(type(model).forward).parameters)[1:]
        self._survey()
        self._check_modules()
        self.settled = False  # inspected, and has no hook that could change it

    def inspect(self) -> bool:
        """Check everything again. Returns whether the weights behind the caches have changed."""
        if torch.is_grad_enabled():
            raise Unsupported("gradients are enabled")
        stale = self._state != self._read_state()
        if stale:
            self._survey()
        if any(dropout.training for dropout in self._dropouts):
            raise Unsupported("dropout is active, since the denoiser is in training mode")
        for attn in self.layers:
            processor = beneath(attn.processor)
            if type(processor) not in self.family.processors:
                raise Unsupported(f"{type(processor).__name__} is not a known {self.family.name} attention processor")
            if override := internals.attention_override(processor):
                raise Unsupported(f"the denoiser uses {override}")
        self._check_modules()
        self.settled = not self.hooked and not any(internals.hook_tables(self.model))
        return stale

    def _survey(self) -> None:
        self._modules = dict(self.model.named_modules())
        names = [name for name in self._modules if re.fullmatch(self.family.layers, name)]
        if not names:
            raise Unsupported(f"this {type(self.model).__name__} has no attention layer that reads the condition")
        self.layers: dict[Any, int] = {self._modules[name]: index for index, name in enumerate(names)}
        self._dropouts = [module for module in self._modules.values() if isinstance(module, nn.Dropout) and module.p]
        # The condition passes through these, so their code must be the code that the family was written for.
        route = [name for name in self.family.sources if name in self._modules]
        route += [".".join(name.split(".")[:depth]) for name in names for depth in range(name.count(".") + 2)]
        self._route = {name: self._modules[name] for name in route}
        for name, module in self._route.items():
            if not type(module).forward.__module__.startswith(("diffusers.", "torch.")):
                raise Unsupported(f"{name or 'the denoiser'} has a forward from outside diffusers")
        self._state = self._read_state()

    def _read_state(self) -> list[Any]:
        sources = [getattr(self.model, name, None) if name else self.model for name in self.family.sources]
        roots = [module for module in sources if module is not None]
        roots += [] if self.model in roots else self.layers
        autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
        return [*autocast, internals.child_ids(self._route.values()), *internals.weight_marks(roots)]

    def _check_modules(self) -> None:
        customised = internals.customised(self._modules.items())
        for name, module in customised:
            if what := internals.foreign_forward(module):
                raise Unsupported(f"{name or 'the denoiser'} {what}")
        # The root's own hooks run outside our pass.
        self.hooked = [(name, module) for name, module in customised if name and any(internals.hook_tables(module))]
