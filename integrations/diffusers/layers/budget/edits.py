"""Notices the user's code editing the latents between steps, after which earlier outputs predict nothing.

diffusers' own edits, such as inpainting's blend, are alike in every step, and are no cause to restart.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....common.trees import copied
from ...passes.batching import Arguments, covers, crop
from ...passes.comparisons import same
from ...scope.user_code import UserCode
from .sampler import Sampler

EDITED = "the loop edited the latents"


def watch_latents(callback: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> tuple[Any, bool]:
    """Returns a callback's result, and whether it edited the latents."""
    given = args[-1] if args else None  # a dict of tensors, or for the older `callback` the latents
    latents = given.get("latents") if isinstance(given, dict) else given
    before = copied(latents)
    result = callback(*args, **kwargs)
    return result, not same(before, result.get("latents", latents) if isinstance(result, dict) else latents)


class LatentEdits:
    """For a loop that the user's code runs. It compares what comes back with what the scheduler last returned.

    The denoiser's input shows an edit before a step is predicted, if the first step showed that it holds the latents
    as they are, or as the scheduler scales them. Otherwise the scheduler's own input does, as that step ends.
    """

    def __init__(self, user_code: UserCode, on_edit: Callable[[str], None]) -> None:
        self._user_code = user_code
        self._on_edit = on_edit
        self._first_input: Any = None
        self._is_in_input = False
        self._result: Tensor | None = None  # until the next step has been compared with it
        self._dtype = torch.float32  # that the loop keeps its latents in
        self._compared = 0  # the step

    def before_pass(self, given: Any, sampler: Sampler | None, index: int) -> None:
        if sampler is None and self._first_input is None:
            self._first_input = copied(given)
        elif sampler and self._is_in_input and self._result is not None and self._compared < index:
            self._compared = index
            if not _holds(given, self._result.to(self._dtype), sampler, index):
                self._on_edit(EDITED)

    def before_step(self, latents: Tensor, sampler: Sampler, index: int) -> None:
        if self._user_code.owns_loop and not index:
            self._is_in_input = _holds(self._first_input, latents, sampler, index)
        elif self._result is not None and not same(latents, self._result.to(latents)):
            self._on_edit(EDITED)
        self._first_input = None
        self._dtype = latents.dtype

    def after_step(self, result: Tensor) -> None:
        self._result = result.clone() if self._user_code.owns_loop else None


def _holds(given: Any, latents: Tensor, sampler: Sampler, index: int) -> bool:
    """Returns whether a denoiser's input begins or ends with these latents."""
    if isinstance(given, list) and given and all(isinstance(x, Tensor) and x.shape == given[0].shape for x in given):
        given = torch.stack(given)
    if not isinstance(given, Tensor):
        return False
    if (rows := given[: len(latents)]).numel() == latents.numel():
        views = [rows.reshape(latents.shape)]
    else:
        views = [crop(rows, latents.shape, trailing) for trailing in (False, True)] if covers(rows, latents) else []
    forms = [latents]
    if scale := getattr(copy.copy(sampler.scheduler), "scale_model_input", None):  # it notes that it was called
        forms.append(scale(latents, sampler.timesteps[sampler.start + index]))
    return any(torch.equal(view, form.to(view)) for form in reversed(forms) for view in views)
