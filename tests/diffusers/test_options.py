"""Whose options a call gets, and whose report a caller reads."""

import asyncio
import gc

import pytest
import torch

import cfgcache
from tests.fixtures.harness import build
from tests.fixtures.profiles import calibrated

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


@pytest.fixture(scope="module")
def profile():
    return calibrated(build("sana", num_layers=1), runs=8)


def asked(handle, **changes):
    """The budget, the target and whether there is a profile, for a call under these options."""
    with handle.options(**changes), handle.run():
        pass
    report = handle.report()
    return report.budget, report.target_psnr, report.profile is not None


@pytest.mark.parametrize("lossy", [("psnr",), ("profile",), ("psnr", "profile"), ("psnr", "budget")])
def test_a_budget_of_one_is_exact_for_one_request(lossy, profile):
    case, values = build("sana", num_layers=1), {"psnr": 30, "profile": profile, "budget": 0.5}
    with cfgcache.enable(case.pipe):
        expected = case(**STEPS)
    with cfgcache.enable(case.pipe, **{name: values[name] for name in lossy}) as handle, handle.options(budget=1):
        assert torch.equal(case(**STEPS), expected) and handle.report().exact


@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")  # the blocks hold no loop
@pytest.mark.parametrize(
    ("enabled", "changes", "expected"),
    [
        ({"psnr": 30, "budget": 1}, {}, (1, 30)),
        ({"psnr": 40, "budget": 0.5}, {"psnr": 30, "budget": 1}, (1, 30)),
        ({"psnr": 30}, {"budget": 0.5}, (0.5, 30)),
        ({"psnr": 30}, {"budget": 1}, (1, None)),
        ({"budget": None}, {}, (1, None)),
        ({"budget": 0.5}, {"budget": None}, (1, None)),
        ({"psnr": 30, "budget": 0.5}, {"budget": None}, (1, 30)),
    ],
)
def test_how_a_budget_and_a_target_combine(enabled, changes, expected):
    case = build("sana", num_layers=1)
    with cfgcache.enable(case.pipe, **enabled) as handle:
        assert asked(handle, **changes) == (*expected, False)


@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
def test_no_budget_leaves_a_profile_in_place(profile):
    case = build("sana", num_layers=1)
    with cfgcache.enable(case.pipe, profile=profile, budget=None) as handle:
        assert asked(handle) == asked(handle, budget=None) == (profile.budget, None, True)


@pytest.mark.parametrize("budget", [None, [None]])
def test_compare_takes_no_budget(budget):
    case = build("sana", num_layers=1)
    result = cfgcache.compare(case.pipe, case.inputs, budget=budget, psnr=budget, profile=budget, rounds=1)
    assert not result.to_dict()["budgets"]


@pytest.mark.parametrize("bad", [{"psnr": 10**400}, {"budget": 10**400}, {"page_size": 10**400}, {"profile": ""}])
def test_a_bad_keyword_is_refused_at_once_and_by_name(served, bad):
    (case, handle), cause = served, f"{next(iter(bad))}.* must"
    with pytest.raises(ValueError, match=cause) as caught:
        cfgcache.enable(case.pipe, **bad)
    with pytest.raises(ValueError, match=cause), handle.options(**bad):
        pass
    assert len(str(caught.value)) < 200


def test_a_handle_says_that_its_pipeline_is_gone(profile):
    handle, added = cfgcache.enable(build("sana").pipe), build("sana")
    gc.collect()
    cause = "SanaPipeline has been freed"
    with pytest.raises(RuntimeError, match=cause), handle.run():
        pass
    with pytest.raises(RuntimeError, match=cause):
        handle.add(added.pipe)
    with pytest.raises(RuntimeError, match=cause), handle.options(profile=profile):
        pass
