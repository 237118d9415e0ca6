"""Joins the arguments of sibling calls into those of one batch."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..common.fallback import Unsupported
from .condition import same
from .family import PACKING, TEXT, Arguments, check_mask


def stack(calls: list[Arguments], rows: int | None, batched: Collection[str]) -> Arguments:
    """Concatenates the `batched` arguments, at `rows` rows a call. All others must be the same in every call."""
    if any(set(call) != set(calls[0]) for call in calls):
        raise Unsupported("they are given different arguments")
    calls = [call | {name: _spread(name, call[name], rows) for name in batched if name in call} for call in calls]
    return {name: _join(name, [call[name] for call in calls], name in batched) for name in calls[0]}


def stack_text(calls: list[Arguments], rows: int, batched: Collection[str] = (), mask: str = PACKING) -> Arguments:
    """The same, with the text padded to the longest. `mask` hides that padding, and is made if it is needed."""
    slots = max(call[TEXT].shape[1] for call in calls)
    if all(call[TEXT].shape[1] == slots and call.get(mask) is None for call in calls):
        return stack(calls, rows, (TEXT, *batched))
    padded = []
    for call in calls:
        text = call[TEXT]
        visible = text.new_ones(text.shape[:2], dtype=torch.bool) if call.get(mask) is None else call[mask]
        check_mask(visible, text)
        padded.append(call | {TEXT: _pad(text, slots), mask: _pad(visible, slots)})
    dtype = next((call[mask].dtype for call in calls if call.get(mask) is not None), torch.bool)
    return stack([call | {mask: call[mask].to(dtype)} for call in padded], rows, (TEXT, mask, *batched))


def with_longest(calls: list[Arguments], name: str) -> list[Arguments]:
    """Gives every call the longest [..., slots, axes] table of text positions, which must begin as its own does."""
    longest = max((call[name] for call in calls), key=lambda table: table.shape[-2])
    if not all(same(call[name], longest[..., : call[name].shape[-2], :]) for call in calls):
        raise Unsupported(f"their {name} differ")
    return [call | {name: longest} for call in calls]


def _spread(name: str, value: Any, rows: int | None) -> Any:
    """Pipelines leave some arguments at one row, for the model to broadcast."""
    if (
        rows is None
        or not (isinstance(value, list) or (isinstance(value, Tensor) and value.ndim))
        or len(value) == rows
    ):
        return value
    if len(value) != 1:
        raise Unsupported(f"{name} has {len(value)} rows for {rows} samples")
    return value * rows if isinstance(value, list) else value.expand(rows, *value.shape[1:])


def _pad(tensor: Tensor, slots: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(len(tensor), slots - tensor.shape[1], *tensor.shape[2:])], 1)


def _join(name: str, values: list[Any], batched: bool) -> Any:
    first = values[0]
    if batched and all(isinstance(value, Tensor) and value.ndim for value in values):
        if all(
            (value.shape, value.dtype, value.device) == (first.shape, first.dtype, first.device) for value in values
        ):
            return torch.cat(values)
    elif batched and all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    elif all(same(first, value) for value in values):
        return first
    raise Unsupported(f"their {name} differ")
