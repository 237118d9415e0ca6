"""A denoiser's modules as they stand now: which is which, and how they are hooked, offloaded and compiled."""

import functools
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any

from cachetools import LRUCache, cached
from torch import nn

from cfgcache.patching import Slot, attribute, unpatched

from ...common import modules
from ...common.changes import Parts
from ...common.fallback import Unsupported
from ...common.offload import Offloading
from ...common.quantised import is_token_wise
from .. import internals
from . import sources
from .family import Stage
from .spec import DenoiserSpec

ROOT = "the denoiser"
WEIGHTS_CHANGED = "the weights changed"
STACKS = nn.ModuleList, nn.ModuleDict

Chain = tuple[nn.Module, ...]


class _Outline:
    """Holds what models with the same tree of classes share, by place in `modules.walk`. It holds no module."""

    def __init__(self, found: list[nn.Module]) -> None:
        places = {module: place for place, module in enumerate(found)}
        self.places = {name: places[module] for name, module in found[0].named_modules() if module in places}
        self.names = {place: name for name, place in self.places.items()}
        self.kinds: dict[type, list[int]] = {}
        for place, module in enumerate(found):
            self.kinds.setdefault(type(module), []).append(place)
        self.attentions = [place for place, module in enumerate(found) if modules.holds(module, "processor")]
        self.named = functools.cache(self._named)

    def _named(self, pattern: str) -> list[str]:
        return list(filter(re.compile(pattern).fullmatch, list(self.places)[1:]))


_outline = cached(LRUCache(16), modules.tree_of, threading.Lock())(_Outline)


