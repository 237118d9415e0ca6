"""`psnr=` in pipelines: its audits, and the calls that go by them. benchmarks/audits.py measures how well it holds."""

import copy
import json
import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines import pipeline_utils

import cfgcache
from cfgcache.audits import store
from cfgcache.integrations.common.randomness import RandomState
from tests.fixtures import bounce, internals, language, prompted
from tests.fixtures.counting import count_ops
from tests.fixtures.harness import build, predictions, rewritten, worst_error
from tests.fixtures.probes import at_step
from tests.fixtures.setups import lora_weights
from tests.fixtures.trained import SUBJECTS, each_psnr
from tests.fixtures.weights import offload

STEPS = 12
FASHION = SUBJECTS["fashion"]
slow = pytest.mark.slow


def garments(seed=0, images=1, pipe=None, **changes):
    call = FASHION.inputs(images, seed) | {
        "num_inference_steps": STEPS,
        "generator": torch.Generator().manual_seed(seed),
    }
    return (pipe or FASHION.pipe)(**call | changes)[0]


def report_of(case, options=None, **call):
    """Each call has a handle of its own, as each run of a script has."""
    with cfgcache.enable(case.pipe, **options or {"psnr": 10}) as handle:
        case(**{"num_inference_steps": STEPS, "output_type": "latent"} | call)
    return handle.report()


def small(name="sana"):
    return build(name, num_layers=1)


@pytest.mark.parametrize("bad", [0, -3, math.inf, math.nan, "40", True, [40]])
def test_a_target_is_a_positive_finite_number(bad):
    with pytest.raises(ValueError, match="psnr must be"):
        cfgcache.enable(FASHION.pipe, psnr=bad)


def test_it_takes_neither_guidance_alone_nor_a_language_model_nor_another_store():
    with pytest.raises(ValueError, match="whole steps"):
        cfgcache.enable(FASHION.pipe, psnr=40, predict="guidance")
    with pytest.raises(ValueError, match='audits must be "disk" or "memory"'):
        cfgcache.enable(FASHION.pipe, psnr=40, audits=False)
    model = language.build()
    with cfgcache.enable(model, psnr=40), pytest.warns(cfgcache.FallbackWarning, match="for diffusion pipelines"):
        model.generate(**language.arguments([5], [2], "cpu"))


def as_pixels(images, output_type):
    if output_type == "pil":
        return torch.tensor(np.stack(images)) / 255
    return torch.as_tensor(images)


@pytest.mark.parametrize("output_type", ["np", "pil", "pt", "latent"])
def test_an_audited_call_returns_stocks_images_and_the_true_psnr_of_the_budget(output_type):
    def draw():
        return as_pixels(garments(images=2, output_type=output_type, return_dict=output_type != "pt"), output_type)

    stock = draw()
    with cfgcache.enable(FASHION.pipe, budget=0.5):
        budgeted = draw()
    with cfgcache.enable(FASHION.pipe, psnr=30, strict=True) as handle:
        assert (draw() - stock).abs().max() < (1.1 / 255 if output_type == "pil" else 1e-3)
    peaks = stock.flatten(1).amax(1) - stock.flatten(1).amin(1) if output_type == "latent" else torch.ones(2)
    report, truth = handle.report(), each_psnr(budgeted, stock) + 20 * peaks.log10()
    assert report.measured_psnr == pytest.approx(truth.tolist(), abs=0.05) and report.exact
    assert (report.spent, report.work, report.audits, report.estimated_psnr) == (1.5, 1.5, 0, [])
    assert json.dumps(report.to_dict(), allow_nan=False) and "measured PSNR" in str(report)


