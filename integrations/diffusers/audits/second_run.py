"""An audit's other half: the call again, under a budget, where the user does not see it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from diffusers.utils.torch_utils import empty_device_cache

from cfgcache.context import Context
from cfgcache.report import first_line

from ...common.fallback import is_out_of_memory
from ...common.randomness import RandomState
from ..callbacks import callbacks_in
from ..pipeline_copy import PipelineCopy, offload
from ..repetition import Beginning
from ..results import psnr_by_sample, read_result
from .target import Target


def audit(
    pipe: Any, context: Context, target: Target, beginning: Beginning, result: Any, call: Callable[..., Any]
) -> None:
    """`result` is the first run's, which was stock's. `call` is `pipeline.call`. No error but Ctrl-C gets out."""
    options = replace(context.options, psnr=None, profile=None, budget=target.audited_share, strict=False)
    trial = Context.begin(context.report.target, options, None)
    keywords = {name: x for name, x in beginning.keywords.items() if name not in callbacks_in(beginning.keywords)}
    ending = RandomState(beginning.generators, start_devices=False)
    try:
        beginning.random_state.restore()
        ours = _unseen(pipe, lambda own: call(type(own), own, trial, beginning.args, keywords))
        outputs = (read_result(each, pipe, target.arguments) for each in (ours, result))
        target.record(psnr_by_sample(*outputs), trial.report)
    except Exception as error:
        cause = "ran out of memory" if is_out_of_memory(error) else f"failed with {first_line(error)}"
        target.lose_audit(f"its second run {cause}")
    finally:
        ending.restore()
        if trial.report.passes:
            share = (trial.report.passes + trial.report.passes_predicted) / context.report.passes
            context.report.spent += trial.report.spent * min(share, 1)
            context.report.work += trial.report.work * min(share, 1)
    if not context.report.measured_psnr:
        empty_device_cache()


def _unseen(pipe: Any, call: Callable[[Any], Any]) -> Any:
    own = PipelineCopy(pipe)
    own.show_progress(disable=True)
    try:
        return call(own.pipe)
    except BaseException:
        own.restore_models()
        raise
    finally:
        offload(pipe)
