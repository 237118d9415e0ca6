"""`psnr` and `estimated_psnr` in pipelines. benchmarks/target.py measures how well they hold."""

import copy
import json
import math

import diffusers
import numpy as np
import peft
import pytest
import torch

import cfgcache
from cfgcache.budget import calibrated, gauge
from cfgcache.budget.schedule import segments
from tests.fixtures import composed_pipelines as composed
from tests.fixtures import joint_pipelines as joint
from tests.fixtures import language
from tests.fixtures.counting import count_ops
from tests.fixtures.harness import build, predictions, worst_error
from tests.fixtures.probes import NOT_EXACT, frozen
from tests.fixtures.trained import SUBJECTS, each_psnr
from tests.fixtures.weights import offload

STEPS = 20
FASHION = SUBJECTS["fashion"]
slow = pytest.mark.slow


def drawn(pipe, images=1, subject=FASHION, steps=STEPS, **more):
    call = next(subject.calls(images, images)) | more
    call = {name: value.to(pipe.dtype) if torch.is_tensor(value) else value for name, value in call.items()}
    torch.manual_seed(0)
    return torch.as_tensor(pipe(**call, num_inference_steps=steps)[0])


def report_of(pipe, options, *args, **call):
    with cfgcache.enable(pipe, **options) as handle:
        images = drawn(pipe, *args, **call)
    return images, handle.report()


@pytest.mark.parametrize("bad", [0, -3, math.inf, math.nan, "40", True, [40]])
def test_a_target_is_a_positive_finite_number(bad):
    with pytest.raises(ValueError, match="psnr must be"):
        cfgcache.enable(FASHION.pipe, psnr=bad)


def test_it_takes_neither_guidance_alone_nor_a_language_model():
    with pytest.raises(ValueError, match="whole steps"):
        cfgcache.enable(FASHION.pipe, psnr=40, predict="guidance")
    model = language.build()
    with cfgcache.enable(model, psnr=40), pytest.warns(cfgcache.FallbackWarning, match="for diffusion pipelines"):
        model.generate(**language.arguments([5], [2], "cpu"))


def test_a_higher_target_costs_more_and_each_is_reached():
    stock, spent = drawn(FASHION.pipe, 3), []
    for target in (30, 45):
        images, report = report_of(FASHION.pipe, {"psnr": target}, 3)
        assert each_psnr(images, stock).min() > target and min(report.estimated_psnr) > target
        assert report.target_psnr == target and f"{target} dB, spent" in str(report) and not report.exact
        spent.append(report.spent)
    assert spent[0] < spent[1] < 1


@pytest.mark.parametrize("output_type", ["np", "latent"])
def test_a_budget_estimates_each_image_in_what_the_user_gets(output_type):
    stock = drawn(FASHION.pipe, 6, output_type=output_type)
    images, report = report_of(FASHION.pipe, {"budget": 0.4}, 6, output_type=output_type)
    peaks = stock.flatten(1).amax(1) - stock.flatten(1).amin(1) if output_type == "latent" else torch.ones(6)
    errors = (each_psnr(images, stock) + 20 * peaks.log10()).numpy() - report.estimated_psnr
    assert np.median(np.abs(errors)) < 4 and json.dumps(report.to_dict(), allow_nan=False)
    assert report_of(FASHION.pipe, {"budget": 0.4}, output_type=output_type)[1].estimated_psnr == pytest.approx(
        report.estimated_psnr[:1], abs=0.11
    )
    assert report_of(FASHION.pipe, {}, steps=2)[1].estimated_psnr == []


def test_the_same_call_gives_the_same_image_whatever_ran_before():
    with cfgcache.enable(FASHION.pipe, psnr=35) as handle:
        first = drawn(FASHION.pipe)
        with handle.options(psnr=50):
            drawn(FASHION.pipe, 2, true_cfg_scale=6.0)
        assert torch.equal(drawn(FASHION.pipe), first) and handle.report().spent < 1
        with handle.options(psnr=None):
            drawn(FASHION.pipe, steps=2)
        assert handle.report().exact


