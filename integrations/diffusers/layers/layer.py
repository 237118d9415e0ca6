"""The one interface of all savings."""

from typing import Any

from cfgcache.context import Context
from cfgcache.facts import Fact

from ..passes.batching import Arguments
from ..passes.branches import DenoiserCall, Forward


class Layer:
    """Answers a call, with `forward` for the layers below. If it raises `Unsupported`, the run drops it."""

    out_of_memory: str | None = None  # if set, running out of memory drops the layer too, with this reason
    needs: tuple[type["Layer"], ...] = ()  # dropping one of these drops this layer too

    def __init__(self, context: Context) -> None:
        self.context = context
        self.report = context.report

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        raise NotImplementedError

    def fall_back(self, call: DenoiserCall, reason: str) -> None:
        """States that the layer was dropped, and why."""
        self.context.state(Fact.FALLBACK, reason)

    def end_step(self, scheduler: Any, arguments: Arguments) -> None:
        """Ends a step, before the scheduler's `step` runs on these `arguments`. A loop may have no scheduler."""

    def release(self) -> None:
        """Frees what can be computed again."""

    @property
    def nbytes(self) -> int:
        """Returns the bytes that `release` would free."""
        return 0


class CountPasses(Layer):
    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        if not call.spec.is_controlnet:
            self.report.passes += 1
        return forward(call)
