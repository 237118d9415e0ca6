"""What a printed report leads with."""

import re

import pytest

import cfgcache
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
        ("flux", 20, {}, "exact, 100% of stock's work", "budget=0.5)"),
        ("flux", 8, {}, "exact, 100% of stock's work", "budget=0.75)"),
        ("sana", 4, {}, r"exact, about \d\d% of stock's work", "beats a shorter run"),
        ("flux", 24, {"budget": 0.5}, "not exact, 50% of stock's work", "compare(pipe, prompts, budget=0.5)"),
    ],
)
def test_the_first_lines(name, steps, options, headline, advice):
    first, second, *_ = lines(name, steps, **options)
    assert re.fullmatch(rf"cfgcache +\d+\.\d\d s, {headline}", first)
    assert second.startswith("try next") and advice in second


@pytest.mark.parametrize("name", ["sana", "ltx", "wan", "ltx2"])
def test_the_estimate_of_work_is_near_the_count(name):
    case, call = build(name), {"num_inference_steps": 6, "output_type": "latent"}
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
