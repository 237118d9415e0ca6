"""What cfgcache knows of one model in the denoising loop, and what the model's state rules out."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cfgcache.patching import Slot, attribute, unpatched

from ..common import modules
from ..common.fallback import Unsupported, as_unsupported, attempt
from ..common.fingerprint import autocast_state
from ..common.hooks import Hooks
from ..common.offload import Offloading
from . import internals
from .batching import Arguments
from .families import family_of
from .family import Stage

# diffusers' usual names. Learning these from the run would mistake a prompt that changes at every step for one.
LATENTS = re.compile(r"(audio_)?hidden_states|sample|x|latents|(vision|sound|action)_tokens")
TIME = re.compile(r"t|(\w+_)?(timesteps?|sigma)|timestep_(r|ratio|indices)")
RESIDUALS = re.compile(r"\w+_additional_residuals?|\w*controlnet_(\w*block_samples|hidden_states)")

ROOT = "the denoiser"
Chain = tuple[nn.Module, ...]


@functools.lru_cache
def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Of a method, without `self`."""
    return list(inspect.signature(function).parameters)[1:]


@functools.lru_cache
def _is_usually_moving(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (LATENTS, TIME, RESIDUALS))


def _check(method: Callable[["DenoiserSpec"], None]) -> Callable[["DenoiserSpec"], None]:
    """A check raises `Unsupported`. One that has passed is not run again until the model may have changed."""

    def check(spec: "DenoiserSpec") -> None:
        if method not in spec.passed:
            with as_unsupported(f"cfgcache cannot inspect this {type(spec.model).__name__}"):
                method(spec)
            spec.passed.add(method)

    return check


