"""Compares a saving with stock, wherever reading the code cannot show that the two agree."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from cfgcache.facts import Fact
from cfgcache.patching import attribute, patched

from ...common.fallback import Unsupported, as_unsupported, attempt
from ...common.trees import copied, tensors
from ..model import obstacles, sources
from ..passes.batching import crop, join_rows
from ..passes.branches import DenoiserCall, Forward
from ..plans import compiled

# Kernels, and so rounding, differ by shape.
TOLERANCE = 5e-3
HALF_TOLERANCE = 5e-2
HALF_LAYER_TOLERANCE = 2e-2
ROWS = "a branch cannot be run without the others"

# For each kind of call, None or why it failed.
_verdicts: weakref.WeakKeyDictionary[nn.Module, dict[Any, str | None]] = weakref.WeakKeyDictionary()


def self_check(
    call: DenoiserCall,
    forward: Forward,
    saving: Hashable,
    compute: Callable[[Forward], Sequence[Any]],
    comparable: Callable[[Any], Any] = lambda output: output,
    layer: nn.Module | None = None,
) -> Sequence[Any]:
    """Checks that each output of `compute` is stock's, once for each kind of call, if the model's source is untested.

    A deep model dilutes an error, so a `layer` that the saving replaces is compared too. `compute` is given the
    forward for passes that only the check needs, which counts them. Returns its outputs, or none if it did not run.
    """
    survey = call.survey
    version = f"diffusers {diffusers.__version__}"
    if survey.is_tested:
        return []
    if survey.block_cache:
        raise Unsupported(f"cfgcache cannot check itself against {version} beside a cache ({survey.block_cache})")
    failure = f"cfgcache does not reproduce this {type(survey.model).__name__} in {version}; upgrade cfgcache"
    seen: list[Tensor] = []
    outputs: list[Any] = []
    thread = threading.current_thread()

    def record(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = stock(*args, **kwargs)
        if threading.current_thread() is thread:
            seen.append(tensors(output)[-1].clone())
        return output

    def extra(each: DenoiserCall) -> Any:
        call.context.rows_checked += each.rows
        return forward(each)

    def compare() -> None:
        with compiled.eagerly(survey.compiled), patched([attribute(layer, "forward", record)] if layer else []):
            stock = join_rows([copied(extra(each.with_own_lists())) for each in call.parts or [call]], call.listed)
            with as_unsupported(failure):
                outputs.extend(compute(extra))
        check_same(survey.model, lambda: list(map(comparable, outputs)), [comparable(stock)] * len(outputs), failure)
        if seen:
            expected = crop(seen[0], seen[-1].shape, trailing=True)
            check_same(survey.model, seen.pop, expected, failure, HALF_LAYER_TOLERANCE)

    given = frozenset(name for name, value in call.arguments.items() if value is not None)
    code = frozenset(map(sources.entry_of, survey.kinds))
    kind = code, saving, given, bool(call.parts), obstacles.to_sharing(survey)
    verdicts = _verdicts.setdefault(survey.model, {})
    if kind not in verdicts:
        verdicts[kind] = attempt(compare, None)[1]
    obstacles.require(verdicts[kind])
    call.context.state(
        Fact.NOTE, f"this model's code in {version} is not the one cfgcache was tested on, so it checked itself"
    )
    return outputs


def check_rows(alone: DenoiserCall, forward: Forward, expected: Any) -> None:
    """Raises `Unsupported` unless these rows give alone what they gave in their batch.

    Batched arguments are known only by their length, so taking rows out of them may go wrong.
    """
    check_same(alone.spec.model, partial(forward, alone), expected, ROWS)


def check_same(
    model: nn.Module, compute: Callable[[], Any], expected: Any, failure: str, half: float = HALF_TOLERANCE
) -> None:
    with as_unsupported(failure):
        got, expected = tensors(compute()), tensors(expected)
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
        raise Unsupported(failure)
    is_half = torch.is_autocast_enabled(got[0].device.type) or any(w.element_size() < 4 for w in model.parameters())
    tolerance = half if is_half else TOLERANCE
    if not all((a.float() - b).norm() <= tolerance * b.float().norm() for a, b in zip(got, expected, strict=True)):
        raise Unsupported(failure)
