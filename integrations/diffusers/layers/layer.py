"""The one interface of all savings."""

from typing import Any

from cfgcache.context import Context
from cfgcache.facts import Fact

from ..passes.batching import Arguments
from ..passes.branches import DenoiserCall, Forward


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
        self.context.state(Fact.FALLBACK, reason)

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
