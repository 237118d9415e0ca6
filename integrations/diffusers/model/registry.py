"""Families for models from outside diffusers."""

import inspect
import re
from collections.abc import Iterable
from functools import partial

from torch import nn

from ..families import REGISTERED, family_of
from ..passes.batching import stack
from .family import Family, is_plain


def register_family(
    model: type[nn.Module],
    *,
    latents: str = "hidden_states",
    time: str = "timestep",
    text_stages: Iterable[str] = (),
    image_stages: Iterable[str] = (),
    batched: Iterable[str] | None = None,
) -> None:
    """Give pipelines that hold a denoiser of exactly this class the exact mode. See docs/own-code.md.

    `latents` and `time` name the arguments of `forward` that change from step to step.
    `text_stages` are patterns for the names of modules that read only the other arguments, and run once a call.
    `image_stages` are those that read only latents and time, and run once a step for all branches.
    `batched` names the other arguments that have a row for each sample. Giving it lets branches be packed.
    """
    if not (isinstance(model, type) and issubclass(model, nn.Module)):
        raise TypeError(f"expected a subclass of torch.nn.Module, got {model!r}")
    if (family := family_of(model)) and not family.registered:
        raise ValueError(f"{model.__name__} already has the built-in family {family.name}")
    text, image = _patterns("text_stages", text_stages), _patterns("image_stages", image_stages)
    stacked = _patterns("batched", batched or ())
    _, *parameters = inspect.signature(model.forward).parameters.values()
    if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
        raise ValueError(f"{model.__name__}.forward must name all its arguments, with no *args or **kwargs")
    names = [parameter.name for parameter in parameters]
    for name in (latents, time, *stacked):
        if name not in names:
            raise ValueError(f"{model.__name__}.forward has no argument {name!r}; it has {', '.join(names)}")

    REGISTERED[model] = Family(
        name=model.__name__,
        model=model.__name__,
        latents=latents,
        time=time,
        condition=tuple(name for name in names if name not in (latents, time)),
        text_stages=text,
        image_stages=lambda *_: image or None,
        image_inputs=f"{latents}|{time}|.*kwargs" if image else "",  # a LoRA's scale
        registered=True,
        blockwise=None if batched is None else is_plain,
        pack=None if batched is None else partial(stack, batched=stacked),
    )


def _patterns(keyword: str, values: Iterable[str]) -> tuple[str, ...]:
    patterns = (values,) if isinstance(values, str) else tuple(values)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{keyword} must hold strings, got {patterns!r}")
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{keyword} has {pattern!r}, which is not a regular expression: {error}") from None
    return patterns
