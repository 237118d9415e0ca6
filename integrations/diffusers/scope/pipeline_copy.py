"""A stock copy of a pipeline, for calls that the user's own object must not show."""

import copy
import re
from typing import Any

from torch import nn

from cfgcache.patching import unpatched

from ...common.modules import holds
from .. import internals

STATEFUL = re.compile(r"(scheduler|guider)(_\d)?$")


class PipelineCopy:
    """Shares a pipeline's models, and has schedulers, a guider and attributes of its own. It is never enabled."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = copy.copy(pipe)
        self.is_quiet = internals.hides_progress(pipe)
        internals.own_blocks(self.pipe)
        stateful = {name: part for name, part in vars(pipe).items() if STATEFUL.search(name)}
        vars(self.pipe).update(copy.deepcopy(stateful))
        models = [part for part in vars(pipe).values() if isinstance(part, nn.Module)]
        modules = [module for model in models for module in model.modules()]
        # What a pipeline changes for the length of a call: PAG's processors, LoRA scales and an upcast VAE.
        self._processors = {module: module.processor for module in modules if holds(module, "processor")}
        self._scales = [(each, dict(each)) for m in modules if isinstance(each := vars(m).get("scaling"), dict)]
        self._dtypes: dict[Any, Any] = {m: m.dtype for m in models if hasattr(m, "decode") and hasattr(m, "dtype")}

    def show_progress(self, **settings: Any) -> None:
        for part in (self.pipe, *internals.modular_blocks(self.pipe)):
            if hasattr(part, "set_progress_bar_config"):
                part.set_progress_bar_config(**settings | ({"disable": True} if self.is_quiet else {}))

    def restore_models(self) -> None:
        """Undoes what a call that failed has left on the models."""
        for module, processor in self._processors.items():
            if unpatched(module.processor) is not unpatched(processor):
                module.set_processor(unpatched(processor))  # type: ignore[operator]
        for scales, saved in self._scales:
            scales.update(saved)
        for model, dtype in self._dtypes.items():
            if model.dtype != dtype:
                model.to(dtype=dtype)


def offload(pipe: Any) -> None:
    """Does what the end of a call does: takes the models off the device, and hooks them for this pipeline again."""
    if hasattr(pipe, "maybe_free_model_hooks"):
        pipe.maybe_free_model_hooks()
