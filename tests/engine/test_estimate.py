"""The gauge and the target, on lists of tensors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfgcache.budget import Loop, steps_between
from cfgcache.budget.gauge import Gauge
from cfgcache.budget.placement import computed_steps
from cfgcache.budget.psnr import MAX_PSNR
from cfgcache.budget.schedule import as_passes
from cfgcache.budget.target import Target

STEPS = steps_between(np.linspace(0.98, 0, 31).tolist())
FLOW = Loop(STEPS, "flow_prediction")


def velocity(step, speeds=(1.0,)):
    """A sample for each speed."""
    return torch.tensor(speeds)[:, None] * torch.sin(6 * step.noise_level + torch.arange(64.0))


def reading(passes, loop=FLOW, speeds=(1.0,), restart=None, dtype=torch.float32):
    gauge = Gauge(loop, len(speeds), -6, dtype)
    for step, kind in zip(loop.steps, passes, strict=True):
        output = velocity(step, speeds) + 50 * (restart is not None and step.place >= restart)
        gauge.observe(step.place, kind == "F", step.place == restart, torch.zeros_like(output), output)
    return gauge.read()


def placed(count):
    return as_passes(computed_steps(FLOW, count), len(STEPS))


def steered(aim, speeds=(1.0,), most=99, dtype=torch.float32):
    gauge, target = Gauge(FLOW, len(speeds), -6, dtype), Target(FLOW, aim, most)
    for step in STEPS:
        is_computed, output = target.passes[step.place] == "F", velocity(step, speeds)
        gauge.observe(step.place, is_computed, False, output, output)
        if is_computed:
            target.steer(step.place, lambda: [gauge.read()])
    return target.passes, gauge.read().psnr()


def test_ten_times_the_misses_cost_20_db_and_no_sample_affects_another():
    slow, fast = reading(placed(30)[:-3] + ".FF", speeds=(1.0, 10.0)).psnr()
    assert slow - fast == pytest.approx(20, abs=1e-3)
    assert reading(placed(10), speeds=(1.0, 10.0)).psnr()[0] == pytest.approx(reading(placed(10)).psnr()[0])


def test_more_computed_steps_are_estimated_closer_and_all_of_them_identical():
    estimates = [reading(placed(count)).psnr()[0] for count in (6, 10, 15, 22, 30)]
    assert estimates == sorted(set(estimates)) and estimates[-1] == MAX_PSNR


def test_a_restart_is_no_miss_but_leaves_its_gap_unmended():
    passes = "FFF." + "F" * 6 + "F..." + "F" * 16
    assert 1 < (reading(passes).psnr() - reading(passes, restart=14).psnr())[0] < 15


@pytest.mark.parametrize(
    ("prediction", "exploding"), [("epsilon", False), ("epsilon", True), ("v_prediction", False), ("sample", True)]
)
def test_every_form_of_one_path_reads_alike(prediction, exploding):
    gauge, noise = Gauge(Loop(STEPS, prediction, exploding=exploding), 1, -6, torch.float32), torch.randn(1, 64)
    for step, kind in zip(STEPS, placed(10), strict=True):
        level, clean = step.noise_level, noise - velocity(step)
        norm = float(np.hypot(level, 1 - level))
        latents = ((1 - level) * clean + level * noise) / (1 - level if exploding else norm)
        outputs = {"epsilon": noise, "sample": clean, "v_prediction": ((1 - level) * noise - level * clean) / norm}
        gauge.observe(step.place, kind == "F", False, latents, outputs[prediction])
    assert gauge.read().psnr() == pytest.approx(reading(placed(10)).psnr(), abs=0.01)


def test_a_sample_that_is_not_finite_is_estimated_at_0_and_computes_every_later_step():
    assert reading(placed(10), speeds=(1.0, float("nan"))).psnr()[1] == 0
    assert steered(30, (1.0, float("nan")))[0].lstrip("F").lstrip(".").count(".") == 0


@given(st.floats(35, 80), st.floats(0.2, 3))
def test_the_estimate_ends_near_the_aim_or_above(aim, speed):
    passes, estimates = steered(aim, (speed,))
    assert estimates[0] > aim - 3 and passes.count("F") >= 6


def test_a_higher_aim_and_a_harder_batch_mate_cost_more():
    counts = [steered(*case)[0].count("F") for case in ((45,), (60,), (60, (1.0, 8.0)))]
    assert counts == sorted(set(counts)) and steered(60, (8.0,))[0] == steered(60, (1.0, 8.0))[0]


def test_under_a_ceiling_that_binds_it_is_the_budget():
    assert steered(100, most=9)[0] == placed(10)


def test_an_aim_above_the_rounding_computes_every_step():
    assert "." in steered(60)[0] and "." not in steered(60, dtype=torch.bfloat16)[0]
