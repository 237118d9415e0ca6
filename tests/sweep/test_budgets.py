"""Each swept pipeline takes a budget, or its report says why not."""

import re
from pathlib import Path

import pytest

from .assembly import expand
from .budgets import IN_PART, REFUSED, STEPS, under_budget
from .catalogue import MODULAR, NOT_SWEPT, ORDINARY, classes, lacking

ROOT = Path(__file__).parents[2]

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


def test_the_counts_that_the_docs_quote():
    """Each "N of the M" in a paragraph that names the sweep must be one of the catalogue's counts."""
    ordinary = classes(ORDINARY)
    modular = classes(MODULAR)
    guided = ordinary | set(expand(" ".join(NOT_SWEPT.values())))
    counts = {(len(swept - REFUSED.keys()), len(swept)) for swept in (ordinary, modular)}
    counts.add((len(ordinary), len(guided)))

    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    paragraphs = [each for page in pages for each in page.read_text().split("\n\n") if re.search(r"tests.sweep", each)]
    quoted = re.findall(r"(\d+)\s+of\s+(?:the\s+|diffusers'\s+)?(\d+)", " ".join(paragraphs))
    assert quoted, "the docs no longer quote the sweep's counts"
    assert {(int(part), int(whole)) for part, whole in quoted} <= counts
