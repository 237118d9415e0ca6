"""Runs a step's branches through the denoiser side by side: each block serves them all while it is on the device.

    block 0: conditional, unconditional   block 1: conditional, unconditional   ...

Every branch keeps stock's shapes, so nothing is padded, and only one branch's activations are alive inside a block.
A later branch's `forward` has to pause before each block, so it runs in a greenlet.
"""

from collections.abc import Callable
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from greenlet import greenlet
from torch import nn

from cfgcache.patching import attribute, patched

from ...common import modules
from ...common.fallback import Unsupported
from ...common.offload import arrival_device
from ...common.trees import map_tensors, tensors
from .. import internals
from ..passes import current
from ..passes.batching import Arguments
from ..passes.branches import DenoiserCall, Forward

OUT_OF_STEP = "they do not call the same modules in the same order"
PER_BRANCH = current.plan, current.modulation, current.on_block


def block_by_block(calls: list[DenoiserCall], forward: Forward) -> list[Any]:
    survey = calls[0].survey
    others = [_Branch(partial(forward, replace(call, lane=lane))) for lane, call in enumerate(calls[1:], 1)]

    def lead(block: nn.Module, run: Callable[[], Any]) -> Any:
        for other in others:
            if not other.has_started:  # a later branch starts here, inside the first branch's forward
                other.advance()
            if other.waits_for is not block:
                raise Unsupported(OUT_OF_STEP)
        output = run()
        for other in others:
            other.advance()
        send_back()
        return output

    slots = [attribute(block, modules.call_point(block), _on_call, block) for block in survey.blocks]
    with survey.offloading.lingering() as send_back, patched(slots), current.on_block.set(lead):
        try:
            first = forward(replace(calls[0], lane=0))
            if not all(other.has_ended for other in others):
                raise Unsupported(OUT_OF_STEP)
            device = tensors(first)[0].device  # where the model's hooks left it
            return [first, *(map_tensors(lambda x: x.to(device), other.result) for other in others)]
        finally:
            for other in reversed(others):
                other.close()


def later_branch(model: nn.Module, arguments: Arguments) -> Any:
    """Runs a later branch's forward.

    The first branch's encloses it, and has run the model's own hooks and scaled its LoRA layers.
    """
    if (device := arrival_device(model)) is not None:
        arguments = map_tensors(lambda x: x.to(device), arguments)
    return type(model).forward(model, **internals.without_lora_scale(arguments))


def _on_call(block: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (on_block := current.on_block.value) is None:
        return stock(*args, **kwargs)
    with current.on_block.set(None):
        return on_block(block, partial(stock, *args, **kwargs))


class _Branch:
    def __init__(self, compute: Callable[[], Any]) -> None:
        self._greenlet = greenlet(lambda: setattr(self, "result", compute()))
        self._greenlet.gr_context = copy_context()
        self._own: list[Any] = [None, None, self._pause]  # its values of PER_BRANCH
        self.has_started = False
        self.waits_for: nn.Module | None = None
        self.result: Any = None

    @property
    def has_ended(self) -> bool:
        return self._greenlet.dead

    def advance(self) -> None:
        """Runs the block that the branch waits for, and on until it reaches the next."""
        self.has_started = True
        self.waits_for = None
        modes = _modes()
        self._enter(self._greenlet.switch)
        if _modes() != modes:  # torch keeps them for the thread, which the branches share
            self.close()
            raise Unsupported("the denoiser switches autocast or gradients between its blocks")

    def close(self) -> None:
        if self._greenlet:
            self._enter(self._greenlet.throw)
        self._own = []  # a cycle would keep the result alive

    def _enter(self, switch: Callable[[], Any]) -> None:
        outer = _exchange(self._own)
        try:
            switch()
        finally:
            self._own = _exchange(outer)

    def _pause(self, block: nn.Module, run: Callable[[], Any]) -> Any:
        self.waits_for = block
        assert self._greenlet.parent is not None
        self._greenlet.parent.switch()
        return run()


def _exchange(values: list[Any]) -> list[Any]:
    before = [each.value for each in PER_BRANCH]
    for each, value in zip(PER_BRANCH, values, strict=True):
        each.value = value
    return before


def _modes() -> list[bool]:
    return [torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))]