def test_a_script_gains_from_its_second_run_and_says_why_its_first_was_slower(caplog):
    first, second = report_of(small()), report_of(small())
    assert first.spent == 1.5 and second.spent <= 0.5 and (second.audits, second.measured_psnr) == (1, [])
    assert len(second.estimated_psnr) == 1 and "steps predicted to a target" in second.applied
    assert [record.getMessage() for record in caplog.records if record.name == "cfgcache"] == [
        "cfgcache: this call was slower, since it ran twice to measure psnr=10 on this model; "
        "most later calls will run once"
    ]


def test_the_store_holds_no_prompt_and_memory_leaves_none(audit_home):
    case = prompted.stable_diffusion()
    with cfgcache.enable(case.pipe, psnr=10, audits="memory") as handle:
        for _ in range(2):
            case(num_inference_steps=6)
    assert handle.report().audits == 1 and not audit_home.exists()
    report_of(case, prompt="w77 w78")
    (file,) = store.folder().glob("*.json")
    assert "w77" not in file.read_text() and file.stat().st_size < 400


def test_a_higher_target_costs_more_and_a_batch_mate_changes_nothing():
    stock, spent = torch.tensor(garments(9, num_inference_steps=20)), []
    with cfgcache.enable(FASHION.pipe, psnr=25) as handle:
        garments(0, 8, num_inference_steps=20)
        images = torch.tensor(garments(9, num_inference_steps=20))
        assert each_psnr(images, stock) > 25 and handle.report().audits == 8
    for target, count in ((25, 1), (25, 3), (38, 1)):
        (file,) = store.folder().glob("*.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"calls_since_audit": 0}))
        with cfgcache.enable(FASHION.pipe, psnr=target) as handle:
            garments(9, count, num_inference_steps=20)
        spent.append(handle.report().spent)
    assert spent[0] == spent[1] < spent[2] <= 1


@pytest.mark.parametrize("generator", ["one", "a list", "none"])
def test_the_user_sees_one_call(generator):
    def observe(case):
        seen, own = [], torch.Generator().manual_seed(3)
        given = {"one": own, "a list": [own], "none": None}[generator]
        with mock.patch.object(pipeline_utils, "tqdm", wraps=pipeline_utils.tqdm) as bars:
            latents = case(
                num_inference_steps=STEPS,
                output_type="latent",
                generator=given,
                callback_on_step_end=lambda pipe, step, *_: seen.append(step) or {},
            )
        shown = sum(not call.kwargs.get("disable") for call in bars.call_args_list)
        return latents, (seen, shown, own.get_state().tolist(), torch.get_rng_state().tolist())

    case, reports = build("sd"), []
    case.pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler()
    case.pipe.set_progress_bar_config(disable=False)
    stock, expected = observe(case)
    with cfgcache.enable(case.pipe, budget=0.5), pytest.warns(cfgcache.FallbackWarning, match="adds noise"):
        budgeted, _ = observe(case)
    with cfgcache.enable(case.pipe, psnr=10, on_report=reports.append):
        latents, found = observe(case)
    assert found == expected and worst_error(latents, stock) < 1e-4
    truth = each_psnr(budgeted, stock) + 20 * (stock.max() - stock.min()).log10()
    assert [report.measured_psnr for report in reports] == [pytest.approx(truth.tolist(), abs=0.05)]


def with_lora(case):
    case.pipe.load_lora_weights(lora_weights(case, 0), adapter_name="style")


CHANGES = {
    "weights": lambda case: case.denoiser.proj_out.weight.data.mul_(1.01),
    "a LoRA": with_lora,
    "dtype": lambda case: case.to("cpu", torch.float64),
    "sampler": lambda case: setattr(case.pipe, "scheduler", diffusers.FlowMatchEulerDiscreteScheduler()),
    "a far scale": lambda case: case.inputs.update(guidance_scale=15.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_audits_do_not_carry_over_to_another(change):
    case = small()
    report_of(case)
    CHANGES[change](case)
    assert report_of(case).measured_psnr


def test_nor_to_another_lora_scale_or_output_but_to_near_settings():
    case = small()
    with_lora(case)
    report_of(case)
    assert report_of(case, num_inference_steps=15, guidance_scale=5.5).audits == 1
    assert not report_of(case, attention_kwargs={"scale": 0.5}).audits and not report_of(case, output_type="np").audits
    case.pipe.set_adapters("style", 0.3)
    assert not report_of(case).audits


def test_a_plain_budget_has_an_estimate_only_once_audits_stand_behind_it():
    case = small()
    assert report_of(case, {"budget": 0.5}).estimated_psnr == []
    (measured,) = report_of(case).measured_psnr
    assert report_of(case, {"budget": 0.5}).estimated_psnr == [pytest.approx(measured, abs=0.06)]
    assert report_of(case, {"budget": 0.5}, guidance_scale=15.0).estimated_psnr == []


def test_a_target_out_of_reach_runs_every_pass_says_why_and_stops_paying():
    case = build("sd")
    case.pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler()
    reports = [report_of(case, {"psnr": 140}, num_inference_steps=6) for _ in range(5)]
    assert [report.spent for report in reports] == [1.5, 1, 1, 1, 1] and reports[-1].exact
    assert "dB, so every pass ran" in str(reports[-1]) and "such as Euler, would be" in str(reports[-1])


def test_a_budget_is_the_ceiling_of_the_calls_that_are_not_audited():
    case = small()
    first, second = (report_of(case, {"psnr": 140, "budget": 1 / 3}) for _ in range(2))
    assert (first.spent, second.spent) == pytest.approx((4 / 3, 1 / 3)) and "it may be missed" in str(second)


def by_hand(case, **call):
    scheduler, texts = case.pipe.scheduler, case.inputs["prompt_embeds"].repeat(2, 1, 1)
    with cfgcache.enable(case.pipe, psnr=10, strict=True) as handle, handle.run(**call), torch.no_grad():
        scheduler.set_timesteps(STEPS)
        latents = torch.randn(1, 4, 8, 8)
        for time in scheduler.timesteps:
            output = case.denoiser(scheduler.scale_model_input(latents.repeat(2, 1, 1, 1), time), time, texts).sample
            latents = scheduler.step(output.mean(0, keepdim=True), time, latents).prev_sample
    return handle.report()


def test_a_loop_by_hand_uses_only_the_audits_that_match():
    case, same = build("sd"), {"guidance_scale": 7.5, "output_type": "latent"}
    report = by_hand(case, **same)
    assert report.spent == 1 and "no audit matches" in str(report) and "a loop of your own" in str(report)
    report_of(case, **same)
    assert all(report.spent < 1 and report.estimated_psnr for report in [by_hand(case, **same) for _ in range(3)])
    assert by_hand(case, output_type="latent").spent == by_hand(case, guidance_scale=7.5).spent == 1


EDITS = {
    "latents": lambda pipe, tensors: {"latents": -tensors["latents"]},
    "latents in place": lambda pipe, tensors: {"latents": tensors["latents"].neg_()},
    "guidance": lambda pipe, tensors: internals.set_guidance_scale(pipe, 2.0),
    "FreeU": lambda pipe, tensors: pipe.enable_freeu(0.9, 0.2, 1.3, 1.4),
    "weights": lambda pipe, tensors: {"latents": pipe.unet.conv_out.bias.data.neg_()[0] * 0 + tensors["latents"]},
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_call_that_its_callback_edits_is_not_run_twice(edit):
    call = {"num_inference_steps": STEPS, "output_type": "latent", "callback_on_step_end": at_step(2, EDITS[edit])}
    expected, case = predictions(build("sd"), **call), build("sd")
    with cfgcache.enable(case.pipe, psnr=10, strict=True) as handle:
        assert worst_error(predictions(case, **call), expected) < 1e-4
    assert handle.report().spent == 1 and "could not be audited, since a callback" in str(handle.report())


def test_such_a_call_uses_the_audits_for_as_long_as_they_match():
    case = build("sd")
    report_of(case)
    for _ in range(2):  # the second is due for an audit
        report = report_of(case, callback_on_step_end=at_step(1, EDITS["latents"]))
        assert report.spent < 0.8 and not report.measured_psnr
    report = report_of(case, callback_on_step_end=at_step(4, EDITS["guidance"]))
    assert "." in report.steps[:5] and "." not in report.steps[5:] and not report.estimated_psnr


def test_a_hook_sees_one_run_and_compare_can_audit_for_it():
    case, calls = small(), []
    case.denoiser.register_forward_hook(lambda *_: calls.append(1))
    report = report_of(case)
    assert len(calls) == STEPS and report.spent == 1 and "would see it run twice" in str(report)
    call = case.inputs | {"num_inference_steps": STEPS, "output_type": "latent"}
    result = cfgcache.compare(case.pipe, call, psnr=10, rounds=1)
    row = result.to_dict()["budgets"][0]
    assert row["spent"] == report_of(case).spent < 1 and row["estimated_psnr"] and "1 of 1 reached" in str(result)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), KeyboardInterrupt()])
def test_a_failure_in_the_second_run_loses_only_the_audit(error, monkeypatch):
    def decode(stock, *args, **kwargs):
        decodings.append(1)
        if len(decodings) > 1:
            raise error
        return stock(*args, **kwargs)

    case, decodings, generator = build("sd"), [], torch.Generator().manual_seed(0)
    stock, state = case(num_inference_steps=6, generator=generator), generator.get_state()
    monkeypatch.setattr(type(case.pipe.vae), "decode", rewritten(type(case.pipe.vae), "decode", decode))
    with cfgcache.enable(case.pipe, psnr=10, strict=True) as handle:
        if isinstance(error, Exception):
            assert np.abs(case(num_inference_steps=6, generator=generator.manual_seed(0)) - stock).max() < 1e-3
            assert "its second run ran out of memory" in str(handle.report())
        else:
            with pytest.raises(KeyboardInterrupt):
                case(num_inference_steps=6, generator=generator.manual_seed(0))
    assert torch.equal(generator.get_state(), state) and not handle.report().measured_psnr
    if isinstance(error, Exception):  # the next calls do not pay for it again
        assert report_of(case, num_inference_steps=6).spent == 1.5 and not decodings[2:]  # latents are another record
        decodings.clear()
        report = report_of(case, num_inference_steps=6, output_type="np")
        assert report.spent == 1 and "one has just failed" in str(report)


@pytest.mark.parametrize("passes", [4, STEPS + 2])
def test_a_call_that_is_cancelled_in_either_run_stops_and_is_no_measurement(passes, monkeypatch):
    def forward(stock, *args, **kwargs):
        seen.append(1)
        if len(seen) == passes:
            internals.interrupt(case.pipe)
        return stock(*args, **kwargs)

    case, seen = build("sd"), []
    monkeypatch.setattr(type(case.denoiser), "forward", rewritten(type(case.denoiser), "forward", forward))
    monkeypatch.setattr("cfgcache.integrations.diffusers.model.sources.is_tested", lambda kind: True)
    report = report_of(case)
    assert len(seen) == passes and "it was cancelled" in str(report) and not store.folder().exists()


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_beside_other_threads_the_global_generator_is_never_rewound(generator):
    case = build("sd")
    case.pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler()
    own = {"generator": generator and generator.manual_seed(0)}
    alone, state = report_of(case, {"psnr": 10, "audits": "memory"}, **own), torch.get_rng_state()
    own = {"generator": generator and generator.manual_seed(0)}
    with (
        mock.patch.object(RandomState, "restore", autospec=True, side_effect=RandomState.restore) as restore,
        ThreadPoolExecutor(1) as pool,
    ):
        beside = pool.submit(report_of, case, **own).result()
    assert [call.kwargs for call in restore.call_args_list] == [{"with_global": False}] * 2
    assert beside.measured_psnr == alone.measured_psnr != [] and torch.equal(torch.get_rng_state(), state)


def test_a_callback_may_pop_its_tensors_but_a_hook_on_the_decoder_must_not_see_two_runs():
    case = small()
    assert report_of(case, callback_on_step_end=lambda *given: {"latents": given[-1].pop("latents")}).measured_psnr
    case.pipe.vae.decoder.register_forward_hook(lambda *_: None)
    assert report_of(case, output_type="np").spent == 1


def test_a_blank_image_is_no_measurement():
    case = small()
    for weight in case.pipe.vae.decoder.parameters():
        weight.data.zero_()
    assert "its result is blank" in str(report_of(case, output_type="np"))


@pytest.mark.filterwarnings("ignore:only . steps are computed")
def test_a_step_waits_for_the_device_no_more_than_under_a_budget():
    case = small()
    report_of(case)
    with cfgcache.enable(case.pipe, psnr=10) as handle:
        target = count_ops(lambda: case(num_inference_steps=STEPS, output_type="latent"))
    with cfgcache.enable(case.pipe, budget=handle.report().spent):
        budget = count_ops(lambda: case(num_inference_steps=STEPS, output_type="latent"))
    assert target.waits == budget.waits and handle.report().passes_predicted


def compiled(case):
    case.denoiser.compile(backend="eager")


def model_offload(case):
    case.pipe.enable_model_cpu_offload(device="cpu")


@slow
@pytest.mark.parametrize(
    ("name", "set_up"),
    [
        *((name, None) for name in ("qwen-image", "sdxl-img2img", "wan2.2", "z-image", "ltx2", "cosmos3")),
        *((name, None) for name in ("modular-wan", "modular-sdxl", "flux-controlnet")),
        ("sd", model_offload),
        ("flux", lambda case: offload(case, "block")),
        ("wan", lambda case: offload(case, "sequential")),
        ("sana", compiled),
    ],
)
def test_it_works_wherever_a_budget_does(name, set_up):
    case = build(name)
    if set_up:
        set_up(case)
    stock, hooks = copy.deepcopy(case(num_inference_steps=STEPS)), len(internals.offload_hooks(case.pipe))
    with cfgcache.enable(case.pipe, psnr=1) as handle:
        audited, first = case(num_inference_steps=STEPS), handle.report()
        case(num_inference_steps=STEPS)
    assert worst_error([torch.as_tensor(audited)], [torch.as_tensor(stock)]) < 1e-3
    assert len(first.measured_psnr) == 1 and first.measured_psnr[0] > 15, first
    assert handle.report().passes_predicted and len(handle.report().estimated_psnr) == 1
    assert len(internals.offload_hooks(case.pipe)) == hooks


@slow
def test_video_and_sound_are_each_measured_and_the_worse_counts():
    def draw():
        return pipe(**bounce.inputs(torch.tensor([0])), num_inference_steps=STEPS, generator=torch.manual_seed(0))

    pipe = bounce.load()
    stock = draw()
    with cfgcache.enable(pipe, budget=0.5):
        ours = draw()
    video = each_psnr(*(as_pixels(each.frames[0], "pil")[None] for each in (ours, stock))).item()
    sound = 10 * (stock.audio.square().mean() / (ours.audio - stock.audio).square().mean()).log10().item()
    with cfgcache.enable(pipe, psnr=5) as handle:
        draw()
        assert handle.report().measured_psnr == [pytest.approx(min(video, sound), abs=0.01)]
        draw()
    (file,) = store.folder().glob("*.json")
    stored = json.loads(file.read_text())["audits"][0]["psnr"]
    assert stored == {"video": [pytest.approx(video, abs=0.01)], "sound": [pytest.approx(sound, abs=0.01)]}
    estimates = handle.report().estimated_psnr_by_output
    assert handle.report().estimated_psnr == min(estimates["sound"], estimates["video"])
