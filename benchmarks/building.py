"""Builds a workload where it will run, and copies of it to time side by side."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn

from tests.fixtures.pipelines import Case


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


def sharing_weights(model: nn.Module) -> nn.Module:
    """New modules on the same tensors, so that one copy can be enabled, hooked or compiled and the other not."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())})


def another(case: Case) -> Case:
    """A pipeline with a scheduler and a denoiser of its own, on the same weights."""
    pipe = copy.copy(case.pipe)
    pipe.scheduler = copy.deepcopy(pipe.scheduler)
    setattr(pipe, "unet" if hasattr(pipe, "unet") else "transformer", sharing_weights(case.denoiser))
    return type(case)(pipe, case.inputs)


def matching(names: Iterable[str], parts: list[str]) -> list[str]:
    """The names that hold one of these parts, or all if none is given."""
    return [name for name in names if any(part.lower() in name.lower() for part in parts or [""])]
