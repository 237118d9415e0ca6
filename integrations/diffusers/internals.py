"""Every use of a private name of torch, diffusers, accelerate, peft or cache-dit."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from torch import Tensor, nn

from .overlay import beneath

# Hooks that only move or cast weights and arguments.
_DIFFUSERS_HOOKS = {
    "group_offloading",
    "layer_execution_tracker",
    "lazy_prefetch_group_offloading",
    "layerwise_casting",
    "peft_autocast_disable",
}
_HOOK_MODULES = {"accelerate.hooks", "diffusers.hooks.hooks"}


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def uncompiled(module: nn.Module) -> Any:
    return module._modules.get("_orig_mod", module)


def entry_point(module: nn.Module) -> str:
    """The attribute to wrap, so that the wrapper runs outside any compiled code."""
    return "forward" if module._compiled_call_impl is None else "_compiled_call_impl"


def _diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {})


def call_counting_cache(model: nn.Module) -> str | None:
    """The name of a block cache on the model. They keep state by call count and by batch shape."""
    for mark, name in (("_is_cached", "cache-dit"), ("enable_teacache", "TeaCache")):
        if getattr(model, mark, False):
            return name
    hooks = (hook for module in model.modules() for hook in _diffusers_hooks(module).values())
    return next((type(hook).__name__ for hook in hooks if hook._is_stateful), None)


def customised(modules: Iterable[tuple[str, nn.Module]]) -> list[tuple[str, nn.Module]]:
    """The modules whose call is more than their class's `forward`. It can run at every pass, so it is kept tight."""
    return [
        (name, module)
        for name, module in modules
        if "forward" in (state := module.__dict__)
        or state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or "_compiled_call_impl" in state
    ]


def hook_tables(module: nn.Module | None) -> tuple[dict[int, Any], ...]:
    """A module's forward hooks, or for None those that torch runs on every module."""
    if module is None:
        return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return module._forward_pre_hooks, module._forward_hooks


def foreign_forward(module: nn.Module) -> str | None:
    """What, other than offloading or casting, has taken over this instance's `forward`."""
    if is_compiled(module):
        return "is compiled"
    for name, hook in _diffusers_hooks(module).items():
        if name not in _DIFFUSERS_HOOKS:
            return f"has the diffusers hook {name!r}"
        # It prefetches in the order of the first pass, and counts on each layer to wait for the next one's weights.
        if name == "group_offloading" and hook.config.stream is not None and hook.config.offload_type == "leaf_level":
            return "is under streamed leaf-level offload"
    hook = vars(module).get("_hf_hook")
    for part in getattr(hook, "hooks", [hook] if hook else []):
        if type(part).__module__ not in _HOOK_MODULES:
            return f"has the accelerate hook {type(part).__name__}"
    forward: Any = beneath(module.forward)
    while isinstance(forward, functools.partial) and forward.func.__module__ in _HOOK_MODULES:
        forward = beneath(vars(forward)["__wrapped__"])
    if not inspect.ismethod(forward) or forward.__func__ is not type(module).forward:
        return "has a replaced forward"
    return None


def _hook_names(model: nn.Module) -> set[str]:
    return {name for module in model.modules() for name in _diffusers_hooks(module)}


def is_group_offloaded(model: nn.Module) -> bool:
    return "group_offloading" in _hook_names(model)


def has_slow_weights(model: nn.Module) -> bool:
    """Whether each pass uploads, casts or dequantises the weights."""
    return bool(
        _hook_names(model) & {"group_offloading", "layerwise_casting"}
        or getattr(model, "hf_quantizer", None)
        or any(w.is_meta or type(w) is not nn.Parameter or not w.is_floating_point() for w in model.parameters())
    )


def attention_override(processor: Any) -> str | None:
    """A choice of the user's that our own attention would ignore."""
    if not hasattr(processor, "_attention_backend"):
        return None
    if processor._parallel_config is not None:
        return "context parallelism"
    backend = processor._attention_backend or _AttentionBackendRegistry.get_active_backend()[0]
    return None if backend == "native" else f"the attention backend {getattr(backend, 'value', backend)!r}"


def is_sharded(cosmos3: Any) -> bool:
    return cosmos3._cp_shard_fn is not None or cosmos3._cp_gather_fn is not None


def chunks_tokens(model: nn.Module) -> bool:
    """Whether a feed-forward layer cuts its tokens into pieces of a fixed size."""
    return any((vars(module).get("_chunk_size") or 1) > 1 and module._chunk_dim == 1 for module in model.modules())


def edit_count(tensor: Tensor) -> int:
    """How often the tensor was written in place. Tensors made in inference mode keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def child_ids(modules: Iterable[nn.Module]) -> list[int]:
    return [id(child) for module in modules for child in module._modules.values()]


def weight_marks(roots: Iterable[nn.Module]) -> Iterator[Any]:
    """Values that change when weights under these modules are edited or replaced, or an adapter is switched."""
    pending = list(roots)
    for module in pending:
        state = module.__dict__
        yield id(module)
        pending += [child for child in state["_modules"].values() if child is not None]
        for weight in state["_parameters"].values():
            if weight is not None and not weight.is_meta:  # sequential offload makes new placeholders all the time
                yield id(weight), edit_count(weight)
        if "_active_adapter" in state:
            # Rounded, because diffusers scales and unscales LoRA layers in each pass.
            scales = [(name, f"{scale:.9g}") for name, scale in state.get("scaling", {}).items()]
            yield repr((scales, state["_active_adapter"], state.get("_disable_adapters"), state.get("merged_adapters")))