class Survey:
    """Describes a denoiser as it stands.

    It is taken at a call's first pass, and again wherever other code may have run.
    """

    def __init__(self, spec: DenoiserSpec, earlier: "Survey | None" = None) -> None:
        self.spec = spec
        self.model = spec.model
        family = spec.family
        self.modules = found = modules.walk([spec.model])
        self._outline = outline = _outline(found)
        self.layer_names = outline.named(family.layers) if family else []
        self.layers: dict[Any, int] = {self[name]: index for index, name in enumerate(self.layer_names)}
        self.attentions: list[Any] = [found[place] for place in outline.attentions]
        self.processors = [unpatched(attn.processor) for attn in self.attentions]
        self.backends = [internals.chosen_backend(unpatched(attn.processor)) for attn in self.layers]
        self.is_stale = False  # once the user's code has run
        self.verdicts: dict[Any, str | None] = {}  # what each function of `obstacles` has found
        self._shares: dict[tuple[Chain, ...], float] = {}
        self._chains: dict[tuple[Stage, ...], list[Chain]] = {}

        self.customised = custom = modules.customised(found)
        self.block_cache = internals.call_counting_cache(spec.model, custom)
        self.is_group_offloaded = any("group_offloading" in modules.diffusers_hooks(module) for module in custom)
        self.compiled_whole = modules.is_compiled(spec.module) or modules.is_compiled(spec.model)
        self.compiled_blocks = [each for each in custom if each is not spec.model and modules.is_compiled(each)]
        self.compiled = self.compiled_whole or bool(self.compiled_blocks)
        hooked = [module for module in (*custom, None) if modules.has_users_hook(module)]
        self.has_hooks = bool(hooked) or modules.has_users_hook(spec.module)
        # The root's own hooks run outside our pass, unless a wrapper or compiled code makes its call.
        is_outside = spec.module is spec.model and modules.entry_point(spec.model) == "forward"
        self.inner_hooks = [module for module in hooked if module is not spec.model or not is_outside]

        self.revision: int = earlier.revision if earlier else 0  # rises when what earlier passes computed may not hold
        self.last_change: str = earlier.last_change if earlier else ""
        if earlier and (change := self._change_from(earlier)):
            self.revision += 1
            self.last_change = change

    def __getitem__(self, name: str) -> nn.Module:
        return self.modules[self._outline.places[name]]

    def name_of(self, module: nn.Module | None) -> str:
        return "every module" if module is None else self._names[module] or ROOT

    def of_kind(self, wanted: Callable[[Any], bool]) -> list[Any]:
        return [self.modules[place] for kind, places in self._outline.kinds.items() if wanted(kind) for place in places]

    def matching(self, pattern: str) -> Chain:
        return tuple(self[name] for name in self._outline.named(pattern))

    def chains(self, stages: tuple[Stage, ...]) -> list[Chain]:
        if stages not in self._chains:
            self._chains[stages] = [chain for stage in stages for chain in self._resolve(stage) if chain]
        return self._chains[stages]

    def share_of(self, chains: tuple[Chain, ...]) -> float:
        """Returns the share of the model's modules that lie in these chains."""
        if chains not in self._shares:
            self._shares[chains] = len(modules.walk(each for chain in chains for each in chain)) / len(self.modules)
        return self._shares[chains]

    def shapes_cache(self, name: str) -> bool:
        """Returns whether a plan may read this argument. In code that we have not tested, any may matter."""
        family = self.spec.family
        return not family or name in family.condition or name.endswith("kwargs") or not self.is_tested

    def patch(self, module: nn.Module, around: Callable[..., Any], *bound: Any) -> Slot:
        """Returns a slot around a module's forward: outside its own compiled code, and seen by any outer graph."""
        is_traced = self.compiled and not modules.is_compiled(module)
        return attribute(module, modules.entry_point(module), around, *bound, is_traced=is_traced)

    def parts(self, names: Iterable[str]) -> list[nn.Module]:
        """Returns those of these modules that the model has."""
        return [self[name] for name in names if name in self._outline.places]

    @property
    def kinds(self) -> set[type]:
        return {*self._outline.kinds, *map(type, self.processors)}

    @functools.cached_property
    def is_tested(self) -> bool:
        return self.spec.is_users or all(map(sources.is_tested, self.kinds))

    @functools.cached_property
    def quantising(self) -> list[nn.Module]:
        """Returns the layers that are not known to treat each token by itself."""
        trusted_package = type(self.model).__module__.partition(".")[0] if self.spec.is_users else ""
        return [module for module in self.modules if not is_token_wise(module, trusted_package)]

    @functools.cached_property
    def offloading(self) -> Offloading:
        return Offloading(self.customised)

    @functools.cached_property
    def everything(self) -> Parts:
        return tuple(self.modules)

    @functools.cached_property
    def blocks(self) -> list[nn.Module]:
        """Returns the modules that the model's own `forward` calls."""
        found = list(self.model.children())
        for module in found:
            found += module.children() if isinstance(module, STACKS) else ()
        return [module for module in found if not isinstance(module, STACKS)]

    @functools.cached_property
    def modulation(self) -> Chain:
        family = self.spec.family
        return self.matching(family.modulation.layers) if family and family.modulation else ()

    @functools.cached_property
    def time_path(self) -> Chain:
        """Returns the modulation layers, and then the modules that make their input."""
        assert self.spec.family and self.spec.family.modulation
        return *self.modulation, *self.matching(self.spec.family.modulation.embedders)

    @property
    def has_modulation_on_host(self) -> bool:
        """Returns whether `offload_modulation` is in use, whose hooks would break a graph that called those layers."""
        return any(map(modules.accelerate_hooks, self.modulation[:1])) and not modules.accelerate_hooks(self.model)

    @functools.cached_property
    def _names(self) -> dict[nn.Module, str]:
        return {module: self._outline.names[place] for place, module in enumerate(self.modules)}

    def _resolve(self, stage: Stage) -> list[Chain]:
        if isinstance(stage, tuple):
            return [tuple(self[name] for name in stage)]
        chains = [tuple(module) if isinstance(module, nn.ModuleList) else (module,) for module in self.matching(stage)]
        if not self.spec.is_users:
            return chains
        if not chains:
            raise Unsupported(f"no module of {type(self.model).__name__} is named {stage!r}")
        return [(module,) for chain in chains for module in chain]  # each link's inputs can then be compared

    def _change_from(self, earlier: "Survey") -> str | None:
        if self.modules != earlier.modules:
            return WEIGHTS_CHANGED
        if ([*map(type, self.processors)], self.backends) != ([*map(type, earlier.processors)], earlier.backends):
            return "an attention processor changed"
        return "a hook was added or removed" if self.inner_hooks != earlier.inner_hooks else None
