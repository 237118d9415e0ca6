"""The private names of diffusers, peft and cache-dit that a pipeline needs."""

import copy
import functools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from ..common.fallback import Unsupported
from ..common.modules import diffusers_hooks, edit_count
from ..common.offload import groups_on_disk, sequential_offload_hooks

TESTED_VERSIONS = {"0.43.0"}

# These caches skip or forecast modules, and keep nothing but their outputs.
BLOCK_CACHE_HOOKS = {
    *("fbc_leader_block_hook", "fbc_block_hook", "mag_cache_leader_block_hook", "mag_cache_block_hook"),
    *("pyramid_attention_broadcast", "taylorseer_cache"),
}


def is_tested(processors: Iterable[Any]) -> bool:
    """Whether these are the processors that the plans were written against: a tested release's, from its own files."""
    return diffusers.__version__ in TESTED_VERSIONS and all(
        getattr(getattr(kind.__call__, "__code__", None), "co_filename", "") == constant(kind, "__file__", None)
        for kind in set(map(type, processors))
    )


def constant(kind: type, name: str, *default: Any) -> Any:
    """From the module that defines this class."""
    return getattr(sys.modules.get(kind.__module__), name, *default)


def modular_blocks(pipe: Any) -> list[Any]:
    """Every block of a modular pipeline, and none of any other."""
    blocks = [vars(pipe)["_blocks"]] if "_blocks" in vars(pipe) else []
    for block in blocks:
        blocks += getattr(block, "sub_blocks", {}).values()
    return blocks


def own_blocks(pipe: Any) -> None:
    """Give a shallow copy of a modular pipeline blocks of its own."""
    if "_blocks" in vars(pipe):
        vars(pipe)["_blocks"] = pipe.blocks  # a deep copy


def hides_progress(pipe: Any) -> bool:
    return any(vars(each).get("_progress_bar_config", {}).get("disable") for each in (pipe, *modular_blocks(pipe)))


def call_counting_cache(model: nn.Module, hooked: Iterable[nn.Module]) -> str | None:
    """The name of a block cache on the model. They keep state by call count and by batch shape."""
    for mark, name in (("_is_cached", "cache-dit"), ("enable_teacache", "TeaCache")):
        if getattr(model, mark, False):
            return name
    hooks = (hook for module in hooked for hook in diffusers_hooks(module).values())
    cache = next((vars(model).get("_cache_config") or hook for hook in hooks if hook._is_stateful), None)
    return cache and type(cache).__name__.removesuffix("Config")


def has_slow_weights(model: nn.Module) -> bool:
    """Whether each pass uploads, casts or dequantises the weights."""
    return bool(
        any({"group_offloading", "layerwise_casting"} & diffusers_hooks(module).keys() for module in model.modules())
        or sequential_offload_hooks(model)
        or getattr(model, "hf_quantizer", None)
        or any(w.is_meta or type(w) is not nn.Parameter or not w.is_floating_point() for w in model.parameters())
    )


def without_lora_scale(arguments: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in arguments.items() if name.endswith("attention_kwargs") and value}
    return arguments | {name: {k: v for k, v in value.items() if k != "scale"} for name, value in settings.items()}


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """So that one graph serves every length, even under `dynamic=False`."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def check_unsharded(model: nn.Module) -> None:
    """Its layers wait for other ranks, and cut tokens or heads by stock's shapes."""
    if config := getattr(model, "_parallel_config", None):
        kind = "tensor" if getattr(config, "tensor_parallel_config", None) else "context"
        raise Unsupported(f"the denoiser uses diffusers' {kind} parallelism")


def chosen_backend(processor: Any) -> str | None:
    """The attention backend that the user set, if the processor heeds one."""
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
    """Whether a feed-forward layer cuts its tokens into pieces of a fixed size."""
    return any((vars(module).get("_chunk_size") or 1) > 1 and module._chunk_dim == 1 for module in model.modules())


def child_ids(modules: Iterable[nn.Module]) -> list[int]:
    return [id(child) for module in modules for child in module._modules.values()]


@functools.cache
def _replacements() -> weakref.WeakKeyDictionary[nn.Module, int]:
    """How often a module's children were swapped. A LoRA that is loaded, fused and unloaded leaves no other trace."""
    counts = weakref.WeakKeyDictionary[nn.Module, int]()

    def count(owner: nn.Module, name: str, child: nn.Module) -> None:
        if name in owner._modules:
            counts[owner] = counts.get(owner, 0) + 1

    nn.modules.module.register_module_module_registration_hook(count)  # for good: threads may be running these hooks
    return counts


def weight_marks(roots: Iterable[nn.Module], hooked: Iterable[nn.Module]) -> Iterator[Any]:
    """Values that change when weights under `roots` are edited or replaced, or an adapter is switched.

    `hooked` has every module of their model that may be offloaded.
    """
    yield (on_disk := groups_on_disk(hooked))  # loading a LoRA makes new ones
    pending, replacements = list(roots), _replacements()
    samples: dict[Any, list[Tensor]] = {}
    for module in pending:
        state = module.__dict__
        yield id(module), replacements.get(module)
        pending += [child for child in state["_modules"].values() if child is not None]
        for weight in state["_parameters"].values():
            if weight is not None and not weight.is_meta:  # sequential offload makes new placeholders all the time
                yield id(weight), edit_count(weight)
        if "_active_adapter" in state:
            # Rounded, because diffusers scales and unscales LoRA layers in each pass.
            scales = [(name, f"{scale:.9g}") for name, scale in state.get("scaling", {}).items()]
            yield repr((scales, state["_active_adapter"], state.get("_disable_adapters"), state.get("merged_adapters")))
            # A hot swap writes through `.data`, which no count shows.
            for name in ("lora_A", "lora_B"):
                for weight in state["_modules"][name].parameters() if name in state["_modules"] else ():
                    if not (weight.is_meta or on_disk):
                        samples.setdefault((weight.device, weight.dtype), []).append(weight.detach().flatten()[:4])
    for parts in samples.values():
        yield torch.cat(parts).tolist()
