"""Whose options a call gets, and whose report a caller reads."""

import asyncio

import pytest

import cfgcache
from tests.fixtures.harness import build

STEPS = {"num_inference_steps": 20, "output_type": "latent"}


@pytest.fixture
def served():
    case = build("sana", num_layers=1)
    with cfgcache.enable(case.pipe, strict=True) as handle:
        yield case, handle


@pytest.mark.parametrize("in_thread", [False, True])
def test_overlapping_coroutines_keep_their_own_budgets_and_reports(served, in_thread):
    case, handle = served

    async def request(budget, lock):
        with handle.options(budget=budget):
            await asyncio.sleep(0)  # the others enter their blocks
            async with lock:  # as in stock, calls cannot share a scheduler
                await asyncio.to_thread(case, **STEPS) if in_thread else case(**STEPS)
            async with lock:  # and finish their calls
                return handle.report().spent

    async def serve():
        lock = asyncio.Lock()
        return await asyncio.gather(*(request(budget, lock) for budget in (0.5, 1.0, 0.75)))

    assert asyncio.run(serve()) == [0.5, 1.0, 0.75]
    case(**STEPS)
    assert handle.report().exact


def test_blocks_that_end_out_of_order_leave_nothing_on(served):
    case, handle = served
    first, second = handle.options(budget=0.5), handle.options(kv_bits=8)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    case(**STEPS)
    assert handle.report().spent == 1 and not handle.report().exact
    second.__exit__(None, None, None)
    case(**STEPS)
    assert handle.report().exact


def test_a_blocks_report_is_its_own_call_and_outlasts_it(served):
    case, handle = served
    case(**STEPS)
    with handle.options(budget=0.5):
        assert handle.report().passes == 0
        case(**STEPS)
    assert handle.report().spent == 0.5


def test_one_handles_options_do_not_reach_another(served):
    (case, handle), other = served, build("sana", num_layers=1)
    with cfgcache.enable(other.pipe) as own, handle.options(budget=0.5):
        case(**STEPS), other(**STEPS)
        assert (handle.report().spent, own.report().spent) == (0.5, 1)


def test_a_generator_that_is_closed_elsewhere_leaves_nothing_on(served):
    case, handle = served

    def stream():
        with handle.options(budget=0.5):
            yield

    next(opened := stream())
    asyncio.run(asyncio.to_thread(opened.close))
    case(**STEPS)
    assert handle.report().exact


def test_a_task_does_not_overwrite_its_parents_report(served):
    case, handle = served
    case(**STEPS)
    asyncio.run(asyncio.to_thread(case, num_inference_steps=2))
    assert handle.report().passes == 20
