"""Diffusers' guided pipelines and its modular ones, built small, give stock's result, and the report says how."""

import warnings

import diffusers
import pytest

import cfgcache
from tests.fixtures.harness import predictions, worst_error

from .assembly import expand
from .catalogue import MODULAR, NOT_SWEPT, ORDINARY, RECIPES, build, classes, lacking
from .discovery import guided_pipelines, modular_pipelines
from .sensitivity import unheeded_inputs

pytestmark = pytest.mark.slow

THIS_RELEASE = pytest.mark.skipif(
    not diffusers.__version__.startswith("0.43."), reason="the lists are those of diffusers 0.43"
)


def _latents(case):
    """Echo has no scheduler to watch."""
    return list(case(output=["latents", "audio_latents"]).values())


@pytest.mark.parametrize("name", RECIPES)
def test_pipeline_gives_stocks_predictions(name):
    if reason := lacking(name):
        pytest.skip(reason)
    outcome = RECIPES[name].outcome
    case = build(name)
    watch = predictions if hasattr(case.pipe, "scheduler") else _latents
    expected = watch(case)
    with cfgcache.enable(case.pipe) as handle, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", cfgcache.FallbackWarning)
        got = watch(case)

    # LTX-2 HDR steps its unused audio with zeros, which have no relative error.
    pairs = [(a, b) for a, b in zip(got, expected, strict=True) if a.any() or b.any()]
    assert len(pairs) > 1
    assert worst_error(*zip(*pairs, strict=True)) < 1e-4

    report = handle.report()
    assert set(report.applied) == outcome.applied
    assert bool(report.fallbacks) == bool(outcome.reason)
    assert all(outcome.reason in reason for reason in report.fallbacks)
    warned = any(warning.category is cfgcache.FallbackWarning for warning in caught)
    assert warned == bool(outcome.reason and not outcome.applied)
    assert any("nothing exact" in note for note in report.notes) == (not (outcome.applied or report.fallbacks))
    if outcome.applied or (name in MODULAR and watch is predictions):
        assert not unheeded_inputs(case, expected[0]), "an error in these would go unseen"


@THIS_RELEASE
def test_every_guided_pipeline_is_swept_or_listed():
    guided, unimportable = guided_pipelines()
    swept = classes(ORDINARY)
    listed = set(expand(" ".join(NOT_SWEPT.values())))
    assert not swept & listed
    assert (swept | listed) - unimportable == guided


@THIS_RELEASE
def test_every_modular_pipeline_is_swept():
    assert classes(MODULAR) == modular_pipelines()
