"""`predict="guidance"`: the conditional branch always runs, and the others keep their predicted distance from it.

Each branch is predicted as for a whole skipped step. Then all move by what the conditional prediction missed.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...common.fallback import Unsupported
from ..family import Arguments
from ..rows import check_alone, rows_of
from ..trees import crop
from .mix import Branch
from .models import check_shrinkable
from .series import Series


class Anchor:
    def __init__(self, branches: list[Branch], weights: Tensor) -> None:
        """`weights` is [batch, branches], in the order of the calls."""
        weights = weights / weights.sum(1, keepdim=True)  # some pipelines negate the mix
        place = int(weights.sum(0).argmax())
        self._branches = branches
        self._conditional = branches[place]
        self.series = self._conditional.series
        self.rows = len(weights)
        self.unproven = self.rows < self.series.rows  # it shares a call, and has not yet been run alone
        if self.unproven:
            check_shrinkable(self.series.model)
        # Branches that are answered before the anchor runs cannot move, so it makes up their share.
        earlier = next(index for index, branch in enumerate(branches) if branch.series is self.series)
        self._extra = (weights[:, :earlier].sum(1) / weights[:, place]).float() if earlier else None
        self._shift: list[Tensor] = []
        if len({len(branch.views(branch.series.values)) for branch in branches}) > 1:
            raise Unsupported("the branches have different outputs")

    def alone(self, arguments: Arguments) -> Arguments:
        """The arguments of the anchor's call, for its rows only."""
        if self.rows == self.series.rows:
            return arguments
        return rows_of(self.series.model, arguments, self._conditional.rows)

    def prove(self, run_alone: Callable[[], Any]) -> None:
        check_alone(self.series.model, run_alone, self.views(self.series.values), "the conditional branch")
        self.unproven = False

    def views(self, values: list[Tensor]) -> list[Tensor]:
        return self._conditional.views(values)

    def pin(self, values: list[Tensor], real: list[Tensor]) -> None:
        """Learn this step's shift from the anchor series' `values` and the conditional branch's real output."""
        self._shift = [truth - guess for truth, guess in zip(real, self.views(values), strict=True)]

    def move(self, series: Series, values: list[Tensor]) -> None:
        """Shift the series' branches in place. Before `pin` it does nothing."""
        for branch in self._branches:
            if branch.series is not series or not self._shift:
                continue
            for index, (view, shift) in enumerate(zip(branch.views(values), self._shift, strict=True)):
                shape = list(map(min, view.shape, shift.shape))
                crop(view, shape, branch.trailing).add_(crop(shift, shape, self._conditional.trailing))
                if branch is self._conditional and self._extra is not None:
                    extra = self._extra.to(view.device)
                    extra = extra[index % self.rows] if series.listed else extra.view(-1, *[1] * (view.ndim - 1))
                    view.add_(shift * extra)

    def end_step(self) -> None:
        self._shift = []
