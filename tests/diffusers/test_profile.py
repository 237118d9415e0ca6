"""A profile in use: which calls it serves, and what happens to the others."""

import json
import math
from functools import partial
from pathlib import Path

import diffusers
import pytest
import torch

import cfgcache
from cfgcache.budget import constants, storage
from cfgcache.integrations.diffusers import demo
from tests.fixtures import internals, language
from tests.fixtures import joint_pipelines as joint
from tests.fixtures.harness import build, predictions, worst_error
from tests.fixtures.probes import at_step
from tests.fixtures.profiles import CALL, calibrated, output
from tests.fixtures.setups import scaled_lora
from tests.fixtures.trained import FLOW, SDE

LONG = 14  # so that the default rule predicts too


@pytest.fixture(scope="module")
def profile():
    fitted = calibrated(build("sana"), num_inference_steps=LONG, budget=0.75)
    assert fitted.entries[0].weights
    return fitted


@pytest.mark.parametrize(
    ("file", "passes", "promised", "got"),
    [
        ("version1.json", "FFFFF.F.", 47.42, 49.06),
        ("version1_per_branch.json", "FFFFFcFcF.c.", 45.77, 42.42),
        ("version2.json", "FFFFF.F.", 49.47, 50.25),
        ("version3.json", "FFFFF.F.", 44.23, 48.4),
    ],
)
def test_a_released_file_still_gives_its_quality(file, passes, promised, got):
    pipe, call = demo.load(), demo.SETTINGS | {"prompt": "a red boat at dusk", "num_inference_steps": len(passes)}
    stock = pipe(**call, generator=torch.Generator().manual_seed(77), output_type="pt")[0]
    with cfgcache.enable(pipe, profile=Path(__file__).parents[1] / "fixtures" / file, strict=True) as handle:
        ours = pipe(**call, generator=torch.Generator().manual_seed(77), output_type="pt")[0]
    report = handle.report()
    assert (report.spent, report.steps, report.profile, report.expected_psnr) == (0.75, passes, file, promised)
    assert -10 * math.log10((ours - stock).square().mean()) == pytest.approx(got, abs=0.1)
    assert f"{file}, expected PSNR {promised:.1f} dB" in str(report)


@pytest.mark.parametrize(
    ("file", "solver", "got"),
    [
        ("version3_unipc.json", partial(diffusers.UniPCMultistepScheduler, **FLOW), 33.759),
        ("version3_sde.json", partial(diffusers.DPMSolverMultistepScheduler, **FLOW, **SDE), 24.515),
        ("version4_sde.json", partial(diffusers.DPMSolverMultistepScheduler, **FLOW, **SDE), 29.041),
    ],
)
def test_a_released_file_for_another_sampler_gives_the_image_that_it_gave(file, solver, got):
    pipe = demo.load()
    pipe.scheduler = solver()
    call = demo.SETTINGS | {"prompt": "a red boat at dusk", "num_inference_steps": 12, "output_type": "pt"}
    stock = pipe(**call, generator=torch.Generator().manual_seed(77))[0]
    with cfgcache.enable(pipe, profile=Path(__file__).parents[1] / "fixtures" / file, strict=True):
        ours = pipe(**call, generator=torch.Generator().manual_seed(77))[0]
    assert -10 * math.log10((ours - stock).square().mean()) == pytest.approx(got, abs=0.01)


def test_a_profile_keeps_its_image_when_the_rule_is_fitted_again(profile, monkeypatch):
    case = build("sana")

    def drawn(**options):
        with cfgcache.enable(case.pipe, **options):
            return output(case, num_inference_steps=LONG)

    before = drawn(profile=profile), drawn(budget=0.75)
    refitted = constants.CONDITIONED._replace(prior=constants.UNCONDITIONED.prior)
    monkeypatch.setattr(constants, "CONDITIONED", refitted)
    assert torch.equal(drawn(profile=profile), before[0]) and not torch.equal(drawn(budget=0.75), before[1])


