"""Decides whether a denoiser, as it stands now, is one that its family understands."""

import re
from typing import Any

import torch
from torch import nn

from cfgcache.patching import unpatched

from ..common import modules
from ..common.fallback import Unsupported
from . import internals
from .families import FAMILIES
from .family import Arguments, Plan, Stage

TRAINING = "the denoiser is in training mode; call its eval()"

Chain = tuple[nn.Module, ...]


def find_denoisers(pipe: Any) -> list[nn.Module]:
    found = {
        id(model): model
        for name, model in vars(pipe).items()
        if isinstance(model, nn.Module)
        and (type(modules.unwrapped(model)) in FAMILIES or re.search("unet|transformer", name))
    }
    return list(found.values())


class Denoiser:
    """A model of a known family. Raises `Unsupported` for any other."""

    def __init__(self, model: nn.Module) -> None:
        self._wrapper, model = model, modules.unwrapped(model)
        if type(model) not in FAMILIES:
            raise Unsupported(f"{type(model).__name__} is not of a supported family")
        internals.check_unsharded(model)
        self.model = model
        self.family = FAMILIES[type(model)]
        self._survey()
        self._check_modules()
        self.settled = False  # inspected, and has no hook that could change it
        # What in the whole model could treat a row or a call by its place, against what packing and sharing assume.
        self.why_not_plain: str | None = None

    def inspect(self) -> bool:
        """Check everything again. Returns whether the weights behind the caches have changed."""
        if torch.is_grad_enabled():
            raise Unsupported("gradients are enabled")
        stale = self._state != self._read_state()
        if stale:
            self._survey()
        if self.model.training or any(dropout.training for dropout in self._dropouts):
            raise Unsupported(TRAINING)
        for attn in self.layers:
            processor = unpatched(attn.processor)
            if not self._has_known_processor(attn):
                raise Unsupported(f"{type(processor).__name__} is not a known {self.family.name} attention processor")
        self.settled = not self._check_modules()
        obstacles = {
            "the denoiser is compiled": self.compiled,
            f"the denoiser has a cache of its own ({self.block_cache})": self.block_cache,
            "a module or a hook is not one that cfgcache knows": self._unwatched or not self._all_known,
            "a layer quantises its input": self._ties_rows,
            "an attention processor is not one that cfgcache knows": not all(
                map(self._has_known_processor, self._attentions)
            ),
        }
        before, self.why_not_plain = self.why_not_plain, next((why for why in obstacles if obstacles[why]), None)
        return stale or before != self.why_not_plain

    def admit(self, plan: Plan, arguments: Arguments) -> None:
        """Raises `Unsupported` if the way that the model is run rules out this plan."""
        if self.block_cache and not plan.keeps_block_shapes:
            raise Unsupported(f"the denoiser has a cache of its own ({self.block_cache}), which keeps stock's shapes")
        if self.compiled and self.block_cache:  # a skipped layer would look like one that the graph hid from us
            raise Unsupported(f"the denoiser is compiled and has a cache of its own ({self.block_cache})")
        if self.compiled and not plan.outputs:
            raise Unsupported(f"the denoiser is compiled, and {self.family.name}'s savings here would undo its fusions")
        # Compiled code scales its LoRA layers only within the graph, which our layers run outside of.
        settings = (value or {} for name, value in arguments.items() if name.endswith("attention_kwargs"))
        if self._compiled_whole and any(keywords.get("scale", 1) != 1 for keywords in settings):
            raise Unsupported("the denoiser is compiled whole and given a LoRA scale; set it with set_adapters")
        if self.compiled:
            plan.hold_shapes()

    @property
    def why_nothing_is_skipped(self) -> str | None:
        offload = "under group offload a module's call moves its neighbours' weights" if self._group_offloaded else None
        return self.why_not_plain or offload

    def _has_known_processor(self, attn: Any) -> bool:
        kind = type(unpatched(attn.processor))
        return self.family.checked or (
            kind in self.family.processors and modules.is_library_code(kind.__call__, "diffusers")
        )

    def chains(self, stages: tuple[Stage, ...]) -> list[Chain]:
        if stages not in self._chains:
            self._chains[stages] = [chain for stage in stages for chain in self._resolve(stage) if chain]
        return self._chains[stages]

    def _resolve(self, stage: Stage) -> list[Chain]:
        if isinstance(stage, tuple):
            return [tuple(self._modules[name] for name in stage)]
        matches = [module for name, module in self._modules.items() if name and re.fullmatch(stage, name)]
        chains = [tuple(module) if isinstance(module, nn.ModuleList) else (module,) for module in matches]
        if not self.family.checked:
            return chains
        if not chains:
            raise Unsupported(f"no module of {type(self.model).__name__} is named {stage!r}")
        return [(module,) for chain in chains for module in chain]  # each link's inputs can then be compared

    def _is_known(self, module: nn.Module) -> bool:
        return self.family.checked or modules.is_library_code(type(module).forward, "diffusers")

    def _survey(self) -> None:
        self._modules = dict(self.model.named_modules())
        self._chains: dict[tuple[Stage, ...], list[Chain]] = {}
        self._attentions = [module for module in self._modules.values() if hasattr(module, "processor")]
        self._all_known = all(map(self._is_known, self._modules.values()))
        self._ties_rows = any(map(modules.quantises_its_input, self._modules.values()))
        self._group_offloaded = internals.is_group_offloaded(self.model)
        names = self._layer_names = [name for name in self._modules if name and re.fullmatch(self.family.layers, name)]
        if self.family.layers and not names:
            raise Unsupported(f"this {type(self.model).__name__} has no attention layer that reads the condition")
        self.layers: dict[Any, int] = {self._modules[name]: index for index, name in enumerate(names)}
        self._dropouts = [module for module in self._modules.values() if isinstance(module, nn.Dropout) and module.p]
        # The modules whose calls a plan changes: those that hold the layers, and all that fill the cache.
        holders = {".".join(name.split(".")[:depth]) for name in names for depth in range(name.count(".") + 1)}
        self._holders = [module for name, module in self._modules.items() if name in holders]
        inside = tuple(f"{name}." if name else "" for name in (*names, *self.family.sources))
        self._route = {name for name in self._modules if name in holders or f"{name}.".startswith(inside)}
        for name, module in self._modules.items():
            if name in self._route and not self._is_known(module):
                raise Unsupported(f"{name or 'the denoiser'} has a forward from outside diffusers")
            if name in self._route and modules.quantises_its_input(module):
                raise Unsupported(f"{name} quantises its input, by a scale that other tokens may share")
        self._state = self._read_state()

    def _returns_image_tokens(self, name: str) -> bool:
        """Whether it is among the blocks, and is no part of a layer that a plan stands in for."""
        if not self._layer_names:
            return True  # no plan of this family can be admitted anyway
        stack = name.partition(".")[0]
        is_among_blocks = stack == "proj_out" or any(layer.startswith(f"{stack}.") for layer in self._layer_names)
        return is_among_blocks and not any(name.startswith(f"{layer}.") for layer in self._layer_names)

    def _read_state(self) -> list[Any]:
        sources = [getattr(self.model, name, None) if name else self.model for name in self.family.sources]
        roots = [module for module in sources if module is not None]
        roots += [] if self.model in roots else self.layers
        autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
        backends = [internals.chosen_backend(unpatched(attn.processor)) for attn in self.layers]
        return [*autocast, *backends, internals.child_ids(self._holders), *internals.weight_marks(roots)]

    def _check_modules(self) -> bool:
        """Notes the hooks that a pass must watch, and returns whether there are hooks of any kind."""
        customised = modules.customised(self._modules.items())
        self.block_cache = internals.call_counting_cache(self.model, [module for _, module in customised])
        for name, module in customised:
            tolerated = internals.BLOCK_CACHE_HOOKS if self._returns_image_tokens(name) else ()
            if what := modules.foreign_forward(module, tolerated):
                cause = f" ({self.block_cache})" if self.block_cache and "replaced" in what else ""
                raise Unsupported(f"{name or 'the denoiser'} {what}{cause}")
        self._compiled_whole = modules.is_compiled(self._wrapper) or modules.is_compiled(self.model)
        self.compiled = self._compiled_whole or any(modules.is_compiled(module) for _, module in customised)
        # The root's own hooks run outside our pass, unless a wrapper or compiled code makes its call. Those off the
        # route see what they would under stock.
        tables = {name: modules.hook_tables(module) for name, module in customised}
        if "" in tables and (self._wrapper is not self.model or modules.entry_point(self.model) != "forward"):
            tables["the denoiser"] = tables.pop("")
        tables["every module"] = modules.hook_tables(None)
        hooked = [name for name in tables if any(tables[name])]
        self.hooks = {
            name: tables[name] for name in hooked if name and (name in self._route or name not in self._modules)
        }
        self._unwatched = any(name and name not in self.hooks for name in hooked)
        if self.hooks and torch.is_inference_mode_enabled():
            raise Unsupported(f"inference mode would hide an edit by the hook on {next(iter(self.hooks))}")
        if self.hooks and (self.compiled or self.block_cache):
            # An edit cannot be seen in compiled code, and a block cache would count the pass that is run again.
            raise Unsupported(
                f"the hook on {next(iter(self.hooks))} cannot be watched beside compiling or a block cache"
            )
        return bool(hooked)
