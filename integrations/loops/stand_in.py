"""Takes the model's place before a sampler, and finds the latents and the sigma in each of its calls."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

LATENTS = 0, "x", "img", "latents", "sample", "hidden_states"  # a position, or else a keyword
SIGMA = 1, "sigma", "t", "timestep", "timesteps"


class ModelCall:
    """The arguments of one call. `x` or `sigma` is None if it is not where a sampler usually puts it."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._count = len(args)
        self._arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self._keys = [next((key for key in keys if key in self._arguments), None) for keys in (LATENTS, SIGMA)]
        self.x: Any = self._arguments.get(self._keys[0])
        self.sigma: Any = self._arguments.get(self._keys[1])

    @property
    def is_plain(self) -> bool:
        return isinstance(self.x, Tensor) and self.sigma is not None

    @property
    def others(self) -> dict[Any, Any]:
        return {key: value for key, value in self._arguments.items() if key not in self._keys}

    def make(self, model: Callable[..., Any], *x_and_sigma: Any) -> Any:
        """Calls the model, with other latents and another sigma if they are given."""
        arguments: dict[Any, Any] = self._arguments | dict(zip(self._keys, x_and_sigma, strict=False))
        positional = [arguments.pop(place) for place in range(self._count)]
        return model(*positional, **arguments)


def stand_in(answer: Callable[[ModelCall], Any], read: Callable[[str], Any], write: Callable[[str, Any], None]) -> Any:
    """Returns an object whose calls go to `answer`, and whose attributes go to `read` and `write`."""

    class Model:
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return answer(ModelCall(args, kwargs))

        def __getattr__(self, name: str) -> Any:
            return read(name)

        def __setattr__(self, name: str, value: Any) -> None:
            write(name, value)

    return Model()