def test_a_version_1_file_with_no_weights_runs_the_rule_on_its_passes(tmp_path):
    document = json.loads((Path(__file__).parents[1] / "fixtures" / "version1.json").read_text())
    document["entries"][0]["weights"] = []
    (tmp_path / "a.json").write_text(json.dumps(document | {"checksum": storage.checksum(document["entries"])}))
    pipe, images = demo.load(), []
    for options in ({"profile": tmp_path / "a.json"}, {"budget": 0.75}):
        with cfgcache.enable(pipe, strict=True, **options):
            images += pipe("a star", num_inference_steps=8, generator=torch.manual_seed(0), **demo.SETTINGS)[0]
    assert images[0] == images[1]


def other_shift(case):
    case.pipe.scheduler.register_to_config(flow_shift=5.0)


def other_scheduler(case):
    case.pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler()


@pytest.mark.parametrize(
    ("set_up", "changes", "difference"),
    [
        (None, {"num_inference_steps": 16}, "the number of steps is 16, not 14"),
        (None, {"guidance_scale": 10.0}, "guidance_scale is 10.0, not 4.5"),
        (None, {"guidance_scale": 1.0}, "the number of branches is 1, not 2"),
        (other_shift, {}, "scheduler.config.flow_shift is 5.0"),
        (other_scheduler, {}, "the scheduler is FlowMatchHeunDiscreteScheduler"),
        (lambda case: case.to("cpu", torch.float64), {}, "the dtype is float64, not float32"),
        (lambda case: case.denoiser.register_to_config(norm_eps=0.5), {}, "transformer.config.norm_eps is 0.5"),
    ],
)
def test_another_call_runs_the_default_rule_and_says_why(profile, set_up, changes, difference):
    case, call = build("sana"), CALL | {"num_inference_steps": LONG} | changes
    if set_up:
        set_up(case)
    with cfgcache.enable(case.pipe, budget=profile.budget) as handle:
        expected = predictions(case, **call)
        with handle.options(profile=profile), pytest.warns(cfgcache.FallbackWarning, match=difference):
            assert worst_error(predictions(case, **call), expected) < 1e-4
        report = handle.report()
        assert report.passes_predicted and report.expected_psnr is None and report.profile == "unsaved"
        with handle.options(profile=profile, strict=True), pytest.raises(cfgcache.FallbackError, match=difference):
            case(**call)


@pytest.mark.parametrize(("scale", "is_expected"), [(4.2, True), (5.5, False), (3.7, False)])
def test_it_serves_a_nearby_guidance_scale(profile, scale, is_expected):
    case = build("sana")
    with cfgcache.enable(case.pipe, profile=profile, strict=True) as handle:
        output(case, num_inference_steps=LONG, guidance_scale=scale)
    report = handle.report()
    assert report.steps == profile.entries[0].passes and "steps predicted by a profile" in report.applied
    assert (report.expected_psnr == profile.psnr) == is_expected == ("another guidance scale" not in str(report))


def test_a_restart_that_calibrating_did_not_see_leaves_the_profile(profile):
    case, callback = build("sana"), at_step(6, lambda _, tensors: {"latents": -tensors["latents"]})
    with cfgcache.enable(case.pipe, profile=profile) as handle, pytest.warns(match="at step 7 a callback edited"):
        output(case, num_inference_steps=LONG, callback_on_step_end=callback)
    assert handle.report().expected_psnr is None and handle.report().spent < 1


def test_and_so_does_one_that_fails_to_come():
    case = build("sd")
    cut_off = calibrated(case, callback_on_step_end=diffusers.callbacks.SDCFGCutoffCallback(cutoff_step_ratio=0.5))
    assert cut_off.entries[0].restarts == (5,) and cut_off.budget <= 0.5
    with cfgcache.enable(case.pipe, profile=cut_off, strict=True), pytest.raises(RuntimeError, match="at step 5"):
        output(case)