class DenoiserSpec:
    """`module` is the pipeline's component `name`, and `model` is what `torch.compile` or peft has wrapped in it."""

    def __init__(self, name: str, module: nn.Module, may_change: bool, watch_all: bool) -> None:
        self.module, self.model = module, modules.unwrapped(module)
        self.family = family = family_of(type(self.model))
        self.parameters = parameter_names(type(self.model).forward)
        self.latents = family.latents if family else next(filter(LATENTS.fullmatch, self.parameters), "")
        self.time = family.time if family else next(filter(TIME.fullmatch, self.parameters), "")
        self.is_denoiser = bool(family or re.search("unet|transformer", name))
        self.is_users = bool(family and family.registered)  # its modules are taken on trust, and its stages checked
        self.is_controlnet = "controlnet" in name
        self.may_change = may_change  # between two passes
        self.sources = ("",) if watch_all or not family else family.sources  # of the weights that are watched
        self.revision, self.last_change = 0, ""
        self.passed: set[Any] = set()
        self._state: list[Any] = []
        self._hook_ids: list[int] = []

    def moves(self, name: str) -> bool:
        """Whether this argument changes from step to step."""
        return name in (self.latents, self.time) or _is_usually_moving(name)

    def shapes_cache(self, name: str) -> bool:
        """Whether a plan may read this argument. In a diffusers that we have not tested, any may matter."""
        return not self.family or name in self.family.condition or name.endswith("kwargs") or not self.is_tested

    def odd_rows(self, arguments: Arguments, rows: slice) -> Arguments:
        return self.family.take_rows(arguments, rows) if self.family else {}

    def refresh(self) -> None:
        """Call before each pass. `revision` rises when what earlier passes computed no longer holds."""
        if self.revision and not self.may_change:
            return
        self.passed.clear()
        for name in ("offloading", "compiled_blocks"):
            vars(self).pop(name, None)
        with as_unsupported(f"cfgcache cannot inspect this {type(self.model).__name__}"):
            stale = not self.revision or self._state != self._read_state()
            if stale:
                self._survey()
            self._read_hooks()
            self.may_change |= bool(self.hooks)
            if stale and self.may_change:
                self._state = self._read_state()
            hook_ids = [key for tables in self.inner_hooks.values() for table in tables for key in table]
            if stale or hook_ids != self._hook_ids:
                self.revision, self._hook_ids = self.revision + 1, hook_ids
                self.last_change = "the weights changed" if stale else "a hook was added or removed"
            self.why_not_plain = self._why_not_plain()

    @_check
    def check_skippable(self) -> None:
        """That a pass may be left out, or run on another rank."""
        self._check_inference()
        if self.block_cache:
            raise Unsupported(f"the denoiser has a cache of its own ({self.block_cache}), which must see every pass")

    @_check
    def check_splittable(self) -> None:
        """A processor that finds its branches by splitting the batch errs too little at high noise to be caught."""
        for kind in map(type, self.processors):
            if kind.__name__.startswith("PAG") or not kind.__module__.startswith("diffusers.models."):
                raise Unsupported(f"{kind.__name__} may count on having every branch in its batch")

    @_check
    def check_parallel(self) -> None:
        """That a call depends on nothing but its arguments and the weights."""
        if not self.latents:
            raise Unsupported(f"{type(self.model).__name__}'s latents have no known name")
        self.check_skippable()
        self.check_splittable()
        self._check_modules(lambda name: True)
        if self.inner_hooks and self.compiled:
            raise Unsupported(f"compiling would hide an edit by the hook on {next(iter(self.inner_hooks))}")

    @_check
    def check_plannable(self) -> None:
        """That the family's plan computes what the model would."""
        assert self.family
        self._check_inference()
        if self.family.layers and not self.layers:
            raise Unsupported(f"this {type(self.model).__name__} has no attention layer that reads the prompt")
        if any(dropout.training for dropout in self._dropouts):
            raise Unsupported("a dropout layer is in training mode; call the denoiser's eval()")
        for processor in (unpatched(attn.processor) for attn in self.layers):
            if not self._is_known_processor(processor):
                raise Unsupported(f"{type(processor).__name__} is not a known {self.family.name} attention processor")
        self._check_modules(self._route.__contains__)
        if hooked := next(iter(self.watched_hooks), None):
            if torch.is_inference_mode_enabled():
                raise Unsupported(f"inference mode would hide an edit by the hook on {hooked}")
            if self.compiled or self.block_cache:  # the cache would count a pass that is run again
                raise Unsupported(f"the hook on {hooked} cannot be watched beside compiling or a block cache")

    @_check
    def check_tabled(self) -> None:
        """That only the family's modulation layers see the rows of other timesteps."""
        self.check_skippable()
        self.check_plannable()
        for name, tables in self.inner_hooks.items():
            if any(modules.is_users_hook(hook) for table in tables for hook in list(table.values())):
                timed = {each for module in self.time_path for each in module.modules()}
                if name not in self._modules or not timed.isdisjoint(self._modules[name].modules()):
                    raise Unsupported(f"{name} has a hook")

    def why_not(self, check: Callable[[], None]) -> str | None:
        return attempt(check, None)[1]

    @property
    def processors(self) -> list[Any]:
        return [unpatched(attn.processor) for attn in self._attentions]

    @functools.cached_property
    def offloading(self) -> Offloading:
        return Offloading(self.model)

    @functools.cached_property
    def blocks(self) -> list[nn.Module]:
        """The modules that the model's own `forward` calls."""
        found = list(self.model.children())
        for module in found:
            found += module.children() if isinstance(module, (nn.ModuleList, nn.ModuleDict)) else ()
        return [module for module in found if not isinstance(module, (nn.ModuleList, nn.ModuleDict))]

    @property
    def modulation(self) -> Chain:
        return self.matching(self.family.modulation.layers if self.family and self.family.modulation else "")

    @property
    def has_modulation_on_host(self) -> bool:
        """By `offload_modulation`, whose hooks would break a graph that called those layers."""
        return any(map(modules.accelerate_hooks, self.modulation[:1])) and not modules.accelerate_hooks(self.model)

    @property
    def time_path(self) -> Chain:
        """The modulation, and then the modules that make its input."""
        assert self.family and self.family.modulation
        return *self.modulation, *self.matching(self.family.modulation.embedders)

    @functools.cached_property
    def compiled_blocks(self) -> list[nn.Module]:
        return [module for _, module in self._customised if module is not self.model and modules.is_compiled(module)]

    @property
    def cache_sources(self) -> Chain:
        """The modules that turn a condition into K/V."""
        assert self.family
        return self._roots(self.family.kv_sources or self.family.sources)

    def chains(self, stages: tuple[Stage, ...]) -> list[Chain]:
        if stages not in self._chains:
            self._chains[stages] = [chain for stage in stages for chain in self._resolve(stage) if chain]
        return self._chains[stages]

    def _resolve(self, stage: Stage) -> list[Chain]:
        if isinstance(stage, tuple):
            return [tuple(self._modules[name] for name in stage)]
        matches = [self._modules[name] for name in self._named(stage)]
        chains = [tuple(module) if isinstance(module, nn.ModuleList) else (module,) for module in matches]
        if not self.is_users:
            return chains
        if not chains:
            raise Unsupported(f"no module of {type(self.model).__name__} is named {stage!r}")
        return [(module,) for chain in chains for module in chain]  # each link's inputs can then be compared

    def matching(self, pattern: str) -> Chain:
        if pattern not in self._matches:
            self._matches[pattern] = tuple(self._modules[name] for name in self._named(pattern))
        return self._matches[pattern]

    def patch(self, module: nn.Module, around: Callable[..., Any]) -> Slot:
        """Around a module's forward: outside its own compiled code, and seen by any graph that holds it."""
        is_traced = self.compiled and not modules.is_compiled(module)
        return attribute(module, modules.entry_point(module), around)._replace(is_traced=is_traced)

    def _named(self, pattern: str) -> list[str]:
        return list(filter(re.compile(pattern).fullmatch, list(self._modules)[1:]))

    def _survey(self) -> None:
        found = self._modules = dict(self.model.named_modules())
        vars(self).pop("blocks", None)
        self._matches: dict[str, Chain] = {}
        self._chains: dict[tuple[Stage, ...], list[Chain]] = {}
        self._attentions = [m for m in found.values() if modules.holds(m, "processor")]
        kinds: set[Any] = set() if self.is_users else set(map(type, found.values()))
        foreign = {kind for kind in kinds if not modules.is_library_code(kind.forward, "diffusers")}
        self._foreign = [name for name, module in found.items() if type(module) in foreign]
        self._quantising = [name for name, module in found.items() if modules.quantises_its_input(module)]
        self._dropouts = [module for module in found.values() if isinstance(module, nn.Dropout) and module.p]
        names = self._layer_names = self._named(self.family.layers) if self.family else []
        self.layers: dict[Any, int] = {found[name]: index for index, name in enumerate(names)}
        self.backends = [internals.chosen_backend(unpatched(attn.processor)) for attn in self.layers]
        self.is_tested = self.is_users or internals.is_tested(unpatched(attn.processor) for attn in self.layers)
        # The route is the modules whose calls a plan changes: those that hold the layers, and all that fill the cache.
        holders = {".".join(name.split(".")[:depth]) for name in names for depth in range(name.count(".") + 1)}
        self._holders = [found[name] for name in holders]
        inside = tuple(f"{name}." if name else "" for name in (*(self.family.sources if self.family else ()), *names))
        self._route = holders | {name for name in found if f"{name}.".startswith(inside)}

    def _roots(self, sources: tuple[str, ...]) -> Chain:
        found = (getattr(self.model, name, None) if name else self.model for name in sources)
        return *(module for module in found if module is not None), *(() if "" in sources else self.layers)

    def _read_state(self) -> list[Any]:
        roots, autocast = self._roots(self.sources), autocast_state()
        backends = [internals.chosen_backend(unpatched(attn.processor)) for attn in self.layers]
        # A callback may swap a processor, or set an IP-Adapter's scale.
        scales = [(id(each), repr(getattr(each, "scale", None))) for each in self.processors if "" in self.sources]
        weights = internals.weight_marks(roots, (module for _, module in self._customised))
        return [*autocast, *backends, *scales, internals.child_ids(self._holders), *weights]

    def _read_hooks(self) -> None:
        customised = self._customised = modules.customised(self._modules.items())
        self.block_cache = internals.call_counting_cache(self.model, [module for _, module in customised])
        self.has_wrapped_forwards = bool(customised)
        self.is_group_offloaded = any("group_offloading" in modules.diffusers_hooks(m) for _, m in customised)
        self.compiled_whole = modules.is_compiled(self.module) or modules.is_compiled(self.model)
        self.compiled = self.compiled_whole or any(modules.is_compiled(module) for _, module in customised)
        tables = {name or ROOT: modules.hook_tables(module) for name, module in customised}
        tables["every module"] = modules.hook_tables(None)
        self.hooks: Hooks = {name: pair for name, pair in tables.items() if any(pair)}
        # The root's own hooks run outside our pass, unless a wrapper or compiled code makes its call.
        outside = self.module is self.model and modules.entry_point(self.model) == "forward"
        self.inner_hooks = {n: pair for n, pair in self.hooks.items() if n != ROOT or not outside}
        # Those off the route see what they would under stock.
        self.watched_hooks = {
            n: pair for n, pair in self.inner_hooks.items() if n in self._route or n not in self._modules
        }

    def _why_not_plain(self) -> str | None:
        """What in the whole model could treat a row or a call by its place, against what packing and sharing assume."""
        if self.block_cache:
            return f"the denoiser has a cache of its own ({self.block_cache})"
        if self._foreign or len(self.watched_hooks) < len(self.inner_hooks):
            return "a module or a hook is not one that cfgcache knows"
        if self._quantising:
            return "a layer quantises its input"
        if not all(map(self._is_known_processor, {type(each): each for each in self.processors}.values())):
            return "an attention processor is not one that cfgcache knows"
        return None

    def _check_inference(self) -> None:
        if torch.is_grad_enabled():
            raise Unsupported("gradients are enabled; call the pipeline under torch.no_grad()")
        if self.model.training:
            raise Unsupported("the denoiser is in training mode; call its eval()")

    def _check_modules(self, matters: Callable[[str], bool]) -> None:
        internals.check_unsharded(self.model)
        for name in filter(matters, self._foreign):
            raise Unsupported(f"{name or ROOT} has a forward from outside diffusers")
        for name in filter(matters, self._quantising):
            raise Unsupported(f"{name} quantises its input, by a scale that other tokens may share")
        for name, module in self._customised:
            tolerated = internals.BLOCK_CACHE_HOOKS if self.block_cache and self._returns_image_tokens(name) else ()
            if what := modules.foreign_forward(module, tolerated):
                cause = f" ({self.block_cache})" if self.block_cache and "replaced" in what else ""
                raise Unsupported(f"{name or ROOT} {what}{cause}")

    def _is_known_processor(self, processor: Any) -> bool:
        kind = type(processor)
        is_named = self.family is not None and kind.__name__ in self.family.processors
        is_diffusers = kind.__module__.startswith("diffusers.models.")
        return self.is_users or (is_named and is_diffusers and modules.is_library_code(kind.__call__, "diffusers"))

    def _returns_image_tokens(self, name: str) -> bool:
        """Whether it is among the blocks, and is no part of a layer that a plan replaces."""
        stack, layers = name.partition(".")[0], self._layer_names
        is_among_blocks = not layers or stack == "proj_out" or any(layer.startswith(f"{stack}.") for layer in layers)
        return is_among_blocks and not any(name.startswith(f"{layer}.") for layer in layers)
