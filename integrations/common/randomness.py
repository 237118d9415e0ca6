"""Saves and restores the random generators that a pipeline draws from."""

from collections.abc import Iterable

import torch


class RandomState:
    """Saves the state of torch's global generators, on the host and on every device, and of the given ones."""

    def __init__(self, generators: Iterable[torch.Generator] = (), start_devices: bool = True) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self._backend = torch.get_device_module(accelerator or "cpu")
        self._own = [(each, each.get_state()) for each in (torch.default_generator, *generators)]
        is_used = accelerator and (start_devices or getattr(self._backend, "is_initialized", lambda: True)())
        indexes = range(torch.accelerator.device_count() if is_used else 0)
        self._devices = [self._backend.get_rng_state(index) for index in indexes]

    @property
    def values(self) -> list[bytes]:
        return [state.numpy().tobytes() for state in (*(state for _, state in self._own), *self._devices)]

    def restore(self, with_global: bool = True) -> None:
        for generator, state in self._own:
            if with_global or generator is not torch.default_generator:
                generator.set_state(state)
        for index, state in enumerate(self._devices if with_global else ()):
            self._backend.set_rng_state(state, index)

    def global_as_generator(self, device: torch.device) -> torch.Generator:
        """Returns a new generator in the state that the device's global one had."""
        state = self._own[0][1] if device.type == "cpu" else self._devices[device.index or 0]
        return torch.Generator(device).set_state(state)
