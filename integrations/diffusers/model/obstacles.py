"""What in a denoiser's state rules a saving out. Each function gives the reason for the report, or None."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cfgcache.patching import unpatched

from ...common import modules
from ...common.fallback import Unsupported, as_unsupported, attempt
from .. import internals
from .survey import Survey

Obstacle = Callable[[Survey], str | None]


def require(reason: str | None) -> None:
    if reason:
        raise Unsupported(reason)


def _once(find: Obstacle) -> Obstacle:
    """Wraps an obstacle so that it is looked for once in each survey."""

    def inspect(survey: Survey) -> str | None:
        with as_unsupported(f"cfgcache cannot inspect this {type(survey.model).__name__}"):
            return find(survey)

    @functools.wraps(find)
    def known(survey: Survey) -> str | None:
        if find not in survey.verdicts:
            reason, failure = attempt(lambda: inspect(survey), None)
            survey.verdicts[find] = reason or failure
        return survey.verdicts[find]

    return known


@_once
def to_skipping(survey: Survey) -> str | None:
    """Returns why a pass cannot be skipped, or run on another rank."""
    cache = survey.block_cache and f"the denoiser has a cache of its own ({survey.block_cache})"
    for processor in filter(lambda each: {"attnstore", "attention_store"} & vars(each).keys(), survey.processors):
        cache = f"the pipeline reads the attention that {type(processor).__name__} stores"
    return _training(survey) or (cache and f"{cache}, which must see every pass")


@_once
def to_splitting(survey: Survey) -> str | None:
    """Returns why a batch cannot be split.

    This goes by class: a processor that finds its branches by their rows errs too little at high noise to be caught.
    """
    for kind in map(type, survey.processors):
        if kind.__name__.startswith("PAG") or not kind.__module__.startswith("diffusers.models."):
            return f"{kind.__name__} may count on having every branch in its batch"
    return None


@_once
def to_parallel(survey: Survey) -> str | None:
    """Returns why a call may depend on more than its arguments and the weights, and so must stay on its rank."""
    if not survey.spec.latents:
        return f"{type(survey.model).__name__}'s latents have no known name"
    return to_skipping(survey) or to_splitting(survey) or _other_code(survey, lambda name: True)


@_once
def to_planning(survey: Survey) -> str | None:
    """Returns why the family's plan may not compute what the model would."""
    family = survey.spec.family
    assert family
    if reason := _training(survey):
        return reason
    if family.layers and not survey.layers:
        return f"this {type(survey.model).__name__} has no attention layer that reads the prompt"
    if any(layer.training and layer.p for layer in survey.of_kind(lambda kind: issubclass(kind, nn.Dropout))):
        return "a dropout layer is in training mode; call the denoiser's eval()"
    if kind := _unknown_processor(survey, [unpatched(attn.processor) for attn in survey.layers]):
        return f"{kind.__name__} is not a known {family.name} attention processor"

    def fills_the_cache(name: str) -> bool:
        return f"{name}.".startswith(
            tuple(f"{each}." if each else "" for each in (*family.sources, *survey.layer_names))
        )

    return _other_code(survey, fills_the_cache)


@_once
def to_sharing(survey: Survey) -> str | None:
    """Returns what in the model could treat a row or a call by its place, which rules out packing and stages."""
    if survey.block_cache:
        return f"the denoiser has a cache of its own ({survey.block_cache})"
    if survey.quantising:
        return "a layer may quantise its input"
    is_unknown = _unknown_processor(survey, survey.processors)
    return "an attention processor is not one that cfgcache knows" if is_unknown else None


def _training(survey: Survey) -> str | None:
    if torch.is_grad_enabled():
        return "gradients are enabled; call the pipeline under torch.no_grad()"
    return "the denoiser is in training mode; call its eval()" if survey.model.training else None


def _other_code(survey: Survey, matters: Callable[[str], bool]) -> str | None:
    internals.check_unsharded(survey.model)
    # Code in the middle of a pass may count its calls, edit only in some steps, or write to a weight.
    for module in survey.inner_hooks:
        return f"a hook on {survey.name_of(module)} must see stock's calls; remove it, or move it outside the denoiser"
    for module in survey.of_kind(lambda kind: _is_foreign(survey, kind.forward)):
        return f"{survey.name_of(module)} has a forward from outside diffusers"
    for kind in dict.fromkeys(map(type, survey.processors)):
        if _is_foreign(survey, kind.__call__):
            return f"{kind.__name__} is an attention processor from outside diffusers"
    for module in survey.quantising:
        if matters(name := survey.name_of(module)):
            return f"{name}, a {type(module).__name__}, may quantise its input by a scale that all tokens share"
    for module in survey.customised:
        is_cached = survey.block_cache and _returns_image_tokens(survey, survey.name_of(module))
        if what := modules.foreign_forward(module, internals.BLOCK_CACHE_HOOKS if is_cached else ()):
            cause = f" ({survey.block_cache})" if survey.block_cache and "replaced" in what else ""
            return f"{survey.name_of(module)} {what}{cause}"
    return None


def _is_foreign(survey: Survey, function: Any) -> bool:
    return not (survey.spec.is_users or modules.is_library_code(function, "diffusers"))


def _unknown_processor(survey: Survey, processors: list[Any]) -> type | None:
    family = survey.spec.family
    for kind in () if survey.spec.is_users else dict.fromkeys(map(type, processors)):
        is_named = family and kind.__name__ in family.processors and kind.__module__.startswith("diffusers.models.")
        if not (is_named and modules.is_library_code(kind.__call__, "diffusers")):
            return kind
    return None


def _returns_image_tokens(survey: Survey, name: str) -> bool:
    """Returns whether the named module is among the blocks, and is no part of a layer that a plan replaces."""
    stack = name.partition(".")[0]
    layers = survey.layer_names
    is_among_blocks = not layers or stack == "proj_out" or any(layer.startswith(f"{stack}.") for layer in layers)
    return is_among_blocks and not any(name.startswith(f"{layer}.") for layer in layers)
