"""Reads and steers accelerate's and diffusers' offloading. As in stock, one thread at a time runs such a model."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from cfgcache.undo import Undoing

from .modules import accelerate_hooks, customised, diffusers_hooks, own_weights


def offload_groups(modules: Iterable[nn.Module]) -> list[Any]:
    """Returns the sets of weights that diffusers' group offload moves together."""
    hooks = (diffusers_hooks(module).get("group_offloading") for module in modules)
    return list({hook.group: None for hook in hooks if hook})


def groups_on_disk(modules: Iterable[nn.Module]) -> list[Any]:
    """Returns the groups that are offloaded to disk. Between their passes, their weights are unwritten memory."""
    return [group for group in offload_groups(modules) if group.offload_to_disk_path is not None]


def sequential_offload_hooks(modules: Iterable[nn.Module]) -> list[Any]:
    return [hook for module in modules for hook in accelerate_hooks(module) if vars(hook).get("offload")]


def is_offloaded(model: nn.Module) -> bool:
    return bool(offload_groups(model.modules())) or any(map(accelerate_hooks, model.modules()))


def weights(module: nn.Module, buffers: bool = True) -> Iterator[tuple[str, Any]]:
    """Yields the module's own parameters and buffers.

    One that accelerate has offloaded is found in its store, or named by its file if it is on disk.
    """
    for name, weight in own_weights(module, buffers):
        store, prefix = _store(module) if weight.is_meta else (None, "")
        key = prefix + name
        if store is None:
            yield name, weight
        elif key in (in_memory := _in_memory(store)):
            yield name, (weight.dtype, in_memory[key])
        else:
            file = Path(store.index[key].get("safetensors_file") or Path(store.save_folder, f"{key}.dat"))
            yield name, (weight.dtype, key, file, file.stat().st_mtime_ns)


def stores_in_memory(modules: Iterable[nn.Module]) -> list[Any]:
    """Returns the tables in which accelerate keeps these modules' offloaded weights."""
    return [_in_memory(store) for store, _ in map(_store, customised(modules)) if store is not None]


def has_weights_on_disk(modules: Iterable[nn.Module]) -> bool:
    hooked = customised(modules)
    return bool(groups_on_disk(hooked)) or any(getattr(store, "index", None) for store, _ in map(_store, hooked))


def _store(module: nn.Module) -> tuple[Any, str]:
    """Returns where accelerate keeps this module's weights, if it does, and the start of their keys there."""
    stores = (getattr(hook, "weights_map", None) for hook in accelerate_hooks(module))
    store: Any = next((each for each in stores if each is not None), None)
    prefix = ""
    while hasattr(store, "prefix"):
        prefix = store.prefix + prefix
        store = store.dataset
    return store, prefix


def _in_memory(store: Any) -> Any:
    return getattr(store, "state_dict", store)


def weights_on_disk(modules: Iterable[nn.Module]) -> dict[int, Any]:
    """Returns the key, file and time of writing of each weight that group offload keeps on disk, by its `id`.

    The tensor itself is unwritten memory.
    """
    files = [(group, Path(group.safetensors_file_path)) for group in groups_on_disk(customised(modules))]
    return {
        id(x): (key, file, file.stat().st_mtime_ns) for group, file in files for key, x in group.key_to_tensor.items()
    }


def model_offload_hook(module: nn.Module) -> Any:
    """Returns the module's offload hook from accelerate or from a modular pipeline's `ComponentsManager`, or None."""
    hooks = accelerate_hooks(module)
    return next((hook for hook in hooks if hasattr(hook, "prev_module_hook") or hasattr(hook, "other_hooks")), None)


def onload(module: nn.Module) -> None:
    """Brings the module to its device, as model offload does when the module is called."""
    model_offload_hook(module).pre_forward(module)


def offload_previous(module: nn.Module) -> None:
    """Offloads the model that ran before this one.

    A `ComponentsManager` offloads only to make room, so under it this does nothing.
    """
    if previous := getattr(model_offload_hook(module), "prev_module_hook", None):
        previous.offload()


def arrival_device(model: nn.Module) -> Any:
    """Returns the device to which the model's own hooks send its arguments, or None."""
    if hook := diffusers_hooks(model).get("group_offloading"):
        return hook.group.onload_device
    return next(
        (x for hook in accelerate_hooks(model) if (x := getattr(hook, "execution_device", None)) is not None), None
    )


