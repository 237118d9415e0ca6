"""Runs a step's branches through the denoiser side by side: each block serves them all, in turn, while it is loaded.

    block 0: conditional, unconditional   block 1: conditional, unconditional   ...

Every branch keeps stock's shapes, so nothing is padded, and only one branch's activations are alive inside a block.
A later branch's `forward` has to pause between blocks, so it lives in a thread. That thread runs only the few lines
between the blocks, and never beside ours: it hands each block's call to this thread, and waits.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import nn

from cfgcache.patching import PerThread, attribute, patched

from ...common import modules
from ...common.fallback import Unsupported
from ...common.offload import arrival_device
from ...common.trees import map_tensors, tensors
from .. import internals
from ..batching import Arguments
from ..branches import DenoiserCall, Forward

OUT_OF_STEP = "they do not call the same modules in the same order"

_visit = PerThread[Callable[..., Any] | None](None)


class _Request(NamedTuple):
    block: nn.Module
    run: Callable[[], Any]


class _Abandoned(BaseException):
    """Unwinds a branch whose leader has failed."""


def in_turns(calls: list[DenoiserCall], forward: Forward) -> list[Any]:
    spec = calls[0].spec
    followers = [_Follower(partial(forward, replace(call, turn=turn))) for turn, call in enumerate(calls[1:], 1)]

    def lead(block: nn.Module, run: Callable[[], Any]) -> Any:
        requests = [follower.request() for follower in followers]  # they start here, inside the leader's forward
        if any(request is None or request.block is not block for request in requests):
            raise Unsupported(OUT_OF_STEP)
        output = run()
        for follower, request in zip(followers, requests, strict=True):
            follower.answer(request.run() if request else None)
        send_back()
        return output

    slots = [attribute(block, modules.call_point(block), partial(_on_call, block)) for block in spec.blocks]
    with spec.offloading.lingering() as send_back, patched(slots), _visit.set(lead):
        try:
            first = forward(replace(calls[0], turn=0))
            if any(follower.request() for follower in followers):
                raise Unsupported(OUT_OF_STEP)
            device = tensors(first)[0].device  # where the model's hooks left it
            return [first, *(map_tensors(lambda x: x.to(device), follower.result) for follower in followers)]
        finally:
            for follower in followers:
                follower.close()


def later_turn(model: nn.Module, arguments: Arguments) -> Any:
    """Its forward, inside the first branch's, which has run the model's own hooks and scaled its LoRA layers."""
    if (device := arrival_device(model)) is not None:
        arguments = map_tensors(lambda x: x.to(device), arguments)
    return type(model).forward(model, **internals.without_lora_scale(arguments))


def _on_call(block: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (visit := _visit.value) is None:
        return stock(*args, **kwargs)
    own = PerThread.borrowed()

    def run() -> Any:
        with own, _visit.set(None):
            return stock(*args, **kwargs)

    return visit(block, run)


class _Follower:
    """A coroutine made of a thread."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute
        self._thread: threading.Thread | None = None
        self._requests, self._answers = SimpleQueue[Any](), SimpleQueue[Any]()
        self._next: _Request | None = None
        self.result: Any = None

    def request(self) -> _Request | None:
        """The call that it is waiting for, or None if it has ended."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._main, args=(_same_modes(),), daemon=True)
            self._thread.start()
            self._wait()
        return self._next

    def answer(self, output: Any) -> None:
        self._answers.put(output)
        del output
        self._wait()

    def close(self) -> None:
        self._next = None
        if self._thread is not None:
            self._answers.put(_Abandoned)
            self._thread.join()

    def _wait(self) -> None:
        self._next = None
        if isinstance(message := self._requests.get(), BaseException):
            raise message
        self._next = message

    def _main(self, modes: Any) -> None:
        try:
            with modes, _visit.set(self._ask):
                self.result = self._compute()
            self._requests.put(None)
        except BaseException as error:
            self._requests.put(None if isinstance(error, _Abandoned) else error)

    def _ask(self, block: nn.Module, run: Callable[[], Any]) -> Any:
        self._requests.put(_Request(block, run))
        if (output := self._answers.get()) is _Abandoned:
            raise _Abandoned
        return output


def _same_modes() -> Any:
    """What torch keeps for each thread, as it is in this one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    stream = torch.accelerator.current_stream() if accelerator and accelerator.type != "mps" else None
    kinds = [kind for kind in ("cpu", accelerator and accelerator.type) if kind and torch.is_autocast_enabled(kind)]
    casts = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
    is_inference = torch.is_inference_mode_enabled()

    @contextmanager
    def modes() -> Iterator[None]:
        with ExitStack() as stack, torch.inference_mode(is_inference), torch.no_grad():
            if stream is not None:
                torch.accelerator.set_stream(stream)  # and its device
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return modes()
