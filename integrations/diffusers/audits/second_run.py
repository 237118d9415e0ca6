"""An audit's other half: the call again, under a budget, where the user does not see it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from diffusers.utils.torch_utils import empty_device_cache
from torch import Tensor

from cfgcache.context import Context

from ...common.audits import describe_failure, has_same_noise
from .. import internals
from ..layers.budget.observer import Observer, SchedulerStep
from ..passes.batching import Arguments
from ..scope.callbacks import callbacks_in
from ..scope.pipeline_copy import PipelineCopy, offload
from ..scope.repetition import Beginning
from ..scope.results import psnr_by_sample, read_result
from .target import CANCELLED, Target, sample_of


class _Abandoned(Exception):
    """Says that the second run is of no use. The text says why."""


class _Escort(Observer):
    """Ends the second run if it starts from other noise than the first, or if the user cancels the call."""

    def __init__(self, pipe: Any, first_latents: Tensor | None) -> None:
        self._pipe = pipe
        self._first_latents = first_latents

    def on_step(self, step: SchedulerStep) -> None:
        if internals.is_interrupted(self._pipe):
            raise _Abandoned(CANCELLED)
        expected, self._first_latents = self._first_latents, None
        if expected is not None and not has_same_noise(sample_of(step.latents), expected):
            raise _Abandoned("its noise could not be drawn again; give it a generator of its own")


def audit(pipe: Any, context: Context, target: Target, start: Beginning, result: Any, call: Callable[..., Any]) -> None:
    """Makes the call again under the audited budget, and records how close it comes to stock's `result`.

    `call` is `pipeline.call`. No error but Ctrl-C gets out.
    """
    options = replace(context.options, psnr=None, profile=None, budget=target.audited_share, strict=False)
    trial = Context.begin(context.report.target, options, None)
    keywords = {name: x for name, x in start.keywords.items() if name not in callbacks_in(start.keywords)}
    escort = _Escort(pipe, target.first_latents)
    try:
        with _same_noise(pipe, start) as noise, _unseen_copy(pipe) as own:
            ours = call(type(own), own, trial, start.args, keywords | noise, observer=escort)
        outputs = (read_result(each, pipe, target.arguments) for each in (ours, result))
        target.record(psnr_by_sample(*outputs), trial.report)
    except _Abandoned as error:
        target.lose_audit(str(error), was_paid_for=str(error) != CANCELLED)
    except Exception as error:
        target.lose_audit(describe_failure(error), was_paid_for=True)
    finally:
        share_done = min((trial.report.passes + trial.report.passes_predicted) / context.report.passes, 1)
        context.report.spent += trial.report.spent * share_done
        context.report.work += trial.report.work * share_done
    if not context.report.measured_psnr:
        empty_device_cache()


@contextmanager
def _same_noise(pipe: Any, start: Beginning) -> Iterator[Arguments]:
    """Rewinds the generators for the block, and yields any keywords that the call then needs."""
    with start.random_state.replayed() as has_global:
        if has_global or start.generators:
            yield {}
        else:
            yield {"generator": start.random_state.global_as_generator(internals.execution_device(pipe))}


@contextmanager
def _unseen_copy(pipe: Any) -> Iterator[Any]:
    own = PipelineCopy(pipe)
    own.show_progress(disable=True)
    try:
        yield own.pipe
    except BaseException:
        own.restore_models()
        raise
    finally:
        offload(pipe)
