"""Denoisers that are watched, or made so simple that a budget's prediction must equal stock."""

import math
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from cfgcache.integrations.diffusers.budget.models import find_timed_models, parameter_names
from cfgcache.integrations.diffusers.roles import LATENTS, TIME
from cfgcache.integrations.diffusers.trees import map_tensors
from cfgcache.integrations.watch import tensors

import cfgcache

from .harness import predictions

STEPS = 24
# A replaced forward takes a model off the exact path, and cfgcache says so.
NOT_EXACT = "ignore:cfgcache is using the stock path"


@contextmanager
def wrapped(pipe, around):
    """`around(forward, arguments, is_controlnet)` stands in for each model of the loop, beneath cfgcache."""

    def forward(stock, names, is_controlnet, /, *args, **kwargs):
        return around(stock, dict(zip(names, args, strict=False), **kwargs), is_controlnet)

    with ExitStack() as stack:
        for model, is_controlnet in find_timed_models(pipe).items():
            stand_in = partial(forward, model.forward, parameter_names(model), is_controlnet)
            stack.enter_context(mock.patch.object(model, "forward", stand_in))
        yield


@contextmanager
def frozen(pipe, drift=0.0):
    """Each branch answers the same at every step, plus a rough `drift` that all share. Yields the rows of each pass."""
    rows = []

    def around(forward, arguments, is_controlnet):
        time = next(next(tensors(value)).max().item() for name, value in arguments.items() if TIME.fullmatch(name))
        for name, value in arguments.items():
            if LATENTS.fullmatch(name):
                arguments[name] = map_tensors(_pattern, value)
            elif TIME.fullmatch(name):
                arguments[name] = map_tensors(torch.ones_like, value)
        output = forward(**arguments)
        if is_controlnet:
            return output
        rows.append(next(len(value) for name, value in arguments.items() if LATENTS.fullmatch(name)))
        return map_tensors(lambda tensor: tensor + drift * math.sin(37 * time) * _pattern(tensor), output)

    with wrapped(pipe, around):
        yield rows


def _pattern(tensor):
    """The same for every row, and counted from the end, where Ideogram4's branches have their picture."""
    ramp = torch.arange(tensor[0].numel(), 0, -1, device=tensor.device).view(tensor.shape[1:])
    return ramp.sin().to(tensor.dtype).expand_as(tensor).contiguous()


def budgeted(case, budget=0.5, predict="all", **changes):
    """The predictions handed to the scheduler, and the report."""
    with cfgcache.enable(case.pipe, budget=budget, predict=predict) as handle:
        return predictions(case, **{"num_inference_steps": STEPS, **changes}), handle.report()


def stock(case, **changes):
    return predictions(case, **{"num_inference_steps": STEPS, **changes})


def at_step(when, action):
    """A callback that acts after one step."""

    def callback(pipe, step, timestep, tensors):
        return (action(pipe, tensors) or {}) if step == when else {}

    return callback