def test_a_budget_is_its_ceiling():
    images, report = report_of(FASHION.pipe, {"psnr": 70, "budget": 0.4})
    assert report.spent == 0.4 and torch.equal(images, report_of(FASHION.pipe, {"budget": 0.4})[0])
    assert "target of 70 dB was missed by 1 of 1 samples, since the budget of 0.4" in str(report)
    report = report_of(FASHION.pipe, {"psnr": 25, "budget": 0.8})[1]
    assert report.spent < 0.8 and not report.notes


def test_added_noise_costs_what_it_takes_and_the_report_names_a_cheaper_sampler():
    pipe = FASHION.using("Euler ancestral")
    images, report = report_of(pipe, {"psnr": 45})
    assert each_psnr(images, drawn(pipe)) > 45 and report.spent >= 0.9
    assert "the same with stochastic_sampling=False would be cheaper" in str(report)


def test_a_target_above_the_rounding_runs_every_pass_and_says_why():
    report = report_of(FASHION.fresh().to(torch.bfloat16), {"psnr": 55}, steps=8)[1]
    assert report.spent == 1 and report.exact and report.estimated_psnr == [150]
    assert "rounding in bfloat16 alone" in str(report)


@pytest.mark.parametrize(("name", "most"), [("flux", 0.9), ("sana", 1)])  # Sana's solver is a multistep one
def test_a_large_bf16_model_can_still_be_asked_for_40_db(name, most, monkeypatch):
    monkeypatch.setattr(gauge, "MOST_MEASURED", 0)
    case = build(name).to("cpu", torch.bfloat16)
    with cfgcache.enable(case.pipe, psnr=40) as handle:
        case(num_inference_steps=40)
    assert handle.report().spent < most and not handle.report().notes and handle.report().estimated_psnr[0] > 40


def test_each_loop_by_hand_adds_its_own_images():
    case = build("sd")
    unet, scheduler = case.denoiser, case.pipe.scheduler
    with cfgcache.enable(case.pipe, budget=0.5) as handle, handle.run(), torch.no_grad():
        for images in (1, 3):
            latents, text = torch.randn(images, 4, 8, 8), torch.randn(images, 5, unet.config.cross_attention_dim)
            scheduler.set_timesteps(12)
            for time in scheduler.timesteps:
                output = unet(scheduler.scale_model_input(latents, time), time, text).sample
                latents = scheduler.step(output, time, latents).prev_sample
    assert len(handle.report().estimated_psnr) == 4 and max(handle.report().estimated_psnr) < 150


def test_it_reads_the_device_once_for_each_computed_step():
    waits = {}
    for name, options in {"budget": {"budget": 0.5}, "target": {"psnr": 35}}.items():
        with cfgcache.enable(FASHION.pipe, **options) as handle:
            waits[name] = count_ops(lambda: drawn(FASHION.pipe)).waits
    assert waits["target"] <= waits["budget"] + handle.report().steps.count("F")


def compiled(case):
    case.denoiser.compile(backend="eager")


def dpm(case):
    case.pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(case.pipe.scheduler.config)


@slow
@pytest.mark.filterwarnings(NOT_EXACT)
@pytest.mark.parametrize(
    ("name", "set_up"),
    [
        *((name, None) for name in ("qwen-image", "sdxl-img2img", "wan2.2", "z-image", "ltx2", "modular-wan")),
        ("sd", dpm),
        ("flux", lambda case: offload(case, "block")),
        ("sana", compiled),
    ],
)
def test_it_works_wherever_a_budget_does(name, set_up, device):
    case = build(name).to(device, torch.float32)
    if set_up and (device == "cpu" or set_up in (dpm, compiled)):
        set_up(case)
    with cfgcache.enable(case.pipe, psnr=10) as handle:
        case(num_inference_steps=30)
    report = handle.report()
    assert report.passes_predicted and len(report.estimated_psnr) == 1 and report.estimated_psnr[0] >= 10
    with frozen(case.pipe):  # any prediction of a constant output is right
        expected = predictions(case, num_inference_steps=30)
        with cfgcache.enable(case.pipe, psnr=10) as handle:
            assert worst_error(predictions(case, num_inference_steps=30), expected) < 1e-4
    assert handle.report().passes_predicted


