"""A profile checks in each call that it still suits the model, and stands in for a target's audits."""

from dataclasses import replace

import peft
import pytest
import torch

import cfgcache
from cfgcache.budget import calibrated
from cfgcache.budget.schedule import segments
from tests.fixtures.trained import SUBJECTS, each_psnr

STEPS = 20
FASHION = SUBJECTS["fashion"]
pytestmark = pytest.mark.slow


def drawn(pipe, images=1, subject=FASHION, steps=STEPS, **more):
    call = next(subject.calls(images, images)) | more
    call = {name: value.to(pipe.dtype) if torch.is_tensor(value) else value for name, value in call.items()}
    torch.manual_seed(0)
    return torch.as_tensor(pipe(**call, num_inference_steps=steps)[0])


def report_of(pipe, options, *args, **call):
    with cfgcache.enable(pipe, **options) as handle:
        images = drawn(pipe, *args, **call)
    return images, handle.report()


@pytest.fixture(scope="module")
def profile():
    return FASHION.calibrate(STEPS, budget=0.4)


def with_lora(model):
    model.add_adapter(peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_alpha=24))


def fine_tuned(model):
    """On checkerboards, which no garment is like."""
    optimiser, inputs = torch.optim.Adam(model.parameters(), 3e-3), FASHION.inputs(4, 0)
    text = {"encoder_hidden_states": inputs["prompt_embeds"], "pooled_projections": inputs["pooled_prompt_embeds"]}
    ids = {"img_ids": torch.cartesian_prod(torch.zeros(1), *[torch.arange(7.0)] * 2), "txt_ids": torch.zeros(1, 3)}
    for _ in range(25):
        clean, noise, level = torch.randn(4, 49, 1).sign(), torch.randn(4, 49, 16), torch.rand(4)
        output = model(torch.lerp(clean, noise, level[:, None, None]), timestep=level, **text, **ids)[0]
        optimiser.zero_grad()
        (output - (noise - clean)).square().mean().backward()
        optimiser.step()


def quantised(bits):
    def round_weights(model):
        for weight in (weight for weight in model.parameters() if weight.ndim == 2):
            unit = weight.abs().amax(1, keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 0.5)
            weight.data = (weight / unit).round() * unit

    return round_weights


@pytest.mark.parametrize("change", [with_lora, fine_tuned, quantised(2)])
def test_a_profile_gives_way_once_the_model_has_changed(profile, change):
    pipe = FASHION.fresh()
    change(pipe.transformer)
    with pytest.warns(cfgcache.FallbackWarning, match="miss otherwise than the calibrated ones"):
        images, report = report_of(pipe, {"profile": profile, "strict": True}, 4)
    assert report.expected_psnr is None and "steps predicted" in report.applied
    assert each_psnr(images, drawn(pipe, 4)).mean() < profile.psnr - 5  # the promise was indeed void


@pytest.mark.parametrize("change", [lambda _: None, quantised(8)])
def test_a_profile_that_still_holds_is_kept(profile, change, tmp_path):
    pipe = FASHION.fresh()
    change(pipe.transformer)
    profile.save(tmp_path / "a.json")
    images, report = report_of(pipe, {"profile": tmp_path / "a.json"}, 12)
    assert report.expected_psnr == profile.psnr and report.steps == profile.entries[0].passes
    is_same = all(map(torch.equal, pipe.transformer.parameters(), FASHION.pipe.transformer.parameters()))
    assert report.estimated_psnr == ([profile.psnr] * len(images) if is_same else [])
    assert bool(report_of(pipe, {"profile": profile, "psnr": profile.entries[0].reached})[1].measured_psnr) != is_same


@pytest.mark.filterwarnings("ignore:cfgcache is running the default rule")
def test_a_fit_is_left_only_where_a_segment_ends(profile, monkeypatch):
    monkeypatch.setattr(calibrated, "MAX_DRIFT", -9)
    images, report = report_of(FASHION.pipe, {"profile": profile}, 8)
    passes = profile.entries[0].passes
    after_check = segments(passes)[3].start + 1
    assert report.expected_psnr is None and report.steps[:after_check] == passes[:after_check]
    assert each_psnr(images, drawn(FASHION.pipe, 8)).min() > 25  # 18 if it is left a segment sooner, half done


def spending(calls=4, output_type="np", **options):
    """Returns what each call spent, and the last one's report."""
    reports = []
    with cfgcache.enable(FASHION.pipe, on_report=reports.append, **options):
        for call in FASHION.calls(calls, 1):
            FASHION.pipe(**call | {"output_type": output_type}, num_inference_steps=STEPS)
    return [report.spent for report in reports], reports[-1]


def test_a_profile_and_its_own_target_cost_no_more_than_the_cheaper_alone():
    fitted = FASHION.calibrate(STEPS, psnr=30)
    assert fitted.entries[0].target == 30 and "psnr=30" in str(fitted)
    both, report = spending(profile=fitted, psnr=30)
    assert both == [fitted.budget] * 4 and report.audits == len(fitted.entries[0].score.each)
    alone, _ = spending(psnr=30)
    assert spending(1, profile=fitted, psnr=30)[0][0] <= min(fitted.budget, alone[-1]) + 1e-9


def test_a_target_that_the_profile_does_not_reach_goes_by_audits(profile):
    target = profile.entries[0].reached + 8
    both, report = spending(profile=profile, psnr=target, audits="memory")
    assert both == spending(psnr=target, audits="memory")[0] and "the target does not use it" in str(report)
    assert report.expected_psnr is None


def test_a_target_far_below_the_profile_finds_fewer_steps(profile):
    spent, report = spending(profile=profile, psnr=12)
    assert spent[0] > 1 and spent[-1] < profile.budget and "steps predicted to a target" in report.applied


def test_a_profile_of_pixels_says_nothing_of_latents(profile):
    spent, report = spending(1, "latent", profile=profile, psnr=20)
    assert spent[0] > 1 and "another kind of output" in str(report)
    assert not spending(1, "latent", profile=profile)[1].estimated_psnr


@pytest.mark.filterwarnings("ignore:cfgcache is running the default rule")
def test_under_a_target_a_profile_that_gives_way_leaves_every_later_pass(profile, monkeypatch):
    monkeypatch.setattr(calibrated, "MAX_DRIFT", -9)
    promised = cfgcache.Profile((replace(profile.entries[0], target=30),))
    report = spending(1, profile=promised, psnr=30)[1]
    left_at = segments(profile.entries[0].passes)[3].start
    assert "." in report.steps[:left_at] and "." not in report.steps[left_at:] and not report.estimated_psnr
