"""Where the user's own code can run in a pipeline's call. Only there can weights, arguments or latents be edited."""

import sys
from typing import Any

from ...common.modules import has_patched_method, library_class
from .. import internals
from ..passes.batching import Arguments
from .callbacks import callbacks_in

PLUMBING = "cfgcache.", "torch.", "accelerate.", "peft.", "functools", "diffusers.hooks."


class UserCode:
    """Records where the user's code can run.

    Each flag implies those above it, is raised as soon as the call shows it, and stays.
    """

    between_steps = False  # a callback, at the least
    may_edit_model = False  # more than a callback that was watched to leave the model alone
    beyond_callbacks = False  # a hook, or a scheduler or pipeline that is not diffusers' own
    between_passes = False  # a hook, or a guider of the user's
    owns_loop = False  # so it may also edit the latents

    def __init__(self, pipe: Any, stock: type, args: tuple[Any, ...] | None, keywords: Arguments) -> None:
        """Finds what shows before the call begins. A loop written by hand has no `args`."""
        self.is_by_hand = args is None
        scheduler = getattr(pipe, "scheduler", None)
        guider = getattr(pipe, "guider", None)
        blocks = internals.modular_blocks(pipe)
        self.is_modular = guider is not None or bool(blocks)  # diffusers' guiders hook the model between its passes
        self.may_have_run = (  # by now; a callback first does when a step ends
            self.is_by_hand
            or has_patched_method(stock, "diffusers")
            or _is_custom(pipe, stock)
            or any(map(_is_custom, blocks))
        )
        is_stock_scheduler = not (_is_custom(scheduler) or has_patched_method(type(scheduler), "diffusers"))
        callbacks = callbacks_in(keywords)
        unwatched = [*(args or ()), *(value for name, value in keywords.items() if name not in callbacks)]
        self.beyond_callbacks = self.may_have_run or not is_stock_scheduler or any(map(callable, unwatched))
        self.may_edit_model = self.beyond_callbacks
        self.between_steps = self.may_edit_model or bool(callbacks)
        if _is_custom(guider):
            self.note_hook(in_loop=True)
        if any(map(_is_custom, internals.blocks_in_loops(blocks))):
            self.between_passes = self.owns_loop = True

    def note_hook(self, in_loop: bool) -> None:
        self.may_have_run = self.between_steps = self.may_edit_model = self.beyond_callbacks = True
        self.between_passes |= in_loop

    def note_caller(self) -> None:
        """Notes whether the user's own loop has called the denoiser or the scheduler.

        A subclass may well leave the loop to diffusers.
        """
        if self.between_steps and not self.owns_loop and caller() != "diffusers":
            self.may_edit_model = self.beyond_callbacks = self.between_passes = self.owns_loop = True


def caller() -> str:
    """Returns the package whose code has called into the model."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(PLUMBING):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _is_custom(part: Any, kind: type | None = None) -> bool:
    if part is None:
        return False
    is_shadowed = any(callable(getattr(type(part), name, None)) for name in vars(part))
    return is_shadowed or library_class(kind or type(part), "diffusers") is None