def test_each_image_of_a_batch_has_an_estimate():
    case = joint.sd3(prompt=(7, 5), negative=(3, 2))
    with cfgcache.enable(case.pipe, budget=0.5) as handle:
        case(num_inference_steps=12)
    assert len(handle.report().estimated_psnr) == 2


def test_guidance_that_starts_late_lowers_the_estimate(monkeypatch):
    case, estimates = composed.modular_sdxl(guider=diffusers.ClassifierFreeGuidance(start=0.2)), []
    for allowance in (gauge.OPEN_ENDED, 0):
        monkeypatch.setattr(gauge, "OPEN_ENDED", allowance)
        with cfgcache.enable(case.pipe, budget=0.6) as handle:
            case(num_inference_steps=STEPS, output_type="latent")
        estimates += handle.report().estimated_psnr
    assert estimates[1] - estimates[0] == pytest.approx(8, abs=0.11)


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


@slow
@pytest.mark.parametrize("change", [with_lora, fine_tuned, quantised(2)])
def test_a_profile_gives_way_once_the_model_has_changed(profile, change):
    pipe = FASHION.fresh()
    change(pipe.transformer)
    with pytest.warns(cfgcache.FallbackWarning, match="miss otherwise than the calibrated ones"):
        images, report = report_of(pipe, {"profile": profile, "strict": True}, 4)
    assert report.expected_psnr is None and "steps predicted" in report.applied
    assert each_psnr(images, drawn(pipe, 4)).mean() < profile.psnr - 5  # the promise was indeed void


@slow
@pytest.mark.parametrize("change", [lambda _: None, quantised(8)])
def test_a_profile_that_still_holds_is_kept(profile, change, tmp_path):
    pipe = FASHION.fresh()
    change(pipe.transformer)
    profile.save(tmp_path / "a.json")
    images, report = report_of(pipe, {"profile": tmp_path / "a.json"}, 12)
    assert report.expected_psnr == profile.psnr and report.steps == profile.entries[0].passes
    assert abs(each_psnr(images, drawn(pipe, 12)).median() - np.median(report.estimated_psnr)) < 5


@slow
def test_beside_a_profile_a_target_takes_its_fit_or_only_its_offset(profile):
    entry = profile.entries[0]
    near = entry.score.psnr - 10 - entry.misses[0].gain / 2
    assert "steps predicted by a profile" in report_of(FASHION.pipe, {"profile": profile, "psnr": near})[1].applied
    doubtful = copy.deepcopy(profile)
    vars(doubtful.entries[0].misses[0])["offset"] -= 12
    hopeful, careful = (report_of(FASHION.pipe, {"profile": x, "psnr": near + 10})[1] for x in (profile, doubtful))
    vars(doubtful.entries[0].misses[0])["offset"] += 40  # nothing would check such a hope
    assert report_of(FASHION.pipe, {"profile": doubtful, "psnr": near + 10})[1].spent >= hopeful.spent - 0.1
    assert profile.budget < hopeful.spent < careful.spent and "only the profile's offset is used" in str(hopeful)


@slow
@pytest.mark.filterwarnings("ignore:cfgcache is running the default rule")
def test_a_fit_is_left_only_where_a_segment_ends(profile, monkeypatch):
    monkeypatch.setattr(calibrated, "MAX_DRIFT", -9)
    images, report = report_of(FASHION.pipe, {"profile": profile}, 8)
    passes = profile.entries[0].passes
    after_check = segments(passes)[3].start + 1
    assert report.expected_psnr is None and report.steps[:after_check] == passes[:after_check]
    assert each_psnr(images, drawn(FASHION.pipe, 8)).min() > 25  # 18 if it is left a segment sooner, half done


@slow
def test_compare_prints_the_estimate_beside_the_measured_figure():
    result = cfgcache.compare(FASHION.pipe, FASHION.inputs(1, 0), psnr=[30, 40], budget=0.5, rounds=1)
    rows = result.to_dict()["budgets"]
    assert [row["target_psnr"] for row in rows] == [30, 40, None] and "1 of 1 reached the target" in str(result)
    assert all(f"its own estimate: {row['estimated_psnr']:.1f} dB" in str(result) for row in rows)
