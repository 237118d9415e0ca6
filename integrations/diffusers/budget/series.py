"""One denoiser call as it recurs from step to step: a branch, or a batch of branches."""

from typing import Any

from torch import Tensor, nn

from cfgcache.budget import History, Step

from ...common.fallback import Unsupported
from ...common.hooks import tensors
from ..condition import Condition
from ..families import FAMILIES
from ..family import Arguments
from ..roles import latents_of, moves
from ..trees import blank, crop, fill, map_leaves, map_tensors, widened
from .sampler import Sampler


def _outline(model: nn.Module, arguments: Arguments) -> Arguments:
    def shape(tensor: Tensor) -> str:
        return f"{tensor.shape} {tensor.dtype} {tensor.device}"

    return {
        name: map_tensors(shape, value) if any(True for _ in tensors(value)) else value is None
        for name, value in arguments.items()
        if moves(model, name)
    }


class Series:
    def __init__(self, model: nn.Module, arguments: Arguments) -> None:
        self.model = model
        self._names = set(arguments)
        self._outline = _outline(model, arguments)
        bulky = FAMILIES[type(model)].bulky if type(model) in FAMILIES else ()
        self._condition = Condition(arguments, self._names - {*self._outline, *bulky}, bulky)
        latents = latents_of(self.model, arguments)
        self.listed = isinstance(latents, list)  # Z-Image takes and returns a list with a tensor for each row
        self.rows = len(latents) if latents is not None else 1

        self.track = History()
        self.form: Any = None  # the output, blank
        self.values: list[Tensor] = []  # this step's output, if it is real
        self.latents: Tensor | None = None  # and its input, if that may be needed

    def matches(self, model: nn.Module, arguments: Arguments, undisturbed: bool) -> bool:
        if model is not self.model or set(arguments) != self._names or _outline(model, arguments) != self._outline:
            return False
        return self._condition.holds(arguments, undisturbed)

    def difference(self, model: nn.Module, arguments: Arguments) -> str:
        """Why a call does not match, in the report's words."""
        if model is not self.model:
            return "the denoiser changed"
        outline = _outline(model, arguments)
        names = [name for name in outline if outline[name] != self._outline.get(name)]
        names += [*self._condition.changes(arguments), *(self._names ^ set(arguments))]
        return f"{names[0]} changed"

    def keep(self, output: Any, arguments: Arguments, sampler: Sampler | None) -> None:
        """Hold a real output until the scheduler steps, since pipelines edit theirs in place."""
        map_leaves(_check_leaf, output)
        self.form = blank(output)
        self.values = [widened(tensor) for tensor in tensors(output)]
        latents = latents_of(self.model, arguments)
        self.latents = latents.clone() if isinstance(latents, Tensor) and (not sampler or sampler.noisy) else None

    def settle(self, step: Step, sampler: Sampler, sample: Tensor) -> None:
        """Move a real step's output into the history."""
        values, latents, self.values, self.latents = self.values, self.latents, [], None
        if sampler.noisy:
            assert latents is not None
            self._shape = (self.rows, *sample.shape[1:])
            p, q = sampler.clean_weights(step)
            crop(values[0], self._shape).mul_(q).add_(crop(latents, self._shape), alpha=p)
        self.track.record(step, values)

    def predict(self, step: Step, sampler: Sampler, arguments: Arguments) -> list[Tensor]:
        if not sampler.noisy:
            return self.track.predict(step)
        # Fresh noise cannot be extrapolated. Hold the estimate of the clean picture, and call the rest noise.
        values = [value.clone() for value in self.track.latest()]
        p, q = sampler.clean_weights(step)
        crop(values[0], self._shape).sub_(crop(latents_of(self.model, arguments), self._shape), alpha=p).div_(q)
        return values

    def output(self, values: list[Tensor]) -> Any:
        return fill(self.form, values, cast=True)


def _check_leaf(leaf: Any) -> None:
    if leaf is not None and not (isinstance(leaf, Tensor) and leaf.is_floating_point()):
        what = f"a tensor of {leaf.dtype}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
        raise Unsupported(f"the denoiser returns {what}, which cannot be predicted")
