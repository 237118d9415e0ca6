"""Notices a callback that takes part in a call, and does not only look on. Such a call cannot be run again."""

from collections.abc import Callable
from typing import Any

import torch

from ...common.randomness import RandomState
from ...common.trees import copied
from ..passes.batching import Arguments
from ..passes.comparisons import same

EDITED_TENSORS = "a callback edited the call's tensors, or drew from its generator"
EDITED_PIPELINE = "a callback changed the pipeline's settings"


class CallbackEdits:
    def __init__(self, pipe: Any, generators: list[torch.Generator]) -> None:
        self._pipe = pipe
        self._generators = generators
        self.found: str | None = None

    def run(self, callback: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments, by_value: bool) -> Any:
        """Calls the callback and notes in `found` what it edited.

        Tensors and generators are compared only with `by_value`, since that waits for the device.
        """
        given = args[-1] if args else None  # a dict of tensors, or for the older `callback` the latents
        given = dict(given) if isinstance(given, dict) else given  # the callback may pop from its own
        settings = self._settings()
        before = (copied(given), self._random_values()) if by_value else None
        result = callback(*args, **kwargs)
        after = given | result if isinstance(given, dict) and isinstance(result, dict) else given
        now = self._settings()
        if not all(_is_unchanged(value, now.get(name)) for name, value in settings.items()):
            self.found = EDITED_PIPELINE
        elif before and not same(before, (after, self._random_values())):
            self.found = self.found or EDITED_TENSORS
        return result

    def _settings(self) -> dict[tuple[int, str], Any]:
        """Returns the pipeline's and the scheduler's settings.

        A pipeline keeps those of its call, such as the guidance scale, under private names.
        """
        own = {(0, name): x for name, x in vars(self._pipe).items() if name[0] == "_" or name in self._pipe.config}
        scheduler = getattr(self._pipe, "scheduler", None)
        return own | {(1, name): x for name, x in getattr(scheduler, "__dict__", {}).items()}

    def _random_values(self) -> list[str]:
        if self._generators:
            return [generator.get_state().numpy().tobytes().hex() for generator in self._generators]
        return [value.hex() for value in RandomState(start_devices=False).values]


def _is_unchanged(before: Any, after: Any) -> bool:
    return before is after or (isinstance(before, (int, float)) and isinstance(after, (int, float)) and before == after)
