"""What a request starts from, so that it can be run again where the user does not see it."""

from typing import Any

from torch import Tensor

from cfgcache.budget.probe import without_progress_bars

from ..common.randomness import RandomState
from .isolation import SMALL, Isolation
from .request import Request
from .run import Run


class Start:
    """It serves one further run. It raises `Unreadable` for a sampler that cannot be copied."""

    def __init__(self, request: Request) -> None:
        isolation = Isolation(_copy_if_small)
        self._invocation = request.isolated(isolation)
        self._x = request.x.clone()  # a sampler may step it in place
        self._random_state = RandomState(isolation.generators, start_devices=False)
        self.description = tuple(isolation.description)

    def again(self, run: Run) -> Any:
        """Returns the result of this run, from the same latents and noise. Generators end where they now are."""
        with self._random_state.replayed(), without_progress_bars():
            return run.sample(self._invocation, self._x)


def _copy_if_small(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.numel() <= SMALL else tensor
