"""One call of `cfgcache.sample`, and the conventions by which its sampler and its model talk."""

import inspect
import math
import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cfgcache.budget.probe import Unreadable
from cfgcache.report import first_line

from .isolation import Isolation

PREDICTIONS = "denoised", "flow"


class Invocation(NamedTuple):
    """A sampler's call, but for its model and its latents."""

    sampler: Callable[..., Any]
    sigmas: Any
    keywords: dict[str, Any]

    def run(self, model: Any, x: Tensor) -> Any:
        return self.sampler(model, x, self.sigmas, **self.keywords)


@dataclass(eq=False)
class Request:
    sampler: Callable[..., Any]
    model: Callable[..., Tensor]
    x: Tensor
    sigmas: Any
    keywords: dict[str, Any]
    prediction: str
    conditioned: bool  # the caller says, since a closure can hide a condition

    def __post_init__(self) -> None:
        for name, function in (("sampler", self.sampler), ("model", self.model)):
            if not callable(function):
                raise TypeError(f"{name} must be a function, got {reprlib.repr(function)}")
        if not (isinstance(self.x, Tensor) and self.x.is_floating_point()):
            raise TypeError(f"x must be a tensor of floats, got {getattr(self.x, 'dtype', type(self.x).__name__)}")
        if self.x.ndim < 2:
            raise ValueError(f"x must be [batch, ...], got the shape {list(self.x.shape)}")
        if self.prediction not in PREDICTIONS:
            raise ValueError(f'prediction must be "denoised" or "flow", got {reprlib.repr(self.prediction)}')
        if not isinstance(self.conditioned, bool):
            raise TypeError(f"conditioned must be True or False, got {reprlib.repr(self.conditioned)}")
        self._check_sigmas()
        try:
            self.signature.bind(self.model, self.x, self.sigmas, **self.keywords)
        except TypeError as error:
            raise TypeError(f"{self.title} cannot be called as sampler(model, x, sigmas, ...): {error}") from None

    @property
    def title(self) -> str:
        function = getattr(self.sampler, "func", self.sampler)  # of a partial
        return getattr(function, "__name__", type(function).__name__)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.sampler)

    @cached_property
    def schedule(self) -> list[float]:
        """Returns the sigmas as numbers. This may wait for the device."""
        sigmas = self.sigmas.detach().cpu() if isinstance(self.sigmas, Tensor) else self.sigmas
        with suppress(TypeError, ValueError, RuntimeError):
            if (values := torch.as_tensor(sigmas, dtype=torch.float64, device="cpu")).ndim == 1:
                return values.tolist()
        raise TypeError(f"sigmas must be a list or a 1-D tensor of numbers, got {reprlib.repr(self.sigmas)}")

    @property
    def invocation(self) -> Invocation:
        return Invocation(self.sampler, self.sigmas, self.keywords)

    def isolated(self, isolation: Isolation) -> Invocation:
        """Returns the sampler's call as a copy, for a run that the user does not see."""
        try:
            return Invocation(*map(isolation, self.invocation))
        except Unreadable:
            raise
        except Exception as error:  # an object of anyone's may refuse
            raise Unreadable(f"cannot be copied for a dry run ({type(error).__name__}: {first_line(error)})") from None

    def level(self, sigma: float) -> float:
        """Returns noise / (noise + signal)."""
        return sigma if self.prediction == "flow" else sigma / (1 + sigma)

    def scale(self, level: float) -> float:
        """Returns the factor from the sampler's latents to a flow's."""
        return 1 if self.prediction == "flow" else 1 - level

    def to_velocity(self, output: Tensor, latents: Tensor, level: float) -> Tensor:
        """Returns a new tensor. `latents` are a flow's, in fp32 or wider."""
        if self.prediction == "flow":
            return output.to(latents.dtype, copy=True)
        return (latents - output).div_(level)

    def to_output(self, velocity: Tensor, latents: Tensor, level: float) -> Tensor:
        return velocity if self.prediction == "flow" else latents.sub(velocity, alpha=level)

    def _check_sigmas(self) -> None:
        sigmas = self.schedule
        shown = reprlib.repr(self.schedule)
        if len(sigmas) < 2:
            raise ValueError(f"sigmas must have one value before each step and one after the last, got {shown}")
        if not all(math.isfinite(sigma) and sigma >= lower >= 0 for sigma, lower in pairwise(sigmas)):
            raise ValueError(f"sigmas must be finite, and must fall to 0 or to above it, got {shown}")
        if self.prediction == "flow" and sigmas[0] > 1:
            raise ValueError(f"a flow's sigmas run from 1 to 0, and these start at {sigmas[0]:g}; are they timesteps?")
