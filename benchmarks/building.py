"""Builds a workload where it will run, and copies of it to time side by side."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from tests.fixtures.pipelines import Case
from tests.fixtures.weights import denoisers


@contextmanager
def in_bfloat16(device: str) -> Iterator[None]:
    """The largest models would fit neither on the host nor in fp32."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(before)


def build_on(device: str, workload: Callable[[], Case]) -> Case:
    torch.manual_seed(0)
    with in_bfloat16(device):
        case = workload()
    case.pipe.scheduler = case.pipe.scheduler.from_config(case.pipe.scheduler.config)  # in fp32, on the host
    return case.to(device, torch.bfloat16)


def called_with(build: Callable[[], Case], **inputs: Any) -> Case:
    """For the pipeline's inputs that its builder has no argument for."""
    case = build()
    case.inputs |= inputs
    return case


def sharing_weights(model: nn.Module) -> nn.Module:
    """New modules on the same tensors, so that one copy can be enabled, hooked or compiled and the other not."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})


def another(case: Case) -> Case:
    """A pipeline with a scheduler and denoisers of its own, on the same weights."""
    pipe = copy.copy(case.pipe)
    pipe.scheduler = copy.deepcopy(pipe.scheduler)
    for name, part in list(vars(pipe).items()):
        if any(part is model for model in denoisers(case)):
            setattr(pipe, name, sharing_weights(part))
    return type(case)(pipe, case.inputs)


def matching(names: Iterable[str], parts: list[str]) -> list[str]:
    """The names that hold one of these parts, or all if none is given. `$` matches a name's end."""
    return [name for name in names if any(part.lower() in f"{name.lower()}$" for part in parts or [""])]
