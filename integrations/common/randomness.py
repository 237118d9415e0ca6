"""Saves and restores the random generators that a pipeline draws from."""

from collections.abc import Iterable

import torch


class RandomState:
    """Of torch's global generators, on the host and on every device, and of some others."""

    def __init__(self, generators: Iterable[torch.Generator] = ()) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self._backend = torch.get_device_module(accelerator or "cpu")
        self._own = [(each, each.get_state()) for each in (torch.default_generator, *generators)]
        indexes = range(torch.accelerator.device_count() if accelerator else 0)
        self._devices = [self._backend.get_rng_state(index) for index in indexes]

    @property
    def values(self) -> list[bytes]:
        return [state.numpy().tobytes() for state in (*(state for _, state in self._own), *self._devices)]

    def restore(self) -> None:
        for generator, state in self._own:
            generator.set_state(state)
        for index, state in enumerate(self._devices):
            self._backend.set_rng_state(state, index)
