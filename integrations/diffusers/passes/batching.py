"""Merges the arguments of several calls into one batch, and splits arguments and outputs by row."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...common.fallback import Unsupported
from ...common.trees import map_leaves, map_tensors, tree_map
from .comparisons import same

Arguments = dict[str, Any]  # a denoiser call's arguments, by name

TEXT, MASK = "encoder_hidden_states", "encoder_attention_mask"


def take_rows(tree: Any, rows: int, chosen: slice, listed: bool = False) -> Any:
    """Returns views of the `chosen` rows of everything that has `rows` of them.

    With `listed`, a list of tensors has one for each row.
    """

    def is_batch(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.shape[:1] == (rows,)
        return isinstance(value, list) and len(value) == rows and (listed or not isinstance(value[0], Tensor))

    return map_leaves(lambda leaf: leaf[chosen] if is_batch(leaf) else leaf, tree, is_batch)


def join_rows(outputs: Sequence[Any], listed: bool) -> Any:
    """Joins outputs by row, which undoes `take_rows`."""

    def join(*parts: Any) -> Any:
        if isinstance(parts[0], list):
            return [row for part in parts for row in part]
        return torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0]

    return tree_map(join, *outputs, is_leaf=lambda x: listed and isinstance(x, list)) if outputs[1:] else outputs[0]


def repeat_rows(value: Any, rows: int, count: int, listed: bool = False) -> Any:
    def repeat(tensor: Tensor) -> Tensor:
        is_broadcast = tensor.ndim == 0 or len(tensor) == 1 < rows  # as a timestep may be
        return tensor if is_broadcast else torch.cat([tensor] * count)

    return value * count if listed and isinstance(value, list) else map_tensors(repeat, value)


def crop(tensor: Tensor, shape: Iterable[int], trailing: bool = False) -> Tensor:
    """Returns a view of one corner, without what a model adds to its image: variances, text or reference tokens."""
    return tensor[tuple(slice(-size, None) if trailing else slice(size) for size in shape)]


def covers(tensor: Tensor, sample: Tensor) -> bool:
    return tensor.ndim == sample.ndim and all(a >= b for a, b in zip(tensor.shape, sample.shape, strict=True))


def check_mask(mask: Tensor, text: Tensor) -> None:
    if mask.shape != text.shape[:2]:
        raise Unsupported("the text mask is not a [batch, tokens] array")


def stack(calls: list[Arguments], rows: int | None, batched: Collection[str]) -> Arguments:
    """Concatenates the `batched` arguments, at `rows` rows a call. All others must be the same in every call."""
    if any(set(call) != set(calls[0]) for call in calls):
        raise Unsupported("they are given different arguments")
    calls = [call | {name: _expand(name, call[name], rows) for name in batched if name in call} for call in calls]
    return {name: _join(name, [call[name] for call in calls], name in batched) for name in calls[0]}


def stack_text(calls: list[Arguments], rows: int, batched: Collection[str] = (), mask: str | None = None) -> Arguments:
    """Stacks the calls with their text padded to the longest.

    The model's `mask` hides that padding; with none, its plan must.
    """
    slots = max(call[TEXT].shape[1] for call in calls)
    if mask is None or all(call[TEXT].shape[1] == slots and call.get(mask) is None for call in calls):
        return stack([call | {TEXT: _pad(call[TEXT], slots)} for call in calls], rows, (TEXT, *batched))
    dtype = next((call[mask].dtype for call in calls if call.get(mask) is not None), torch.bool)
    padded = []
    for call in calls:
        text = call[TEXT]
        visible = text.new_ones(text.shape[:2], dtype=dtype) if call.get(mask) is None else call[mask].to(dtype)
        check_mask(visible, text)
        padded.append(call | {TEXT: _pad(text, slots), mask: _pad(visible, slots)})
    return stack(padded, rows, (TEXT, mask, *batched))


def _expand(name: str, value: Any, rows: int | None) -> Any:
    """Returns the value with `rows` rows. Pipelines leave some arguments at one row, for the model to broadcast."""
    has_rows = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim)
    if rows is None or not has_rows or len(value) == rows:
        return value
    if len(value) != 1:
        raise Unsupported(f"{name} has {len(value)} rows for {rows} samples")
    return value * rows if isinstance(value, list) else value.expand(rows, *value.shape[1:])


def _pad(tensor: Tensor, slots: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(len(tensor), slots - tensor.shape[1], *tensor.shape[2:])], 1)


def _join(name: str, values: list[Any], batched: bool) -> Any:
    if batched and all(isinstance(value, Tensor) and value.ndim for value in values):
        if len({(value.shape, value.dtype, value.device) for value in values}) == 1:
            return torch.cat(values)
    elif batched and all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    elif all(same(values[0], value) for value in values):
        return values[0]
    raise Unsupported(f"their {name} differ")
