"""What it takes to make a call again from the state in which it began."""

from typing import Any

import torch

from ...common.randomness import RandomState
from ...common.trees import copied, leaves, map_leaves
from ..passes.batching import Arguments


class Beginning:
    def __init__(self, args: tuple[Any, ...], keywords: Arguments, start_devices: bool) -> None:
        """Saves a call's arguments and random state.

        `start_devices` is for a call that may be the first to draw on an accelerator.
        """
        # Some pipelines step their latents in place, and some write to a list of prompts or images.
        self.args = tuple(map(_with_own_lists, args))
        self.keywords = {name: copied(x) if "latents" in name else _with_own_lists(x) for name, x in keywords.items()}
        self.generators = generators_in([args, keywords])
        self.random_state = RandomState(self.generators, start_devices)


def generators_in(arguments: Any) -> list[torch.Generator]:
    return [leaf for leaf in leaves(arguments) if isinstance(leaf, torch.Generator)]


def _with_own_lists(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf, value) if type(value) in (list, dict) else value
