"""The budget's arithmetic, with no pipeline."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfgcache.budget import History, Rule, computed_steps, policy, steps_between

levels = st.lists(st.integers(0, 50), min_size=4, max_size=40).map(lambda ints: sorted(n / 50 for n in ints)[::-1])


@given(levels, st.integers(3, 45))
def test_the_plan_has_the_asked_count_with_the_first_two_and_the_last(levels, count):
    steps = steps_between(levels)
    computed = computed_steps(steps, count)
    assert len(computed) == min(count, len(steps)) and {0, 1, len(steps) - 1} <= computed <= set(range(len(steps)))
    assert sum(step.size for step in steps) == pytest.approx(levels[0] - levels[-1])


def test_computed_steps_are_denser_at_the_start_and_follow_the_noise_schedule():
    even = np.linspace(1, 0, 41)
    plain, shifted = (sorted(computed_steps(steps_between(3**n * even / (1 + (3**n - 1) * even)), 13)) for n in (0, 1))
    assert sum(step < 10 for step in plain) > 2 * sum(20 <= step < 30 for step in plain)
    assert sum(shifted) > sum(plain)  # a shifted schedule already lingers at high noise


def test_a_second_order_solver_runs_the_first_of_each_pair():
    steps = steps_between([1.0, *np.linspace(0.95, 0.05, 19).repeat(2), 0.0])
    assert computed_steps(steps, 21) == {0, *range(1, 39, 2), 38}


def integrate(function, steps, computed):
    rule, history, total = Rule(""), History(), 0.0
    for index, step in enumerate(steps):
        if index in computed:
            values = [torch.tensor(function(step.noise_level), dtype=torch.float64)]
            given = rule.correct(history, step, values)
            history.record(step, values, rule.memory)
        else:
            given = rule.predict(history, step)
        total += step.size * given[0].item()
    return total


@given(levels.filter(lambda levels: all(a > b for a, b in itertools.pairwise(levels))), st.integers(3, 12))
def test_at_full_gain_a_linear_output_is_made_up_exactly(levels, count):
    steps = steps_between(levels)
    expected = sum(step.size * (3 * step.noise_level - 1) for step in steps)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "GAIN", 1.0)
        assert integrate(lambda level: 3 * level - 1, steps, computed_steps(steps, count)) == pytest.approx(expected)


def test_a_prediction_follows_the_slope_but_not_past_it():
    steps, rule, history = steps_between(np.linspace(1, 0, 41)), Rule(""), History()
    for index in (18, 20):
        history.record(steps[index], [torch.tensor(float(index))], rule.memory)
    assert 20.9 < rule.predict(history, steps[21])[0] < 21 and 21 < rule.predict(history, steps[30])[0] < 26


def test_a_last_step_of_size_zero_gets_a_finite_correction():
    steps = steps_between([*np.linspace(1, 0, 20), 0.0])
    assert np.isfinite(integrate(np.cos, steps, computed_steps(steps, 10)))
