"""A loop whose first step runs in a wider dtype than the rest is still one loop."""

from dataclasses import replace

import pytest
import torch

import cfgcache
from tests.fixtures.harness import build, predictions, worst_error
from tests.fixtures.offloaded_pipelines import OFFLOADED
from tests.fixtures.probes import budgeted
from tests.fixtures.profiles import CALL, calibrated


def hunyuan_video():
    return OFFLOADED["hunyuan-video-1"]().to("cpu", torch.bfloat16)


def test_a_timestep_that_changes_its_dtype_costs_no_restart():
    case = hunyuan_video()
    report = budgeted(case)[1]
    assert not report.restarts and report.spent == 0.5
    expected = predictions(case, num_inference_steps=4)
    with cfgcache.enable(case.pipe, tables=True, pack=True, strict=True) as handle:
        assert worst_error(predictions(case, num_inference_steps=4), expected) < 2e-2
    assert "timestep layers run ahead" in handle.report().applied


def test_nor_do_latents_that_autocast_narrows():
    case = build("flux", num_layers=1)
    with torch.autocast("cpu", torch.bfloat16):
        report = budgeted(case, output_type="latent")[1]
    assert not report.restarts and report.spent == 0.5


@pytest.mark.slow
def test_a_profile_that_was_fitted_with_that_restart_keeps_it():
    case = hunyuan_video()
    (entry,) = calibrated(case).entries
    stored = cfgcache.Profile((replace(entry, passes="FFF.F.FF", restarts=(1,), weights=(), misses=()),))
    with cfgcache.enable(case.pipe, profile=stored, strict=True) as handle:
        case(**CALL)
    assert handle.report().steps == "FFF.F.FF" and handle.report().restarts == {1: "timestep changed"}
