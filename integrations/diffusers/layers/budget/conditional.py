"""`predict="guidance"`: the conditional branch always runs, and the others keep their predicted distance from it.

Each branch is predicted as for a whole skipped step. Then all move by what the conditional prediction missed.
"""

from torch import Tensor

from ....common.fallback import Unsupported
from ...batching import crop
from .history import BranchHistory
from .mix import BranchRows


class ConditionalBranch:
    def __init__(self, branches: list[BranchRows], weights: Tensor) -> None:
        """`weights` is [batch, branches], in the order of the calls."""
        weights = weights / weights.sum(1, keepdim=True)  # some pipelines negate the mix
        place = int(weights.sum(0).argmax())
        self._branches, self._conditional = branches, branches[place]
        self.history, self.rows, self.views = branches[place].history, branches[place].rows, branches[place].views
        self.shares_call = len(weights) < self.history.rows
        if self.shares_call:
            self.history.spec.check_splittable()
        if len({len(branch.views(branch.history.values)) for branch in branches}) > 1:
            raise Unsupported("the branches have different outputs")
        # Branches that are answered before this one runs cannot move, so it makes up their share.
        earlier = next(index for index, branch in enumerate(branches) if branch.history is self.history)
        extra = (weights[:, :earlier].sum(1) / weights[:, place]).float()
        self._extra = extra.to(self.history.values[0].device) if earlier else None
        self._shift: list[Tensor] = []

    def pin(self, values: list[Tensor], real: list[Tensor]) -> None:
        """Learn this step's shift from its call's `values` and its own real output."""
        self._shift = [truth - guess for truth, guess in zip(real, self.views(values), strict=True)]

    def move(self, history: BranchHistory, values: list[Tensor]) -> None:
        """Shift this call's branches in place. Before `pin` it does nothing."""
        for branch in self._branches:
            if branch.history is not history or not self._shift:
                continue
            for index, (view, shift) in enumerate(zip(branch.views(values), self._shift, strict=True)):
                shape = list(map(min, view.shape, shift.shape))
                crop(view, shape, branch.trailing).add_(crop(shift, shape, self._conditional.trailing))
                if branch is self._conditional and self._extra is not None:
                    extra = self._extra.to(view.device)
                    extra = extra[index % len(extra)] if history.listed else extra.view(-1, *[1] * (view.ndim - 1))
                    view.add_(shift * extra)

    def end_step(self) -> None:
        self._shift = []
