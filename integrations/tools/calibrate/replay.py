"""Lets a sample's call be repeated without repeating its work: what its models returned is kept on the host."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cfgcache.context import Context
from cfgcache.patching import PerThread, Slot, attribute, patched

from ...common.trees import blank, copied, leaves
from ...diffusers.branches import DenoiserCall, Forward
from ...diffusers.layers.layer import Layer
from ...diffusers.spec import DenoiserSpec
from ..working_copy import WorkingCopy, own_random_state

ENCODING = re.compile(r"encode_(prompt|image)")  # a pipeline's methods, whose results are smaller than its encoders'

_encodings = PerThread["Callable[..., Any] | None"](None)


class Replay(Layer):
    """Beneath the budget, it answers a call's first passes from `outputs`, and adds the later ones to it."""

    def __init__(self, context: Context, outputs: list[bytes] | None, on_pass: Callable[[int], None]) -> None:
        super().__init__(context)
        self._outputs, self._on_pass, self._place = outputs, on_pass, 0

    def __call__(self, call: DenoiserCall, forward: Forward) -> Any:
        _encodings.value = None  # the loop has begun
        place, self._place = self._place, self._place + 1
        is_known = self._outputs is not None and place < len(self._outputs)
        if self._outputs and is_known and not _may_fill_an_argument(call):
            return copied(_restored(self._outputs[place]))
        output = forward(call)
        if self._outputs is not None and not is_known:  # only a denoiser that is replayed too would read a ControlNet's
            self._outputs.append(_stored(blank(output) if call.spec.is_controlnet else copied(output)))
        if not call.spec.is_controlnet:
            self._on_pass(call.rows)
        return output


def _may_fill_an_argument(call: DenoiserCall) -> bool:
    """Qwen-Image 2.1 hands its denoiser a K/V cache, which the first step fills."""
    plain = Tensor, int, float, str, torch.Size, type(None)
    return not call.step and not all(isinstance(leaf, plain) for leaf in leaves(call.arguments))


class Encodings:
    """What one sample's prompt and images were encoded to, in the order of the calls before its loop."""

    def __init__(self, working: WorkingCopy) -> None:
        self._working = working
        self._results: dict[tuple[str, int], bytes] = {}

    @contextmanager
    def reused(self) -> Iterator[None]:
        with patched(_encoder_slots(self._working.pipe)), _encodings.set(partial(self._answer, Counter[str]())):
            yield

    def _answer(self, counts: Counter[str], name: str, compute: Callable[[], Any]) -> Any:
        counts[name] += 1
        key, generator = (name, counts[name]), self._working.generator
        if key not in self._results:
            with _encodings.set(None), own_random_state():
                self._results[key] = _stored((copied(compute()), generator.get_state()))
        result, state = _restored(self._results[key])
        generator.set_state(state)
        return result


def _encoder_slots(pipe: Any) -> Iterator[Slot]:
    for name in filter(ENCODING.fullmatch, dir(type(pipe))):
        yield attribute(pipe, name, partial(_encode, name))
    for name, part in list(vars(pipe).items()):
        if isinstance(part, nn.Module) and not DenoiserSpec(name, part, False, False).time:
            for method in ("encode",) if hasattr(part, "decode") else ("forward", "generate"):
                if hasattr(part, method):
                    yield attribute(part, method, partial(_encode, f"{name}.{method}"))


def _encode(name: str, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    compute = partial(stock, *args, **kwargs)
    return _encodings.value(name, compute) if _encodings.value else compute()


def _stored(value: Any) -> bytes:
    """A view is stored with all of its base, so copy it first."""
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _restored(data: bytes) -> Any:
    """On the devices that it came from. The bytes never leave this process."""
    return torch.load(io.BytesIO(data), weights_only=False)
