"""transformers models are valid targets, but have no fast path: `enable` says so and changes nothing."""

from collections.abc import Callable
from typing import Any

from cfgcache.plugin import Call


def accepts(target: Any) -> bool:
    from transformers import PreTrainedModel

    return isinstance(target, PreTrainedModel)


def attach(target: Any, begin: Callable[[], Call]) -> None:
    begin().fall_back(f"{type(target).__name__} is a transformers model, and only diffusers pipelines have a fast path")


def detach(target: Any) -> None:
    """`attach` left nothing to undo."""
