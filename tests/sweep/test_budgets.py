"""Each swept pipeline takes a budget, or its report says why not."""

import pytest

from .budgets import IN_PART, REFUSED, STEPS, under_budget
from .catalogue import MODULAR, ORDINARY, classes, lacking

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [*MODULAR, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ORDINARY)])
def test_pipeline_takes_a_budget_or_says_why_not(name):
    if reason := lacking(name):
        pytest.skip(reason)
    arrays, report = under_budget(name)
    assert arrays and all(array.isfinite().all() for array in arrays)
    assert (report.passes_predicted == 0) == report.exact == (report.spent == 1) == (name in REFUSED)
    if reason := (REFUSED | IN_PART).get(name):
        assert any(reason in fallback for fallback in report.fallbacks)
    else:
        assert report.spent <= (STEPS / 2 + 2) / STEPS  # with one restart


@pytest.mark.parametrize(("recipes", "taken", "swept"), [(ORDINARY, 204, 212), (MODULAR, 42, 46)])
def test_the_counts_that_the_docs_quote(recipes, taken, swept):
    assert (len(classes(recipes) - REFUSED.keys()), len(classes(recipes))) == (taken, swept)
