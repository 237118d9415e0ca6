"""The default rule's arithmetic, with no pipeline."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cfgcache.budget import History, Loop, steps_between
from cfgcache.budget.curve import Curve, output_mix
from cfgcache.budget.placement import computed_steps
from cfgcache.budget.rule import Rule
from cfgcache.budget.schedule import as_passes

PREDICTIONS = (None, "epsilon", "v_prediction", "sample")
VARIANCES = torch.logspace(-2, 1, 16, dtype=torch.float64)
levels = st.lists(st.integers(0, 50), min_size=4, max_size=40).map(lambda ints: sorted(n / 50 for n in ints)[::-1])


def gaussian(latents, level):
    """The true velocity for data with these variances."""
    return (level - (1 - level) * VARIANCES) / ((1 - level) ** 2 * VARIANCES + level**2) * latents


def sample(loop, count, velocity=gaussian):
    """By Euler's method. Returns the last latents, the outputs that it was given, and the most that were kept."""
    passes = as_passes(computed_steps(loop, count), len(loop.steps))
    rule, history, latents, given, kept = Rule(loop, passes), History(), torch.ones_like(VARIANCES), [], 0
    for step, kind in zip(loop.steps, passes, strict=True):
        of_latents, of_velocity = output_mix(loop.prediction, step.noise_level)
        if kind == "F":
            values = [of_latents * latents + of_velocity * velocity(latents, step.noise_level)]
            given += rule.correct(history, step, values)
            history.record(step, values, rule.memory)
        else:
            given += rule.predict(history, step)
        latents = latents - step.size * (given[-1] - of_latents * latents) / of_velocity
        kept = max(kept, len(history.computed))
    return latents, torch.stack(given), kept


@settings(max_examples=60)
@given(levels, st.integers(2, 45), st.sampled_from(PREDICTIONS), st.booleans())
def test_on_any_schedule_a_steady_output_stays_as_it_is(levels, count, prediction, conditioned):
    """Levels repeat here, and steps have a size of 0."""
    loop = Loop(steps_between(levels), prediction, conditioned=conditioned)

    def steady(latents, level):
        of_latents, of_velocity = output_mix(prediction, level)
        return (VARIANCES - of_latents * latents) / of_velocity

    assert (sample(loop, count, steady)[1] - VARIANCES).abs().max() < 1e-6


@pytest.mark.parametrize("conditioned", [True, False])
@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_it_ends_far_nearer_to_stock_than_a_shorter_run(prediction, conditioned):
    def loop(length):
        return Loop(steps_between(np.linspace(0.98, 0, length + 1).tolist()), prediction, conditioned=conditioned)

    stock = sample(loop(40), 40)[0]
    assert (sample(loop(40), 13)[0] - stock).norm() < 0.2 * (sample(loop(13), 13)[0] - stock).norm()


def test_weights_are_worked_out_once_and_a_loop_that_parts_from_them_gets_its_own():
    def outputs(loop, computed):
        rule, history, given = Rule(loop, "FF..F..F..F."), History(), []
        for step in loop.steps:
            if step.place in computed:
                given += rule.correct(history, step, values := [VARIANCES**step.noise_level])
                history.record(step, values, rule.memory)
            else:
                given += rule.predict(history, step)
        return torch.stack(given)

    # Without a `prediction` and with a flow's, the arithmetic is the same, and nothing is shared.
    steps, planned = steps_between(np.linspace(0.97, 0, 13).tolist()), {0, 1, 4, 7, 10}
    first = outputs(Loop(steps), planned)
    with mock.patch.object(Curve, "advance", side_effect=AssertionError):
        assert torch.equal(outputs(Loop(steps), planned), first)
    assert torch.equal(outputs(Loop(steps), planned | {8}), outputs(Loop(steps, "flow_prediction"), planned | {8}))


def test_computed_outputs_are_untouched_until_a_step_is_predicted():
    loop = Loop(steps_between(np.linspace(1, 0, 9).tolist()))
    rule, history, values = Rule(loop, "FFF.F.F."), History(), [torch.ones(2)]
    for step in loop.steps[:3]:
        assert rule.correct(history, step, values) is values
        history.record(step, values, rule.memory)


@pytest.mark.parametrize("length", [20, 300])
def test_it_keeps_four_outputs_whatever_the_step_count(length):
    assert sample(Loop(steps_between(np.linspace(1, 0, length + 1).tolist())), length // 2)[2] == 4
