"""Puts the layers in order for each denoiser, and falls back to stock when one fails."""

from functools import partial
from typing import Any

from diffusers.utils.torch_utils import empty_device_cache

from cfgcache.context import Context
from cfgcache.distributed import Group

from ...common.fallback import attempt, retrying
from ..model.spec import DenoiserSpec
from ..passes.branches import DenoiserCall, Forward
from ..prompt_cache.scope import PromptCacheScope
from .budget.loop import Budget
from .budget.observer import Observer
from .cfg_parallel import CfgParallel
from .kv_cache import KVCache
from .layer import CountPasses, Layer
from .modulation import PrecomputedModulation
from .packing import Packing


class LayerStack:
    def __init__(
        self,
        pipe: Any,
        context: Context,
        prompts: PromptCacheScope,
        budget: Budget | None,
        group: Group | None,
        observer: Observer | None,
    ) -> None:
        self._pipe = pipe
        self._context = context
        self._prompts = prompts
        self._budget = budget
        self._group = group
        self._observer = observer
        self.kv_cache = KVCache(context, prompts)
        self._layers: dict[DenoiserSpec, list[Layer]] = {}
        self.all: dict[Layer, None] = {}  # of every denoiser, each once

    def add(self, spec: DenoiserSpec) -> bool:
        """Returns whether any layer has a use for this model's calls."""
        context = self._context
        options = self._context.options
        family = spec.family
        outer: list[Layer] = [each for each in (self._budget, self._observer) if each and spec.time]
        exact: list[Layer] = []
        if self._group and spec.time and not spec.is_controlnet:
            exact.append(CfgParallel(context, self._group))
        if family and (self._observer is None or self._observer.wants_exact_mode):
            if (family.pack or family.blockwise) and options.pack and not options.runs_conditional_alone:
                exact.append(Packing(context))
            exact.append(self.kv_cache)
            if family.modulation and options.tables:
                exact.append(PrecomputedModulation(context, self._pipe, family.modulation, self._prompts))
        if outer or exact or (options.prompt_cache and spec.is_denoiser):
            self._layers[spec] = [*outer, CountPasses(context), *exact]
            self.all |= dict.fromkeys(self._layers[spec])
        return spec in self._layers

    def __call__(self, call: DenoiserCall, stock: Forward) -> Any:
        return self._descend(self._layers[call.spec], stock, call)

    def _descend(self, layers: list[Layer], stock: Forward, call: DenoiserCall) -> Any:
        """Passes the call down these layers. One that fails is dropped, and the call goes on without it."""
        active = self._layers[call.spec]
        layers = [layer for layer in layers if layer in active]
        if not layers:
            return stock(call) if self.kv_cache in active else self._with_room(stock, call)
        layer = layers[0]
        forward = partial(self._descend, layers[1:], stock)
        answer: Forward = partial(layer, forward=forward)
        if layer is self.kv_cache:
            answer = partial(self._with_room, answer)
        if call.is_packed:
            return answer(call)
        # A block cache would count a pass that is run again.
        output, reason = attempt(partial(answer, call), None if call.survey.block_cache else layer.out_of_memory)
        if reason is None:
            return output
        # If it is gone, a layer below was dropped along with it, and has said why.
        if layer in (active := self._layers[call.spec]):
            dropped = [each for each in active if each is layer or isinstance(layer, each.needs)]
            self._layers[call.spec] = [each for each in active if each not in dropped]
            for each in dropped:
                each.release()
            empty_device_cache()
            layer.fall_back(call, reason)
        return forward(call)

    def _with_room(self, forward: Forward, call: DenoiserCall) -> Any:
        """Runs the pass, and if memory runs out, empties the prompt cache and runs it again."""
        if not self._prompts.cache or call.survey.block_cache or call.lane is not None:
            return forward(call)
        return retrying(lambda: forward(call.with_own_lists()), self._prompts.give_way)
