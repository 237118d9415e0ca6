"""The private names of diffusers, peft and cache-dit that a pipeline needs."""

import copy
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..common.fallback import Unsupported
from ..common.modules import customised, diffusers_hooks, own_weights
from ..common.offload import sequential_offload_hooks

# These caches skip or forecast modules, and keep nothing but their outputs.
BLOCK_CACHE_HOOKS = {
    *("fbc_leader_block_hook", "fbc_block_hook", "mag_cache_leader_block_hook", "mag_cache_block_hook"),
    *("pyramid_attention_broadcast", "taylorseer_cache"),
}


def constant(kind: type, name: str, *default: Any) -> Any:
    """Returns a constant from the module that defines this class."""
    return getattr(sys.modules.get(kind.__module__), name, *default)


def modular_blocks(pipe: Any) -> list[Any]:
    """Returns every block of a modular pipeline, or an empty list for any other."""
    blocks = [vars(pipe)["_blocks"]] if "_blocks" in vars(pipe) else []
    for block in blocks:
        blocks += getattr(block, "sub_blocks", {}).values()
    return blocks


def blocks_in_loops(blocks: list[Any]) -> list[Any]:
    """Returns the loops, and the blocks that they run in every step."""
    loops = [block for block in blocks if hasattr(block, "loop_step")]
    return loops + [inner for loop in loops for inner in loop.sub_blocks.values()]


def own_blocks(pipe: Any) -> None:
    """Gives a shallow copy of a modular pipeline blocks of its own."""
    if "_blocks" in vars(pipe):
        vars(pipe)["_blocks"] = pipe.blocks  # a deep copy


def execution_device(pipe: Any) -> torch.device:
    """Returns the device on which the pipeline's models run, offloaded or not."""
    return pipe._execution_device


def is_interrupted(pipe: Any) -> bool:
    """Returns whether someone has asked the pipeline to skip the rest of its loop."""
    return bool(vars(pipe).get("_interrupt"))


def hides_progress(pipe: Any) -> bool:
    return any(vars(each).get("_progress_bar_config", {}).get("disable") for each in (pipe, *modular_blocks(pipe)))


def call_counting_cache(model: nn.Module, hooked: Iterable[nn.Module]) -> str | None:
    """Returns the name of a block cache on the model, or None. Such caches keep state by call count and batch shape."""
    for mark, name in (("_is_cached", "cache-dit"), ("enable_teacache", "TeaCache")):
        if getattr(model, mark, False):
            return name
    hooks = (hook for module in hooked for hook in diffusers_hooks(module).values())
    cache = next((vars(model).get("_cache_config") or hook for hook in hooks if hook._is_stateful), None)
    return cache and type(cache).__name__.removesuffix("Config")


def has_slow_weights(found: list[nn.Module]) -> bool:
    """Returns whether each pass uploads, casts or dequantises these modules' weights."""
    hooked = customised(found)
    weights = (weight for module in found for _, weight in own_weights(module, False))
    return bool(
        any({"group_offloading", "layerwise_casting"} & diffusers_hooks(module).keys() for module in hooked)
        or sequential_offload_hooks(hooked)
        or any(vars(module).get("hf_quantizer") for module in found[:1])
        or any(w.is_meta or type(w) is not nn.Parameter or not w.is_floating_point() for w in weights)
    )


def without_lora_scale(arguments: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in arguments.items() if name.endswith("attention_kwargs") and value}
    return arguments | {name: {k: v for k, v in value.items() if k != "scale"} for name, value in settings.items()}


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Marks a dimension as dynamic, so that one graph serves every length, even under `dynamic=False`."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def check_unsharded(model: nn.Module) -> None:
    """Raises `Unsupported` for a sharded model, whose layers wait for other ranks and rely on stock's shapes."""
    if config := getattr(model, "_parallel_config", None):
        kind = "tensor" if getattr(config, "tensor_parallel_config", None) else "context"
        raise Unsupported(f"the denoiser uses diffusers' {kind} parallelism")


def chosen_backend(processor: Any) -> str | None:
    """Returns the attention backend that the user set, or None if the processor uses torch's own."""
    if not hasattr(processor, "_attention_backend"):
        return None
    registry = sys.modules["diffusers.models.attention_dispatch"]._AttentionBackendRegistry
    backend = processor._attention_backend or registry.get_active_backend()[0]
    return None if backend == "native" else getattr(backend, "value", backend)


def on_native_backend(processor: Any) -> Any:
    native = copy.copy(processor)
    native._attention_backend = "native"
    return native


def is_sharded(cosmos3: Any) -> bool:
    return cosmos3._cp_shard_fn is not None or cosmos3._cp_gather_fn is not None


def chunks_tokens(model: nn.Module) -> bool:
    """Returns whether a feed-forward layer cuts its tokens into pieces of a fixed size."""
    return any((vars(module).get("_chunk_size") or 1) > 1 and module._chunk_dim == 1 for module in model.modules())
