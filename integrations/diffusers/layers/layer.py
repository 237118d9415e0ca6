"""The one interface of all savings."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cfgcache.context import Context

from ...common.fallback import Unsupported, as_unsupported
from ...common.trees import tensors
from ..batching import Arguments
from ..branches import DenoiserCall, Forward


class Layer:
    """Answers a call, with `forward` for the layers below. If it raises `Unsupported`, the run drops it."""

    out_of_memory: str | None = None  # the reason to give if it is dropped for that too
    needs: tuple[type["Layer"], ...] = ()  # it is dropped along with these

    def __init__(self, context: Context) -> None:
        self.context, self.report = context, context.report

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        raise NotImplementedError

    def fall_back(self, call: DenoiserCall, reason: str) -> None:
        """Tell the user that it was dropped."""
        self.context.fall_back(reason)

    def end_step(self, scheduler: Any, arguments: Arguments) -> None:
        """`arguments` are those of the scheduler's `step`, which has yet to run. A loop may have no scheduler."""

    def release(self) -> None:
        """Free what can be computed again."""

    @property
    def nbytes(self) -> int:
        """Of what `release` frees."""
        return 0


class CountPasses(Layer):
    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        self.report.passes += not call.spec.is_controlnet
        return forward(call)


def check_result(model: nn.Module, compute: Callable[[], Any], expected: Any, failure: str, half: float = 5e-2) -> None:
    """Raises `Unsupported` unless this other way to compute gives the expected tensors, up to rounding."""
    with as_unsupported(failure):
        got, expected = tensors(compute()), tensors(expected)
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
        raise Unsupported(failure)
    is_half = torch.is_autocast_enabled(got[0].device.type) or any(w.element_size() < 4 for w in model.parameters())
    tolerance = half if is_half else 5e-3  # kernels, and so rounding, differ by shape
    if not all((a.float() - b).norm() <= tolerance * b.float().norm() for a, b in zip(got, expected, strict=True)):
        raise Unsupported(failure)
