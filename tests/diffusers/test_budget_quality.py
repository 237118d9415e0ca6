"""On trained models a budget stays closer to stock than fewer steps do. The benchmark has the full tables."""

from contextlib import nullcontext

import pytest

import cfgcache
from tests.fixtures.trained import Trained, psnr

pytestmark = pytest.mark.slow


def closeness(model, stock, **options):
    with cfgcache.enable(model.pipe, **options) as handle:
        images = model.draw(40)
    assert handle.report().spent <= options["budget"]
    return psnr(images, stock)


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("flow", "Euler"),
        pytest.param("flow", "UniPC", marks=pytest.mark.exhaustive),
        ("flow", "DPM++ SDE"),
        ("epsilon", "DDIM"),
        pytest.param("epsilon", "Heun", marks=pytest.mark.exhaustive),
        pytest.param("epsilon", "Euler ancestral", marks=pytest.mark.exhaustive),
        pytest.param("v_prediction", "PNDM", marks=pytest.mark.exhaustive),
        ("v_prediction", "DPM++ SDE"),
    ],
)
def test_half_the_passes_beat_half_the_steps(name, scheduler):
    model, noisy = Trained(name, 2 if name == "flow" else 6), "SDE" in scheduler or "ancestral" in scheduler
    with model.using(scheduler):
        stock = model.draw(40)
        with pytest.warns(cfgcache.FallbackWarning, match="adds noise") if noisy else nullcontext():
            assert closeness(model, stock, budget=0.5) > psnr(model.draw(20), stock) + 7


def test_the_default_is_the_better_rule_and_both_beat_fewer_steps():
    model = Trained("epsilon", 2)
    stock = model.draw(40)
    guidance = closeness(model, stock, budget=0.75, predict="guidance")
    assert closeness(model, stock, budget=0.75) > guidance > psnr(model.draw(30), stock)
