"""What has been done to a torch module, read from the private names of torch and of the libraries that hook it."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import chain, filterfalse
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from cfgcache.patching import unpatched

# Adapters and quantisers, whose layers depend on nothing but their input, settings and weights.
_LAYER_LIBRARIES = ("torch.", "peft.", "bitsandbytes.", "optimum.quanto.", "torchao.")
# Hooks that only move or cast weights and arguments.
_DIFFUSERS_HOOKS = {
    "group_offloading",
    "layer_execution_tracker",
    "lazy_prefetch_group_offloading",
    "layerwise_casting",
    "peft_autocast_disable",
}
_HOOK_MODULES = {"accelerate.hooks", "diffusers.hooks.hooks", "diffusers.modular_pipelines.components_manager"}
# torch's FLOP counter, and transformers' for hidden states that were once asked for, and for sharded gradients.
_WATCHING_MODULES = {
    "torch.utils.module_tracker",
    "transformers.utils.output_capturing",
    "transformers.distributed.tensor_parallel",
}
# The private attributes that change a result: peft's switches, and diffusers' config and chunking.
_ADAPTER_SWITCHES = "_active_adapter", "_disable_adapters"
_SETTINGS = {*_ADAPTER_SWITCHES, "_internal_dict", "_chunk_size"}
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
_TABLES = "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"
# Code that writes to one of those tables has one of these names in it.
TABLE_NAMES = {*_TABLES, "__dict__", "vars", "__setattr__", "__delattr__"}
CALL_METHODS = {"forward", "__call__", "_call_impl", "_conv_forward"}
_children = attrgetter("_modules")
LEFT_BY_CACHE_DIT = (
    "has a forward that cache-dit leaves behind even when it is disabled; load the model again, or before any "
    "offloading run: for module in pipe.transformer.modules(): vars(module).pop('forward', None)"
)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or _own_forward(module)[1]


def unwrapped(module: nn.Module) -> Any:
    """Returns the model inside what `torch.compile` or peft made of it."""
    inner: Any = module._modules.get("_orig_mod", module)
    return inner.get_base_model() if hasattr(type(inner), "get_base_model") else inner


def _own_forward(module: nn.Module) -> tuple[Any, bool]:
    """Returns an instance's `forward` without the wrappers of hooks and `torch.compile`, and whether it is compiled."""
    forward = unpatched(vars(module).get("forward"))
    compiled = False
    while True:
        if isinstance(forward, functools.partial) and forward.func.__module__ in _HOOK_MODULES:
            forward = unpatched(vars(forward)["__wrapped__"])
        elif not inspect.ismethod(forward) and _is_dynamos(forward):
            forward = forward._torchdynamo_orig_callable
            compiled = True
        else:
            return forward, compiled


def _is_dynamos(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and _home(function).startswith("torch._dynamo.")


def holds(module: nn.Module, name: str) -> bool:
    """Returns whether the module has this attribute or child. `hasattr` is slow on a module that lacks it."""
    return name in module.__dict__ or name in module._modules


def child(module: nn.Module, name: str) -> nn.Module | None:
    """Returns the named child, or None. `getattr` would run the module's own code, which may not be ready for that."""
    return module._modules.get(name)


def entry_point(module: nn.Module) -> str:
    """Returns the attribute to wrap, so that the wrapper runs outside any compiled code."""
    return "forward" if module._compiled_call_impl is None else "_compiled_call_impl"


def call_point(module: nn.Module) -> str:
    """Returns the attribute to wrap, so that the wrapper runs outside any compiled code and the module's hooks."""
    return "_call_impl" if module._compiled_call_impl is None else "_compiled_call_impl"


def diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {})


def walk(roots: Iterable[nn.Module], without: Callable[[str, Any], bool] | None = None) -> list[nn.Module]:
    """Returns each module once, breadth first. torch's own iterators are too slow to run in every call."""
    found = level = dict.fromkeys(roots)
    while level:
        children: Iterable[Any] = chain.from_iterable(map(dict.values, map(_children, level)))
        if without:
            children = (
                child for module in level for name, child in module._modules.items() if not without(name, child)
            )
        level = dict.fromkeys(filterfalse(found.__contains__, children))
        level.pop(None, None)  # type: ignore[call-overload]
        found = found | level
    return list(found)


def child_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(module._modules)


def tree_of(found: list[nn.Module]) -> Hashable:
    """Returns a key that is equal for two walks over the same names and classes."""
    children = list(map(_children, found))
    return *map(type, found), *map(len, children), *chain.from_iterable(children)


