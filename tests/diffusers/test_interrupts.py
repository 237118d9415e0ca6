"""Ctrl-C can land on any line, those of a clean-up included, and must leave the pipeline stock."""

import contextlib
import itertools
import linecache
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

import cfgcache
from cfgcache import patching, undo
from cfgcache.integrations.common import offload as offloading
from cfgcache.integrations.diffusers.passes import current
from cfgcache.integrations.diffusers.scope import interception
from tests.fixtures import internals
from tests.fixtures.harness import build, predictions, worst_error
from tests.fixtures.weights import offload

CLEAN_UP = {str(Path(module.__file__)) for module in (contextlib, patching, undo, offloading, interception)}
CALL = {"num_inference_steps": 2, "output_type": "latent"}


def state_of(case):
    holders = [type(case.pipe.scheduler), case.pipe.vae, *case.denoiser.modules()]
    names = "step", "decode", "forward", "processor", internals.CALL_IMPL
    hooks = offloading.sequential_offload_hooks(case.denoiser.modules())
    patches = [[vars(holder).get(name) for name in names] for holder in holders]
    return patches, [sorted(vars(hook)) for hook in hooks], current.plan.value, current.modulation.value


def lines_run(case, interrupt_at=None):
    """The places in the clean-up code that a call passes, up to the one at which it is interrupted."""
    seen = []

    def trace(frame, event, _):
        if frame.f_code.co_filename not in CLEAN_UP:
            return None
        # Python delivers no signal between a block and the release of its lock, though it traces a line there.
        if event == "line" and "with _lock" not in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
            seen.append((frame.f_code, frame.f_lineno))
            if len(seen) - 1 == interrupt_at:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        case(**CALL)
    finally:
        sys.settrace(None)
    return seen


@pytest.mark.parametrize(("name", "way"), [("sana", None), pytest.param("flux", "sequential", marks=pytest.mark.slow)])
def test_an_interrupt_on_any_line_of_the_clean_up(name, way):
    case = build(name, num_layers=1)
    case = offload(case, way) if way else case
    expected, before = predictions(case, **CALL), state_of(case)
    with cfgcache.enable(case.pipe, strict=True) as handle:
        case(**CALL)
        last_visits = {line: count for count, line in enumerate(lines_run(case))}
        tracebacks = []  # as a notebook holds them, so that no generator is closed by the collector
        for count in last_visits.values():
            with pytest.raises(KeyboardInterrupt) as caught:
                lines_run(case, interrupt_at=count)
            tracebacks.append(caught)
            assert state_of(case) == before and interception.current_run() is None, caught.traceback[-2]
        assert len(tracebacks) > 80
        thread = threading.Thread(target=lambda: case(**CALL), daemon=True)
        thread.start()
        thread.join(60)
        assert not thread.is_alive(), "a lock was left held"
        assert worst_error(predictions(case, **CALL), expected) < 1e-4 and handle.report().applied


def test_disable_finishes_a_clean_up_that_was_interrupted_again_and_again():
    case = build("sana", num_layers=1)
    before, handle = state_of(case), cfgcache.enable(case.pipe)
    interrupts = itertools.repeat(KeyboardInterrupt)
    with mock.patch.object(patching.Patch, "remove", side_effect=interrupts), pytest.raises(KeyboardInterrupt):
        case(**CALL)
    assert state_of(case) != before
    handle.disable()
    assert state_of(case) == before
