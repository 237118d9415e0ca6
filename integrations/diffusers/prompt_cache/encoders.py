"""Answers a pipeline's text encoders, image encoders and autoencoder from the prompt cache."""

import copy
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...common import modules, offload
from ...common.fallback import retrying
from ...common.quantised import is_token_wise
from ...common.randomness import RandomState
from ...common.trees import copied, flatten, map_tensors, nbytes, tensors, tree_map, unflatten
from ..passes.batching import Arguments
from ..scope.user_code import UserCode, caller
from .scope import PromptCacheScope

NAMES = re.compile(r"\w*(encoder|llm)\w*")
# An encoder that is given no other tensors treats each of their rows by itself.
TEXT_ROWS = {"input_ids", "attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids"}
UNREAD = {"logits", "cache", "past_key_values"}  # diffusers' pipelines never read these large outputs
# Stands in for those. It keeps the other outputs' order, and fails if it is used.
DROPPED = torch.empty(0, device="meta")


class Entry(NamedTuple):
    """Names one method through which the pipeline calls a component."""

    name: str
    component: nn.Module
    module: nn.Module  # the component, or a part that the pipeline may call directly
    method: str
    is_cached: bool


def entries(pipe: Any, with_generate: bool) -> Iterator[Entry]:
    for name, part in list(vars(pipe).items()):
        if not isinstance(part, nn.Module):
            continue
        if with_generate and hasattr(part, "generate"):  # a prompt rewriter, or GLM-Image's prior
            yield Entry(name, part, part, "generate", True)
        if hasattr(part, "encode") and hasattr(part, "decode"):
            yield Entry(name, part, part, "encode", True)
        elif NAMES.fullmatch(name):
            yield Entry(name, part, part, modules.entry_point(part), True)
            for inner in () if modules.is_compiled(part) else _outer_parts(part):
                is_model = _is_transformers_model(inner)
                if is_model or offload.model_offload_hook(part):
                    yield Entry(name, part, inner, "forward", is_model)


