"""Running some rows of a batched denoiser call without the others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..common.fallback import Unsupported
from ..common.hooks import tensors
from .families import FAMILIES
from .family import Arguments
from .roles import latents_of
from .trees import take_rows


def rows_of(model: nn.Module, arguments: Arguments, rows: slice) -> Arguments:
    latents, family = latents_of(model, arguments), FAMILIES.get(type(model))
    special = family.take_rows(arguments, rows) if family and family.take_rows else {}
    return take_rows(arguments, len(latents), rows, isinstance(latents, list)) | special


def ambiguous_argument(model: nn.Module, arguments: Arguments) -> str | None:
    """One with a list as long as the batch, which may hold an entry for each row, or layer numbers."""
    rows, family = len(latents_of(model, arguments)), FAMILIES.get(type(model))
    known = family.take_rows(arguments, slice(0, 1)) if family and family.take_rows else {}

    def is_ambiguous(value: Any) -> bool:
        if isinstance(value, list) and len(value) == rows and not isinstance(value[0], Tensor):
            return True
        parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else ()
        return any(map(is_ambiguous, parts))

    return next((name for name, value in arguments.items() if name not in known and is_ambiguous(value)), None)


def join_rows(outputs: Sequence[Any], listed: bool) -> Any:
    """The inverse of `take_rows`, for outputs."""
    first = outputs[0]
    if len(outputs) == 1 or first is None:
        return first
    if isinstance(first, Tensor):
        return torch.cat(list(outputs))
    if isinstance(first, Mapping):
        return type(first)(**{key: join_rows([output[key] for output in outputs], listed) for key in first})
    if listed and isinstance(first, list):
        return [row for output in outputs for row in output]
    if isinstance(first, (list, tuple)):
        return type(first)(join_rows(parts, listed) for parts in zip(*outputs, strict=True))
    return first


def check_alone(model: nn.Module, run_alone: Callable[[], Any], expected: list[Tensor], what: str) -> None:
    """Batched arguments are known only by their length, so compare once with the whole batch's output."""
    refusal = Unsupported(f"{what} cannot be run without the others")
    try:
        alone = list(tensors(run_alone()))
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        raise refusal from error
    if [tensor.shape for tensor in alone] != [tensor.shape for tensor in expected]:
        raise refusal
    half = torch.is_autocast_enabled(alone[0].device.type) or any(
        weight.element_size() < 4 for weight in model.parameters()
    )
    tolerance = 5e-2 if half else 5e-3  # kernels, and so rounding, differ by batch size
    if not all((a - b).norm() <= tolerance * b.norm() for a, b in zip(alone, expected, strict=True)):
        raise refusal
