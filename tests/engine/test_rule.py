"""The default rule's arithmetic, with no pipeline."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cfgcache.budget import Loop, steps_between
from cfgcache.budget.curve import Curve
from cfgcache.budget.placement import computed_steps
from cfgcache.budget.rule import Rule
from cfgcache.budget.schedule import as_passes
from tests.fixtures.loops import VARIANCES, euler, gaussian_output

PREDICTIONS = (None, "epsilon", "v_prediction", "sample")
levels = st.lists(st.integers(0, 50), min_size=4, max_size=40).map(lambda ints: sorted(n / 50 for n in ints)[::-1])


def sample(loop, count, model=None):
    rule = Rule(loop, as_passes(computed_steps(loop, count), len(loop.steps)))
    return euler(loop, rule, model or gaussian_output(loop))


@settings(max_examples=60)
@given(levels, st.integers(2, 45), st.sampled_from(PREDICTIONS), st.booleans())
def test_on_any_schedule_a_steady_output_stays_as_it_is(levels, count, prediction, conditioned):
    """Levels repeat here, and steps have a size of 0."""
    loop = Loop(steps_between(levels), prediction, conditioned=conditioned)

    assert (sample(loop, count, lambda *_: VARIANCES).given - VARIANCES).abs().max() < 1e-6


@pytest.mark.parametrize("conditioned", [True, False])
@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_it_ends_far_nearer_to_stock_than_a_shorter_run(prediction, conditioned):
    def loop(length):
        return Loop(steps_between(np.linspace(0.98, 0, length + 1).tolist()), prediction, conditioned=conditioned)

    stock = sample(loop(40), 40).latents
    assert (sample(loop(40), 13).latents - stock).norm() < 0.2 * (sample(loop(13), 13).latents - stock).norm()


def test_weights_are_worked_out_once_and_a_loop_that_parts_from_them_gets_its_own():
    def outputs(loop, computed):
        rule = Rule(loop, "FF..F..F..F.")
        return euler(loop, rule, lambda _, step: VARIANCES**step.noise_level, forced=computed).given

    # Without a `prediction` and with a flow's, the arithmetic is the same, and nothing is shared.
    steps, planned = steps_between(np.linspace(0.97, 0, 13).tolist()), {0, 1, 4, 7, 10}
    first = outputs(Loop(steps), planned)
    with mock.patch.object(Curve, "advance", side_effect=AssertionError):
        assert torch.equal(outputs(Loop(steps), planned), first)
    assert torch.equal(outputs(Loop(steps), planned | {8}), outputs(Loop(steps, "flow_prediction"), planned | {8}))


def test_computed_outputs_are_untouched_until_a_step_is_predicted():
    loop = Loop(steps_between(np.linspace(1, 0, 9).tolist()))
    model = gaussian_output(loop)
    stock, ours = (euler(loop, Rule(loop, passes), model).given for passes in ("FFFFFFFF", "FFF.F.F."))
    assert torch.equal(ours[:3], stock[:3]) and not torch.equal(ours[3], stock[3])


@pytest.mark.parametrize("length", [20, 300])
def test_it_keeps_four_outputs_whatever_the_step_count(length):
    assert sample(Loop(steps_between(np.linspace(1, 0, length + 1).tolist())), length // 2).most_kept == 4
