"""What a model family declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...common.trees import first_object
from ..passes.batching import Arguments

# A pattern for module names, where each match is a stage and a ModuleList is a chain; or the names of one chain.
Stage = str | tuple[str, ...]


def thousandths(pipe: Any, dtype: torch.dtype) -> Tensor:
    return as_given(pipe, dtype) / 1000


def as_given(pipe: Any, dtype: torch.dtype) -> Tensor:
    return pipe.scheduler.timesteps.to(dtype)


def is_plain(arguments: Arguments) -> bool:
    return first_object(arguments) is None


@dataclass(frozen=True)
class Modulation:
    """Names the layers that read only the timestep and `inputs`. Little else may read those, or their embedding."""

    layers: str  # a pattern for modules that are called once a pass, on one tensor of rows
    embedders: str  # a pattern for the modules that make that tensor
    inputs: tuple[str, ...] = ()
    # The timesteps that the pipeline will give the denoiser, rounded as it rounds them. A wrong one is only a miss.
    schedule: Callable[[Any, torch.dtype], Tensor] = thousandths
    also_read_by: str = ""  # a pattern for other modules whose second argument is the timestep or that tensor


@dataclass(frozen=True, kw_only=True)
class Family:
    """Describes one denoiser class.

    diffusers' classes are named and not imported, so that a release that lacks one loses only that family.
    """

    name: str
    model: str  # the class, matched exactly: a subclass may do anything
    latents: str = "hidden_states"
    time: str = "timestep"

    layers: str = ""  # a pattern for the names of the attention modules that the plan serves
    processors: tuple[str, ...] = ()  # the classes that the plan understands
    sources: tuple[str, ...] = ("",)  # modules outside those layers that the prompt passes through ("" is all)
    kv_sources: tuple[str, ...] | None = None  # those of them that the K/V depend on, if they are fewer
    condition: tuple[str, ...] = ()  # the arguments that the plan and the text stages read, besides any `...kwargs`
    by_reference: tuple[str, ...] = ()  # those of them that are too large to copy, and that no callback can reach
    plan: Callable[[Any], Any] | None = None  # makes a `DenoiserCall`'s `Plan`, if it takes more than stages

    text_stages: tuple[Stage, ...] = ()  # read nothing but `condition`
    # (model, arguments): the stages that read nothing but `image_inputs`, or None if no call like this has any.
    image_stages: Callable[[Any, Arguments], tuple[Stage, ...] | None] = lambda model, arguments: None
    image_inputs: str = ""  # a pattern for the names of arguments

    modulation: Modulation | None = None
    text_stream: str = ""  # a pattern for modules that take the text's tokens one by one, and so can skip its padding

    # Whether a call can go block by block with the step's others. None if the pipelines batch their branches.
    blockwise: Callable[[Arguments], bool] | None = None
    # Joins the conditions of a step's calls, given the rows of one call.
    pack: Callable[[list[Arguments], int], Arguments] | None = None
    # Some rows of the batched arguments that are neither stacked nor listed by row, to run them alone.
    take_rows: Callable[[Arguments, slice], Arguments] = lambda arguments, rows: {}
    registered: bool = False  # by a user, so each stage's own inputs are compared too, at the price of a wait
