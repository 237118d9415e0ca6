"""Finds the branches of a step, and the weight of each in what the pipeline hands to its scheduler.

Pipelines order and name their branches as they like, but the conditional one always has the largest weight.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ....common.fallback import Unsupported
from ....common.trees import fill, tensors
from ...model import obstacles
from ...passes.batching import covers, crop, take_rows
from .history import BranchHistory

MAX_UNEXPLAINED = 0.3  # of the mix's norm. Rescaling and projected guidance are not linear, but come far closer.
MAX_POINTS = 2**16  # of each sample, which is plenty for a handful of weights
ONE_BRANCH = 'the call has no unconditional branch to predict; use predict="all"'


@dataclass(eq=False)
class BranchRows:
    """Holds one CFG branch within a call, which may batch several."""

    history: BranchHistory
    rows: slice
    trailing: bool = False  # the image is at the end of its output, after text tokens

    def views(self, values: list[Tensor]) -> list[Tensor]:
        """This branch's rows of its call's output."""
        return tensors(take_rows(fill(self.history.form, values), self.history.rows, self.rows, self.history.listed))


class ConditionalBranch:
    """Serves steps that run it alone. Each branch is predicted, and then moved by what this one's missed."""

    def __init__(self, branches: list[BranchRows], weights: Tensor) -> None:
        """`weights` is [batch, branches], in the order of the calls."""
        weights = weights / weights.sum(1, keepdim=True)  # some pipelines negate the mix
        place = int(weights.sum(0).argmax())
        self._branches = branches
        self._conditional = branches[place]
        self.history = branches[place].history
        self.rows = branches[place].rows
        self.views = branches[place].views
        self.shares_call = len(weights) < self.history.rows
        if self.shares_call:
            obstacles.require(obstacles.to_splitting(self.history.survey))
        if len({len(branch.views(branch.history.values)) for branch in branches}) > 1:
            raise Unsupported("the branches have different outputs")
        # Branches that are answered before this one runs cannot move, so it makes up their share.
        earlier = next(index for index, branch in enumerate(branches) if branch.history is self.history)
        extra = (weights[:, :earlier].sum(1) / weights[:, place]).float()
        self._extra = extra.to(self.history.values[0].device) if earlier else None
        self._shift: list[Tensor] = []

    def pin(self, values: list[Tensor], computed: list[Tensor]) -> None:
        """Learns this step's shift from its call's `values` and its own computed output."""
        self._shift = [truth - guess for truth, guess in zip(computed, self.views(values), strict=True)]

    def move(self, history: BranchHistory, values: list[Tensor]) -> None:
        """Shifts this call's branches in place. Before `pin` it does nothing."""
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


def find_branches(calls: list[BranchHistory], sample: Tensor) -> list[BranchRows]:
    batch = len(sample)
    if any(history.rows % batch for history in calls):
        raise Unsupported("the denoiser's batch is not made of branches")
    return [BranchRows(history, slice(row, row + batch)) for history in calls for row in range(0, history.rows, batch)]


def find_conditional(calls: list[BranchHistory], mixed: Tensor, sample: Tensor) -> ConditionalBranch:
    branches = find_branches(calls, sample)
    if len(branches) == 1:
        raise Unsupported(ONE_BRANCH)
    return ConditionalBranch(branches, branch_weights(branches, mixed, sample))


def branch_weights(branches: list[BranchRows], mixed: Tensor, sample: Tensor) -> Tensor:
    """Returns [batch, branches]. If the mix cannot be read, all goes where diffusers usually has the prompt."""
    if not mixed.any():  # as in the first steps of CFG-Zero*
        raise Unsupported("the scheduler was given zeros")
    try:
        return _fit(branches, mixed, sample)
    except Unsupported:
        if len({tuple(view.shape for view in branch.views(branch.history.values)) for branch in branches}) > 1:
            raise
    # The last row of a batched call, or else the first call. A wrong choice predicts the same differences.
    place = sum(branch.history is branches[0].history for branch in branches) - 1
    return F.one_hot(torch.full([len(sample)], place), len(branches)).double()


def _fit(branches: list[BranchRows], mixed: Tensor, sample: Tensor) -> Tensor:
    """Returns each sample's least squares. The latents are a term, since some pipelines mix clean estimates."""
    target = _points(crop(mixed, sample.shape))
    columns = torch.stack([*(_image(branch, target, sample) for branch in branches), _points(sample)], -1)
    if not (columns.isfinite().all() and target.isfinite().all()):
        raise Unsupported("the denoiser's output is not finite")
    weights = torch.linalg.lstsq(columns, target[..., None], driver="gelsd").solution
    if not ((columns @ weights).squeeze(-1) - target).norm() < MAX_UNEXPLAINED * target.norm():
        raise Unsupported("what the scheduler is given is not a mix of the branches")
    return weights[:, :-1, 0]


def check_plain(calls: list[BranchHistory], mixed: Tensor, sample: Tensor) -> None:
    """Refuses unless the denoiser reads the scheduler's latents, and predicts what the scheduler takes it to."""
    failure = Unsupported("the scheduler adds noise, and the pipeline converts the denoiser's input or output")
    branches = find_branches(calls, sample)
    for branch in branches:
        latents = branch.history.latents
        values = branch.history.values
        if latents is None or len(values) != 1 or not (covers(latents, sample) and covers(values[0], sample)):
            raise failure
        if not F.cosine_similarity(_points(crop(latents[branch.rows], sample.shape)), _points(sample)).min() > 0.999:
            raise failure
    # Some guiders zero the first step, which then shows nothing.
    if mixed.any() and (_fit(branches, mixed, sample).sum(1) <= 0).any():
        raise failure
    if any(branch.trailing for branch in branches):
        raise failure


def _image(branch: BranchRows, target: Tensor, sample: Tensor) -> Tensor:
    views = branch.views(branch.history.values)
    output = torch.stack(views[: len(sample)]) if branch.history.listed else views[0]
    if output.numel() == sample.numel():
        return _points(output.reshape(sample.shape))
    if not covers(output, sample):
        raise Unsupported("the denoiser's output is not laid out as the scheduler's latents are")
    first, last = (_points(crop(output, sample.shape, trailing)) for trailing in (False, True))
    branch.trailing = bool(
        F.cosine_similarity(last, target).abs().sum() > F.cosine_similarity(first, target).abs().sum()
    )
    return last if branch.trailing else first


def _points(tensor: Tensor) -> Tensor:
    flat = tensor.flatten(1)
    return flat[:, :: flat.shape[1] // MAX_POINTS | 1].cpu().double()  # an odd stride visits every channel
