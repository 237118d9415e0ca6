"""What a request starts from, so that it can be run again where the user does not see it."""

from typing import Any

import torch

from ..common.randomness import RandomState
from .ingredients import ingredients
from .request import Request
from .run import Run


class Start:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._x = request.x.clone()  # a sampler may step it in place
        found = (*ingredients(request.sampler), *ingredients(request.keywords))
        generators = dict.fromkeys(each for each in found if isinstance(each, torch.Generator))
        self._random_state = RandomState(generators, start_devices=False)

    def again(self, run: Run) -> Any:
        """Returns the result of this run, from the same latents and noise. Generators end where they now are."""
        with self._random_state.replayed():
            return run.sample(self._x.clone(), self._request.unseen_keywords)
