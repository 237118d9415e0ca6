"""Notices a callback that edits the latents. The denoiser's input cannot tell, since it changes at every step."""

from collections.abc import Callable
from typing import Any, cast

from ....common.trees import copied
from ...batching import Arguments
from ...evidence import same


def watch_callbacks(arguments: Arguments, on_edit: Callable[[], None]) -> Arguments:
    """A pipeline call's keywords, with its callbacks wrapped."""
    watched = dict(arguments)
    for name in ("callback_on_step_end", "callback"):
        if callable(callback := arguments.get(name)):
            watched[name] = _watched(callback, on_edit)
            if {kind.__name__ for kind in type(callback).__mro__} & {"PipelineCallback", "MultiPipelineCallbacks"}:
                # As the pipeline would have done.
                watched["callback_on_step_end_tensor_inputs"] = cast(Any, callback).tensor_inputs
    return watched


def _watched(callback: Callable[..., Any], on_edit: Callable[[], None]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        given = args[-1] if args else None  # a dict of tensors, or for the older `callback` the latents
        latents = given.get("latents") if isinstance(given, dict) else given
        before = copied(latents)
        result = callback(*args, **kwargs)
        if not same(before, result.get("latents", latents) if isinstance(result, dict) else latents):
            on_edit()
        return result

    return call
