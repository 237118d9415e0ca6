"""Every private name of transformers that we use, and all that differs between its releases."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cfgcache.patching import Slot, attribute, unpatched

# The name of the cache among a forward's arguments and outputs.
CACHE = "cache" if hasattr(CausalLMOutputWithPast, "cache") else "past_key_values"
USER_DEFINED = "_is_user_defined"  # marks a cache that the caller passed in
_LOOPS = {"_sample": False, "_beam_search": False, "_assisted_decoding": True}  # whether it verifies drafts


class Driver(Protocol):
    def loop(self, stock: Callable[..., Any], drafts: bool, input_ids: Tensor, arguments: dict[str, Any]) -> Any: ...

    def forward(self, *args: Any, **kwargs: Any) -> Any: ...


def patched_view(model: Any, driver: Driver) -> Any:
    """Returns a view that shares the model's attributes, and sends its loops and calls to one thread's driver."""
    view = object.__new__(_view_class(model.__class__))
    object.__setattr__(view, "__dict__", vars(model))
    object.__setattr__(view, "_driver", driver)
    return view


@functools.cache
def _view_class(stock: Any) -> Any:
    def driven(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(stock, name))  # `generate` picks a loop's arguments by its signature
        def loop(self: Any, input_ids: Tensor, **arguments: Any) -> Any:
            return self._driver.loop(getattr(stock, name), _LOOPS[name], input_ids, arguments)

        return loop

    def drafter(self: Any, *, generation_config: Any, logits_processor: Any, **arguments: Any) -> Any:
        # Drafts are made unguided: the mix, which comes first, holds the target's rows alone.
        unguided = copy.copy(generation_config)
        unguided.guidance_scale = 1.0
        rest = LogitsProcessorList(logits_processor[1:])
        return stock._get_candidate_generator(self, generation_config=unguided, logits_processor=rest, **arguments)

    members = {
        "__slots__": ("_driver",),
        "__module__": stock.__module__,
        "__call__": lambda self, *args, **kwargs: self._driver.forward(*args, **kwargs),
        "_get_candidate_generator": drafter,
        "_valid_auto_compile_criteria": lambda *_: False,  # the packed step is compiled in place of this one
    }
    return type(stock.__name__, (stock,), members | {name: driven(name) for name in _LOOPS})


def replaced_method(model: Any) -> str | None:
    """Returns the name of a part of `generate` that is not transformers' own, or None."""
    for name in ("generate", "prepare_inputs_for_generation", *_LOOPS):
        method = unpatched(getattr(model, name))
        if getattr(method, "__self__", None) is not model or method.__func__ is not getattr(type(model), name):
            return name
    return None if type(model).generate is GenerationMixin.generate else "generate"


def attention_slot(around: Callable[..., Any]) -> Slot:
    """Returns the slot in which every layer looks up its attention function."""
    return attribute(ALL_ATTENTION_FUNCTIONS, "get_interface", around)


def attention_choice(model: Any, config: Any) -> tuple[str, Any]:
    """Returns the name of the attention implementation, and its function."""
    name = config._attn_implementation or "eager"
    return name, ALL_ATTENTION_FUNCTIONS.get(name, sys.modules[type(model).__module__].eager_attention_forward)


def negative_prompt(processor: Any) -> tuple[Tensor | None, Tensor | None]:
    return processor.unconditional_context["input_ids"], processor.unconditional_context["attention_mask"]


def unknown_argument(arguments: dict[str, Any], known: Collection[str]) -> str | None:
    """Returns the first argument that is neither known nor switched off, or None."""
    for name, value in arguments.items():
        if not (name in known or value is None or (value is False and name.startswith(("output_", "synced_gpus")))):
            return name
    return None


def is_users(cache: Any) -> bool:
    return getattr(cache, USER_DEFINED, False)


def stop_recording(cache: Any) -> None:
    """Undoes `activate_past_recording`, under which a sliding window keeps every token."""
    for layer in cache.layers:
        if hasattr(layer, "record_past"):
            layer.record_past = False


def would_compile(model: Any, arguments: dict[str, Any], generation_config: Any) -> bool:
    return model._valid_auto_compile_criteria(arguments, generation_config)


def is_tensor_parallel(model: Any) -> bool:
    return (getattr(model, "_tp_size", None) or 1) > 1


def is_sharded_by_feature(module: Any) -> bool:
    """Returns whether the module's forward is its own, inside a tensor-parallel wrapper that cuts no tokens."""
    forward = vars(module).get("forward")
    if not inspect.isfunction(forward) or forward.__module__ != "transformers.distributed.tensor_parallel":
        return False
    held = inspect.getclosurevars(forward).nonlocals
    is_own = getattr(held.get("original_forward"), "__func__", None) is type(module).forward
    return is_own and "Sequence" not in type(held.get("self")).__name__


def pin(tensors: Iterable[Tensor]) -> None:
    """Marks the tensors as staying where they are, since CUDA graphs may write only to such tensors."""
    for tensor in tensors:
        torch._dynamo.mark_static_address(tensor)