class Offloading:
    """Steers the hooks that bring a model's weights to the device in each pass."""

    def __init__(self, hooked: list[nn.Module]) -> None:
        self._groups = offload_groups(hooked)
        self._hooks = sequential_offload_hooks(hooked)
        self._thinned: dict[frozenset[nn.Module], list[dict[str, Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._groups or self._hooks)

    @contextmanager
    def without(self, unused: Collection[nn.Module]) -> Iterator[None]:
        """Leaves these modules behind when their block is moved. A hook of their own runs only if they are called."""
        if (key := frozenset(unused)) not in self._thinned:
            self._thinned[key] = [_thin(group, key) for group in self._groups]
        with ExitStack() as stack:
            for group, fields in zip(self._groups, self._thinned[key], strict=True):
                stack.enter_context(_replaced(group, **fields))
            yield

    @contextmanager
    def lingering(self) -> Iterator[Callable[[], None]]:
        """Keeps weights that have come to the device there, until the function that this yields is called."""
        loaded: set[Any] = set()
        due: dict[Any, Callable[[], Any]] = {}

        def arrive(group: Any, stock: Any) -> None:
            if group not in loaded:
                loaded.add(group)
                stock()

        def offload(group: Any, stock: Any) -> None:
            due[group] = stock

        def post_forward(hook: Any, stock: Any, module: nn.Module, output: Any) -> Any:
            due[hook] = partial(resume, hook, stock, module)
            hook.offload = False
            return stock(module, output)

        def resume(hook: Any, stock: Any, module: nn.Module) -> None:
            hook.offload = True
            stock(module, None)

        def send_back() -> None:
            for owner, action in reversed(list(due.items())):
                loaded.discard(owner)
                action()
                del due[owner]

        with ExitStack() as stack:
            for group in self._groups:
                moves = {"onload_": partial(arrive, group, group.onload_)}
                moves["offload_"] = partial(offload, group, group.offload_)
                stack.enter_context(_replaced(group, **{name: _Eager(move) for name, move in moves.items()}))
            for hook in self._hooks:
                stack.enter_context(
                    _replaced(hook, post_forward=_Eager(partial(post_forward, hook, hook.post_forward)))
                )
            stack.enter_context(Undoing(send_back))
            yield send_back


class _Eager:
    """Wraps a hook's function, so that a compiled block neither traces it nor is compiled anew for each instance."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @torch.compiler.disable
    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


@contextmanager
def _replaced(owner: Any, **fields: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in fields if name in own}

    def restore() -> None:
        for name in fields.keys() - before.keys():
            own.pop(name, None)
        own.update(before)

    with Undoing(restore):
        own.update(fields)
        yield


def _thin(group: Any, unused: frozenset[nn.Module]) -> dict[str, Any]:
    """Returns the fields to replace in a `ModuleGroup`, so that it moves all but the `unused` modules."""
    kept = []
    parameters = list(group.parameters)
    buffers = list(group.buffers)
    pending = list(group.modules)
    for module in pending:
        if unused.isdisjoint(module.modules()):
            kept.append(module)
        elif module not in unused:
            pending += module.children()
            parameters += module.parameters(recurse=False)
            buffers += module.buffers(recurse=False)
    if kept == list(group.modules):
        return {}
    gone = {id(weight) for module in unused for weight in (*module.parameters(), *module.buffers())}
    parameters, buffers = ([weight for weight in each if id(weight) not in gone] for each in (parameters, buffers))
    fields: dict[str, Any] = {"modules": kept, "parameters": parameters, "buffers": buffers}
    fields["cpu_param_dict"] = {weight: host for weight, host in group.cpu_param_dict.items() if id(weight) not in gone}
    if group.offload_to_disk_path is not None:
        fields["key_to_tensor"] = {key: x for key, x in group.key_to_tensor.items() if id(x) not in gone}
        fields["tensor_to_key"] = {weight: key for key, weight in fields["key_to_tensor"].items()}
        if group.stream is None:  # stock would send the whole file to the device
            fields["_onload_from_disk"] = partial(_read, group)
    return fields


def _read(group: Any) -> None:
    with safe_open(group.safetensors_file_path, "pt", torch.device(group.onload_device).type) as file:
        for key, weight in group.key_to_tensor.items():
            weight.data = file.get_tensor(key)
