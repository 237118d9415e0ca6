"""What a printed report leads with."""

import re

import pytest

import cfgcache
from tests.fixtures import internals
from tests.fixtures.counting import count_flops
from tests.fixtures.harness import build

pytestmark = pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")


def lines(name, steps, **options):
    case = build(name, num_layers=1)
    with cfgcache.enable(case.pipe, **options) as handle:
        assert "no call has ended yet" in str(handle.report())
        case(num_inference_steps=steps, output_type="latent")
    return str(handle.report()).splitlines()


@pytest.mark.parametrize(
    ("name", "steps", "options", "headline", "advice"),
    [
        ("flux", 20, {}, "100% of stock's work", "budget=0.5)"),
        ("flux", 8, {}, "100% of stock's work", "budget=0.75)"),
        ("sana", 4, {}, r"about \d\d% of stock's work.*", "beats a shorter run"),
        (
            "flux",
            24,
            {"budget": 0.5},
            r"50% of stock's work \(stock does 2.0x as much\)",
            "(pipe, prompts, budget=0.5)",
        ),
    ],
)
def test_the_first_lines(name, steps, options, headline, advice):
    speed, result, next_step, *rest = lines(name, steps, **options)
    assert re.fullmatch(rf"cfgcache +\d+\.\d\d s, with {headline}", speed)
    assert re.match("result +not the same" if options else "result +the same as stock's", result)
    assert next_step.startswith("try next") and advice in next_step
    assert not re.search("sdpa|bytes|K/V", "".join(rest))


@pytest.mark.parametrize("options", [{}, {"budget": 0.5}, {"psnr": 30}])
def test_an_interrupted_call_is_cancelled_and_the_next_is_not(options):
    def interrupt(pipe, step, *_):
        if step == 2:
            internals.interrupt(pipe)
        return {}

    case = build("flux", num_layers=1)
    with cfgcache.enable(case.pipe, **options) as handle:
        case(num_inference_steps=12, callback_on_step_end=interrupt)
        cancelled = handle.report()
        case(num_inference_steps=2)
    assert cancelled.to_dict()["cancelled"] is True and cancelled.error is None and not handle.report().cancelled
    assert re.match(r"cfgcache +cancelled after .*\nresult +unfinished", str(cancelled))


def test_a_target_is_missed_only_where_the_budget_holds_it_back():
    case = build("flux", num_layers=1)

    def report(**options):
        with handle.options(**options):
            case(num_inference_steps=12, output_type="latent")
            return handle.report()

    with cfgcache.enable(case.pipe) as handle:
        audited = report(psnr=140, budget=0.5)
        held_back = report(psnr=140, budget=0.5)
        report(psnr=5, budget=0.5)  # its second audit is due
        others = [audited, report(psnr=140), report(psnr=5, budget=0.5), report(budget=0.5)]
    assert held_back.to_dict()["missed_target"] is True and "not expected to reach 140 dB" in str(held_back)
    assert [(each.missed_target, each.exact) for each in others] == [(False, True)] * 2 + [(False, False)] * 2


@pytest.mark.parametrize("name", ["sana", "ltx", "wan", "ltx2"])
def test_the_estimate_of_work_is_near_the_count(name):
    case = build(name)
    call = {"num_inference_steps": 6, "output_type": "latent"}
    stock = count_flops(lambda: case(**call))
    with cfgcache.enable(case.pipe) as handle:
        ours = count_flops(lambda: case(**call))
    assert handle.report().work < 1 and handle.report().work == pytest.approx(ours / stock, abs=0.15)


def test_a_call_that_fails_reports_the_work_that_it_did():
    def fail(pipe, step, *_):
        return 1 / (step - 11) and {}

    case = build("flux", num_layers=1)
    with cfgcache.enable(case.pipe, budget=0.5) as handle, pytest.raises(ZeroDivisionError):
        case(num_inference_steps=20, callback_on_step_end=fail)
    assert handle.report().work == handle.report().spent < 0.8
