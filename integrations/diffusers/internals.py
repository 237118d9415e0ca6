"""The private names of diffusers, peft and cache-dit that a pipeline needs."""

from collections.abc import Iterable, Iterator
from typing import Any

from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from torch import nn

from ..modules import diffusers_hooks, edit_count


def call_counting_cache(model: nn.Module) -> str | None:
    """The name of a block cache on the model. They keep state by call count and by batch shape."""
    for mark, name in (("_is_cached", "cache-dit"), ("enable_teacache", "TeaCache")):
        if getattr(model, mark, False):
            return name
    hooks = (hook for module in model.modules() for hook in diffusers_hooks(module).values())
    return next((type(hook).__name__ for hook in hooks if hook._is_stateful), None)


def _hook_names(model: nn.Module) -> set[str]:
    return {name for module in model.modules() for name in diffusers_hooks(module)}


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
