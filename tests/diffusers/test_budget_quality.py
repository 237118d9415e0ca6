"""On trained models a budget stays closer to stock than fewer steps do. The benchmarks have the full tables."""

from contextlib import nullcontext

import pytest

import cfgcache
from tests.fixtures.trained import SUBJECTS, psnr

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive


def gain(name, images, steps, scheduler=None, **options):
    """Over a shorter run of the budget's cost, in dB."""
    model = SUBJECTS[name]
    pipe = scheduler and model.using(scheduler)
    stock, fewer = (model.draw(images, count, pipe=pipe) for count in (steps, round(options["budget"] * steps)))
    ours, report = model.budgeted(images, steps, pipe, **options)
    assert report.spent <= options["budget"]
    return psnr(ours, stock) - psnr(fewer, stock)


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("fashion", "Euler"),
        ("demo", "UniPC"),
        ("epsilon", "PNDM"),
        ("v_prediction", "DPM++ SDE"),
        pytest.param("demo", "Euler", marks=exhaustive),
        pytest.param("demo", "DPM++ SDE", marks=exhaustive),
        pytest.param("epsilon", "DDIM", marks=exhaustive),
        pytest.param("epsilon", "Heun", marks=exhaustive),
        pytest.param("epsilon", "Euler ancestral", marks=exhaustive),
    ],
)
def test_half_the_passes_beat_half_the_steps(name, scheduler):
    noisy = "SDE" in scheduler or "ancestral" in scheduler
    with pytest.warns(cfgcache.FallbackWarning, match="adds noise") if noisy else nullcontext():
        assert gain(name, 2 if name == "demo" else 6, 40, scheduler, budget=0.5) > 7


@pytest.mark.parametrize("name", ["fashion_8_steps", "demo"])
def test_six_of_eight_steps_beat_a_run_of_six(name):
    assert gain(name, 8, 8, budget=0.75) > 3


def test_the_default_is_the_better_rule_and_both_beat_fewer_steps():
    assert gain("epsilon", 2, 40, budget=0.75) > gain("epsilon", 2, 40, budget=0.75, predict="guidance") > 0
