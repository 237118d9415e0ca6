"""Where the default rule's computed steps go."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfgcache.budget import Loop, steps_between
from cfgcache.budget.placement import computed_steps, gap_costs


def loop_of(levels, **facts):
    return Loop(steps_between(list(levels)), **facts)


@given(st.lists(st.integers(0, 1000), min_size=6, max_size=13, unique=True), st.integers(2, 8), st.booleans())
def test_no_other_plan_leaves_less_to_predict(ints, count, conditioned):
    loop = loop_of(sorted((n / 1000 for n in ints), reverse=True), conditioned=conditioned)
    length, costs = len(loop.steps), gap_costs(loop)

    def cost(plan):
        return sum(costs[gap] for gap in pairwise([*plan, length]))

    best = min(cost((0, *rest)) for rest in combinations(range(1, length), min(count, length) - 1))
    assert cost(sorted(computed_steps(loop, count))) == pytest.approx(best)


@given(st.lists(st.integers(0, 50), min_size=4, max_size=40), st.integers(2, 45), st.booleans())
def test_the_plan_has_the_asked_count_and_the_first_step(ints, count, noisy):
    loop = loop_of(levels := sorted((n / 50 for n in ints), reverse=True), noisy=noisy)
    computed, length = computed_steps(loop, count), len(loop.steps)
    assert len(computed) == min(count, length) and {0} <= computed <= set(range(length))
    assert sum(step.size for step in loop.steps) == pytest.approx(levels[0] - levels[-1])


def test_computed_steps_are_denser_at_the_start_and_follow_the_noise_schedule():
    even = np.linspace(1, 0, 41)
    plain, shifted = (sorted(computed_steps(loop_of(3**n * even / (1 + (3**n - 1) * even)), 13)) for n in (0, 1))
    assert sum(step < 10 for step in plain) > 2 * sum(20 <= step < 30 for step in plain)
    assert sum(shifted) > sum(plain)  # a shifted schedule already lingers at high noise


def test_a_second_order_solver_runs_one_of_each_pair():
    loop = loop_of([1.0, *np.linspace(0.95, 0.05, 19).repeat(2), 0.0])
    assert computed_steps(loop, 20) == {0, *range(1, 39, 2)}


def test_a_short_run_skips_a_last_step_only_if_it_is_tiny():
    assert computed_steps(loop_of([1, 0.667, 0.334, 0.001, 0]), 3) == {0, 1, 2}
    assert 3 in computed_steps(loop_of([1, 0.857, 0.667, 0.4, 0]), 3)


def test_a_thousand_steps_are_planned_once():
    plan = computed_steps(loop_of(np.linspace(1, 0, 1001)), 500)
    assert len(plan) == 500 and computed_steps(loop_of(np.linspace(1, 0, 1001)), 500) is plan
