"""Diffusers' guided pipelines, built small, give stock's result, and the report says how.

Modular pipelines, whose `__call__` names no arguments, are not swept. The harness has four.
"""

import gc
import importlib.util
import warnings

import diffusers
import pytest

import cfgcache
from tests.fixtures.harness import predictions, worst_error

from . import families, others, unets
from .assembly import assemble, expand
from .discovery import guided_pipelines
from .sensitivity import unheeded_inputs

pytestmark = pytest.mark.slow

RECIPES = unets.RECIPES | families.RECIPES | others.RECIPES
NEED_TORCHVISION = expand("OmniGen Cosmos{TextToWorld,VideoToWorld,2TextToImage,2VideoToWorld,2_5_PredictBase}")
# Of these, LongCat-Image and Kandinsky 6 are of supported families, and have cases in the fixtures.
NOT_SWEPT = {
    "audio stacks, whose encoders and projections have no tiny config here": "AceStep AudioLDM2 StableAudio{,3}",
    "they need a working vision-language processor": "DreamLite{,Mobile} JoyImageEditPlus LongCatImage{,Edit}",
    "their configs or inputs need a recipe of their own": "BriaFibo2 Cosmos2_5_Transfer Kandinsky6TI2VA SanaWM",
    "stock raises TypeError, passing encode_prompt a keyword that it lacks": "EasyAnimateControl",
}


@pytest.fixture(scope="module", autouse=True)
def _cheap_collections():
    """Building models sets off full collections, each of which would walk all that the imports made."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("name", RECIPES)
def test_pipeline_gives_stocks_predictions(name):
    if name in NEED_TORCHVISION and not importlib.util.find_spec("torchvision"):
        pytest.skip("the stock pipeline needs torchvision")
    outcome = RECIPES[name].outcome
    case = assemble(name, RECIPES[name])
    expected = predictions(case)
    with cfgcache.enable(case.pipe) as handle, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", cfgcache.FallbackWarning)
        got = predictions(case)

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
    if outcome.applied:
        assert not unheeded_inputs(case, expected[0]), "an error in these would go unseen"


@pytest.mark.skipif(not diffusers.__version__.startswith("0.43."), reason="the lists are those of diffusers 0.43")
def test_every_guided_pipeline_is_swept_or_listed():
    guided, unimportable = guided_pipelines()
    swept = {name.partition("-")[0] for name in RECIPES}
    listed = set(expand(" ".join(NOT_SWEPT.values())))
    assert not swept & listed
    assert (swept | listed) - unimportable == guided
