"""The plan of computed steps against a search of every plan."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfgcache.budget import computed_steps, steps_between


@given(st.lists(st.integers(0, 1000), min_size=6, max_size=13, unique=True), st.integers(3, 8))
def test_no_other_plan_leaves_less_to_predict(ints, count):
    steps = steps_between(sorted((n / 1000 for n in ints), reverse=True))
    count, last = min(count, len(steps)), len(steps) - 1
    progress = [step.progress for step in steps]
    weights = np.gradient(progress)

    def cost(plan):
        return sum((progress[j] - progress[i]) ** 2 * weights[j] for i, k in pairwise(plan) for j in range(i, k))

    best = min(cost((0, 1, *middle, last)) for middle in combinations(range(2, last), count - 3))
    assert cost(sorted(computed_steps(steps, count))) == pytest.approx(best)


def test_a_thousand_steps_are_planned_once():
    plan = computed_steps(steps_between(np.linspace(1, 0, 1001).tolist()), 500)
    assert len(plan) == 500 and computed_steps(steps_between(np.linspace(1, 0, 1001).tolist()), 500) is plan