class Encoders:
    def __init__(self, scope: PromptCacheScope, user_code: UserCode) -> None:
        self._scope = scope
        self._user_code = user_code
        self._inside = False
        self._left_on_host: set[nn.Module] = set()  # components that stock would have moved to the device

    def __call__(self, entry: Entry, stock: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        if self._inside:
            return stock(*args, **kwargs)
        package = caller()
        if self._user_code.may_have_run:
            self._scope.states.forget()
        if entry.module is not entry.component and entry.component in self._left_on_host:
            self._left_on_host.remove(entry.component)  # `clip_skip` goes on to call the encoder's last norm
            offload.onload(entry.component)
        try:
            self._inside = True
            if not (entry.is_cached and self._scope.cache) or package == "transformers":
                return stock(*args, **kwargs)  # `generate` steps the model through a cache of its own
            if torch.is_grad_enabled():
                self._scope.skip(f"{entry.name}'s output", "gradients are enabled; call it under torch.no_grad()")
                return stock(*args, **kwargs)
            if entry.method == "generate":
                return self._generate(entry, stock, args, kwargs)
            return self._answer(entry, stock, (args, kwargs), for_diffusers=package == "diffusers")
        finally:
            self._inside = False

    def _generate(self, entry: Entry, stock: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Answers `generate` from the cache. It samples, so the random state is one more input and one more output."""
        scope = self._scope
        what = f"what {entry.name} generates"
        parts = (entry.module,)
        keys = scope.keys(what, parts, entry.module, RandomState().values, [(args, kwargs)])
        if not (found := next(iter(scope.get(keys)), None)):
            found = stock(*args, **kwargs), RandomState()
            for key in keys:
                scope.put(what, parts, entry.module, 0, {key: (found, _copy(found[0], None)[1])}.copy)
        found[1].restore()
        return _copy(found[0], None)[0]

    def _answer(self, entry: Entry, stock: Any, given: Any, for_diffusers: bool) -> Any:
        scope = self._scope
        what = f"{entry.name}'s output"
        model = modules.unwrapped(entry.module)
        # Of an autoencoder, only the encoding is kept.
        parts = tuple(modules.walk([model], lambda name, _: name == "decoder" and entry.method == "encode"))
        rows = _rows(model, *given) if for_diffusers and entry.method != "encode" else None
        inputs = [_take(given, [row]) for row in range(rows)] if rows else [given]
        if given[1].get("inputs_embeds") is not None:
            scope.skip(what, "it is given embeddings")
            return stock(*given[0], **given[1])
        if not (keys := scope.keys(what, parts, entry.component, (entry.method == "encode", for_diffusers), inputs)):
            return stock(*given[0], **given[1])
        found = dict(zip(keys, scope.get(keys), strict=True))
        scope.count(list(found.values()))
        missing = [key for key in found if found[key] is None]
        if not missing:
            self._stand_by(entry)
        else:
            is_whole = len(missing) == len(keys)
            args, kwargs = given if is_whole else _take(given, [keys.index(key) for key in missing])
            may_draw = not _is_transformers_model(model) or any(map(_drops_out, model.modules()))
            before = may_draw and RandomState(start_devices=False).values
            output = retrying(lambda: stock(*args, **kwargs), scope.give_way)
            fresh = _split(_without_unread(output) if for_diffusers else output, len(missing) if rows else None)
            if fresh is None or (may_draw and RandomState(start_devices=False).values != before):
                scope.skip(what, "random numbers were drawn meanwhile" if fresh else "it has no row for each prompt")
                return output if is_whole else stock(*given[0], **given[1])
            found |= zip(missing, fresh, strict=True)
            size = nbytes(fresh)
            scope.put(what, parts, entry.component, size, lambda: {key: _copy(found[key], rows) for key in missing})
            if is_whole:
                return output
        return tree_map(_join, *(found[key] for key in keys)) if rows else _copy(found[keys[0]], None)[0]

    def _stand_by(self, entry: Entry) -> None:
        """Makes the moves of model offload that a skipped call would have made.

        Each component's call takes the one before it off the device.
        """
        if offload.model_offload_hook(entry.module) and entry.method == "encode":
            offload.onload(entry.module)  # pipelines read its buffers, and it is small
        elif offload.model_offload_hook(entry.module):
            offload.offload_previous(entry.module)
            self._left_on_host.add(entry.module)


def _outer_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yields all the module's parts but its stacks of blocks."""
    for child in module.children():
        if not isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield child
            yield from _outer_parts(child)


def _is_transformers_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def _drops_out(module: nn.Module) -> bool:
    return module.training and any(getattr(module, name, 0) for name in ("p", "dropout", "attention_dropout"))


def _rows(model: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> int | None:
    """Counts the prompts or images in a call, or returns None if they cannot be encoded one by one."""
    names = {name for name, value in kwargs.items() if tensors(value)}
    lengths = {tensor.shape[0] if tensor.ndim in (2, 4) else 0 for tensor in tensors((args, kwargs))}
    is_plain = len(args) <= 1 and len(lengths) == 1 and (names <= TEXT_ROWS or (not args and names == {"pixel_values"}))
    if not (is_plain and _is_transformers_model(model)) or not all(map(is_token_wise, model.modules())):
        return None
    return lengths.pop() or None


def _take(given: Any, rows: list[int]) -> Any:
    return map_tensors(lambda tensor: torch.stack([tensor[row] for row in rows]), given)


def _without_unread(output: Any) -> Any:
    if not isinstance(output, dict) or not UNREAD & output.keys():
        return output
    return type(output)(**{name: DROPPED if name in UNREAD else value for name, value in output.items()})


def _split(output: Any, rows: int | None) -> list[Any] | None:
    if rows is None:
        return [output]
    parts, structure = flatten(output)
    if not all(x is DROPPED or (isinstance(x, Tensor) and x.shape[:1] == (rows,)) for x in parts):
        return None
    return [unflatten([x if x is DROPPED else x[row : row + 1] for x in parts], structure) for row in range(rows)]


def _join(*rows: Tensor) -> Tensor:
    return rows[0] if rows[0].is_meta else torch.cat(rows)


def _copy(output: Any, rows: int | None) -> tuple[Any, list[Any]]:
    """Returns a copy of the output, and the tensors that it holds.

    An output may hold objects, such as a distribution whose mean is a view of its parameters.
    """
    if rows:
        output = copied(output)
        return output, tensors(output)
    parts, structure = flatten(output)
    memo: dict[int, Any] = {}
    output = unflatten(copy.deepcopy(parts, memo), structure)
    return output, [tensor for tensor in memo.values() if isinstance(tensor, Tensor)]
