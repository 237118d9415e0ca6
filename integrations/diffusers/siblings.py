"""Foresees a step's denoiser calls, so that they can run together.

Calls with the same latents and time are siblings. The first call of a step assumes the last step's siblings, and
a later call gets its result only once its own arguments prove equal to those assumed.
"""

from collections.abc import Collection
from typing import Any

from torch import nn

from ..common.hooks import tensors
from .condition import Condition, copied, same
from .family import Arguments
from .roles import moves

MAX_SIBLINGS = 4


class Siblings:
    def __init__(self, model: nn.Module, bulky: Collection[str] = ()) -> None:
        self._model, self._bulky = model, bulky
        self.moving: Arguments = {}  # this step's latents and time
        self.made: list[Condition] = []  # the other arguments of its calls so far
        self._last: list[Condition] = []  # and of the last step's
        self.kept: dict[Condition, Any] = {}  # the results that wait for their calls

    @property
    def nbytes(self) -> int:
        held = tensors([self.moving, self.kept])
        return sum(tensor.nbytes for tensor in held) + sum(branch.nbytes for branch in {*self._last, *self.made})

    def meet(self, arguments: Arguments, undisturbed: bool) -> list[Condition]:
        """The call's branch and, if it opens a step whose other calls can be assumed, theirs."""
        moving = {name: value for name, value in arguments.items() if moves(self._model, name)}
        still = {name: value for name, value in arguments.items() if name not in moving}
        settled = False
        if not self.made or len(self.made) > MAX_SIBLINGS or not same(self.moving, moving):
            # A branch that was new in the last step may be new in this one too, and would be computed twice.
            settled = not self._last or set(self.made) <= set(self._last)
            self.moving, self._last, self.made, self.kept = copied(moving), self.made, [], {}

        due = (branch for branch in self._last if branch not in self.made and branch.arguments.keys() == still.keys())
        branch = next((branch for branch in due if branch.holds(still, undisturbed)), None)
        if branch is None:
            held = [name for name in still if name in self._bulky]
            branch = Condition(still, [name for name in still if name not in held], held)
        self.made.append(branch)
        foreseen = settled and len(self._last) <= MAX_SIBLINGS and self._last[:1] == [branch]
        return self._last if foreseen else [branch]