def test_one_profile_serves_several_sizes_and_those_near_them():
    case = joint.flux()
    case.pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=512)
    sizes = [{"height": 32, "width": 32}, {"height": 160, "width": 128}]
    profile = calibrated(case, samples=sizes * 4)
    assert len(profile.entries) == 2 and profile.psnr == min(entry.score.psnr for entry in profile.entries)
    with cfgcache.enable(case.pipe, profile=profile, strict=True) as handle:
        for size, entry in zip(sizes, profile.entries, strict=True):
            output(case, **size)
            assert handle.report().expected_psnr == entry.score.psnr and not handle.report().notes
        output(case, height=48, width=32)
        assert handle.report().spent <= 0.5 and "measured on latents of" in handle.report().notes[0]
        with pytest.raises(cfgcache.FallbackError, match=r"noise levels differ .* \(latents of"):
            output(case, height=256, width=256)


def test_what_was_not_measured_is_noted(profile):
    case = build("sana")
    scaled_lora(case)
    with cfgcache.enable(case.pipe, profile=profile, kv_bits=4, strict=True) as handle:
        output(case, num_inference_steps=LONG)
    report = handle.report()
    assert report.expected_psnr is None and report.spent == profile.budget
    assert "without kv_bits" in str(report) and "with 0 LoRAs loaded, not 1" in str(report)


def test_a_profile_for_another_model_is_refused_and_changes_nothing(profile):
    case = joint.flux()
    handle = cfgcache.enable(case.pipe)
    for target in (case.pipe, language.build()):
        with pytest.raises(ValueError, match="fitted for SanaTransformer2DModel, and this"):
            cfgcache.enable(target, profile=profile)
    with pytest.raises(ValueError, match="has FluxTransformer2DModel"), handle.options(profile=profile):
        pass
    case()
    assert handle.report().exact and handle.report().passes


def test_a_block_takes_the_profile_of_a_pipeline_that_was_added(profile):
    case, handle = build("sana"), cfgcache.enable((first := joint.flux()).pipe)
    handle.add(case.pipe)
    with handle.options(profile=profile):
        output(case, num_inference_steps=LONG)
        assert handle.report().expected_psnr == profile.psnr
        with pytest.warns(cfgcache.FallbackWarning, match="the profile does not fit this call"):
            output(first, num_inference_steps=LONG)


def test_no_psnr_is_expected_once_a_callback_changes_the_guidance_scale(profile):
    def weaken(pipe, *_):
        internals.set_guidance_scale(pipe, 2.0)
        return {}

    case = build("sana")
    with cfgcache.enable(case.pipe, profile=profile) as handle:
        output(case, num_inference_steps=LONG, callback_on_step_end=weaken)
    assert handle.report().expected_psnr is None and "the guidance scale changed" in str(handle.report())


def test_the_innermost_of_a_profile_and_a_budget_holds(profile, tmp_path):
    case, path = build("sana"), tmp_path / "a.json"
    profile.save(path)

    def used():
        output(case, num_inference_steps=LONG)
        return handle.report().profile, handle.report().budget

    handle = cfgcache.enable(case.pipe, profile=str(path))
    for changes, expected in (({"budget": 0.8}, 0.8), ({"budget": 1}, 1), ({"profile": None}, 1)):
        with handle.options(**changes):
            assert used() == (None, expected)
    with handle.options(predict="all"):
        assert used() == ("a.json", profile.budget)
    with pytest.raises(ValueError, match="a profile sets"), handle.options(predict="guidance"):
        pass
    with handle.options(budget=0.75), handle.options(profile=path):
        path.unlink()  # it was read once
        assert used() == ("a.json", profile.budget)
    for bad, error in (
        ({"budget": 0.5}, ValueError),
        ({"predict": "guidance"}, ValueError),
        ({"profile": 3}, TypeError),
    ):
        with pytest.raises(error, match="profile"):
            cfgcache.enable(case.pipe, **{"profile": profile} | bad)
    assert used() == ("a.json", profile.budget)


def test_a_sample_does_not_depend_on_its_batch():
    both = joint.qwen_image(prompt=(7, 7), negative=(3, 3))
    latents = torch.randn(2, 16, 16)
    second = {name: value[1:] for name, value in both.inputs.items() if isinstance(value, torch.Tensor)}
    with cfgcache.enable(both.pipe, profile=calibrated(both, **second), strict=True):
        assert worst_error(output(both, latents=latents)[1:], output(both, latents=latents[1:], **second)) < 1e-4