def customised(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the modules whose call is more than their class's `forward`.

    This can run at every pass, so it must be fast.
    """
    return [
        module
        for module in modules
        if "forward" in (state := module.__dict__)
        or state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or "_compiled_call_impl" in state
    ]


def has_users_hook(module: nn.Module | None) -> bool:
    """Returns whether the module has a user's forward hook. For None, it looks at torch's global hooks."""
    if module is None:
        hooks = tuple(hook for table in global_hooks() for hook in table.values())
    else:
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return any(getattr(hook, "__module__", None) not in _WATCHING_MODULES for hook in hooks)


def switches(module: nn.Module) -> list[tuple[str, Any]]:
    """Returns what a callback sets to change a LoRA's or an IP-Adapter's strength."""
    state = vars(module)
    if "_active_adapter" in state:
        return [(name, state.get(name)) for name in ("scaling", "merged_adapters", *_ADAPTER_SWITCHES)]
    return [("scale", getattr(unpatched(module.processor), "scale", None))] if holds(module, "processor") else []


def settings(module: nn.Module) -> list[tuple[str, Any]]:
    """Returns a module's own attributes, other than its weights, its children and the libraries' bookkeeping."""
    return [
        (name, value)
        for name, value in vars(module).copy().items()  # another thread may be patching it
        if name not in _BOOKKEEPING
        if name[0] != "_" or name in _SETTINGS or (callable(value) and callable(getattr(type(module), name, None)))
        if name not in module._modules
    ]


def own_weights(module: nn.Module, buffers: bool = True) -> list[tuple[str, Tensor]]:
    tables = (module._parameters, module._buffers) if buffers else (module._parameters,)
    return [(name, x) for table in tables for name, x in table.items() if x is not None]


def inner_tensors(weight: Tensor) -> list[Tensor]:
    """Returns the tensors that a quantised or sharded tensor wraps."""
    flatten = getattr(weight, "__tensor_flatten__", None)
    parts = [getattr(weight, name) for name in flatten()[0]] if flatten else []
    return [part for part in parts if isinstance(part, Tensor)]  # a DTensor lists its mesh too


def accelerate_hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return getattr(hook, "hooks", [hook] if hook else [])


def foreign_forward(module: nn.Module, tolerated: Collection[str] = ()) -> str | None:
    """Returns what has taken over this instance's `forward`, or None.

    Offloading, casting, compiling and the `tolerated` hooks do not count.
    """
    if "_orig_mod" in module._modules:
        return "is wrapped by torch.compile"
    for name, hook in diffusers_hooks(module).items():
        if name not in _DIFFUSERS_HOOKS and name not in tolerated:
            return f"has the diffusers hook {name!r}"
        # It prefetches in the order of the first pass, and counts on each layer to wait for the next one's weights.
        if name == "group_offloading" and hook.config.stream is not None and hook.config.offload_type == "leaf_level":
            return "is under streamed leaf-level offload"
    for part in accelerate_hooks(module):
        if not type(part).__module__.startswith((*_HOOK_MODULES, "cfgcache.")):
            return f"has the accelerate hook {type(part).__name__}"
    forward, _ = _own_forward(module)
    if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
        return LEFT_BY_CACHE_DIT if _home(forward).startswith("cache_dit.") else "has a replaced forward"
    return None


def edit_count(tensor: Tensor) -> int:
    """Returns how often the tensor was written in place. Tensors made in inference mode keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def tables(found: list[nn.Module]) -> list[dict[Any, Any]]:
    """Returns the dicts that hold these modules' attributes, children, weights and hooks."""
    states = list(map(vars, found))
    return [*states, *(state[name] for state in states for name in _TABLES)]


def global_hooks() -> list[dict[Any, Any]]:
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def tensors_on(storage: torch.UntypedStorage) -> int:
    """Returns how many tensors, views included, use this memory."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # the argument is a user too


def innermost_function_mode() -> Any:
    return torch.overrides._get_current_function_mode()


def enters_compiled_code(module_name: str, function_name: str) -> bool:
    return (module_name, function_name) == ("torch._dynamo.eval_frame", "compile_wrapper")


def is_library_code(function: Any, *libraries: str) -> bool:
    return is_library_name(_home(function), *libraries)


def is_library_name(module_name: str, *libraries: str) -> bool:
    return module_name.startswith((*(f"{library}." for library in libraries), *_LAYER_LIBRARIES))


def is_patched(kind: type, name: str, *libraries: str) -> bool:
    """Returns whether other code has replaced or wrapped this method on the library's class."""
    method = getattr(kind, name, None)
    while method is not None and is_library_code(method := unpatched(method), *libraries):
        method = getattr(method, "__wrapped__", None)
    return method is not None


def has_patched_method(kind: type, library: str) -> bool:
    """Returns whether other code has replaced any method on the library's classes that this one is made of."""
    # The library's own methods are wrapped by the others' decorators.
    homes = library, "torch", "contextlib", "huggingface_hub"
    tables = (vars(base) for base in kind.__mro__ if base.__module__.startswith(f"{library}."))
    methods = [each for table in tables for each in map(unpatched, list(table.values())) if type(each) is FunctionType]
    for method in methods:
        methods += [inner] if type(inner := vars(method).get("__wrapped__")) is FunctionType else []
    return not all(_home(method).startswith(homes) for method in methods)


def library_class(kind: type, library: str) -> type | None:
    """Returns the library's class that `kind` acts as: itself, or a base of which it changes only the setup.

    It returns None if there is no such class.
    """
    for place, base in enumerate(kind.__mro__):
        if base.__module__.startswith(f"{library}."):
            names = {name for own in kind.__mro__[:place] for name in vars(own)} - {"__init__", "set_timesteps"}
            pairs: list[Any] = [(getattr(kind, name), getattr(base, name, None)) for name in names]
            added = (own for own, stock in pairs if inspect.unwrap(own) is not inspect.unwrap(stock))
            return None if any(callable(own) or isinstance(own, property) for own in added) else base
    return None


def _home(function: Any) -> str:
    """Returns the name of the module that defined the function, which `functools.wraps` does not disguise."""
    return getattr(function, "__globals__", {}).get("__name__", "")
