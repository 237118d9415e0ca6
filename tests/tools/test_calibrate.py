"""`cfgcache.calibrate`, on tiny pipelines. Its quality on trained models is in the benchmark."""

import copy
import gc
import itertools
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch

import cfgcache
from cfgcache.budget.entry import Score
from cfgcache.budget.psnr import MAX_PSNR
from cfgcache.integrations.diffusers import demo
from cfgcache.integrations.tools.calibrate import runner
from tests.fixtures import composed_pipelines as composed
from tests.fixtures import joint_pipelines as joint
from tests.fixtures import language
from tests.fixtures.counting import LiveBytes
from tests.fixtures.harness import build
from tests.fixtures.probes import wrapped
from tests.fixtures.profiles import STEPS, calibrated, output, psnr_of
from tests.fixtures.setups import SETUPS
from tests.fixtures.trained import SUBJECTS, prompts, psnr
from tests.sweep.assembly import assemble
from tests.sweep.test_sweep import RECIPES

pytestmark = pytest.mark.filterwarnings("ignore:cfgcache is (using the stock path|applying the budget without)")


def set_up(name):
    make, change = SETUPS[name]
    change(case := make())
    return case


def under(scheduler, name="sd", **settings):
    case = build(name)
    case.pipe.scheduler = getattr(diffusers, f"{scheduler}Scheduler")(**settings)
    return case


QUICK = {
    "batched": partial(build, "sana"),
    "sequential": joint.flux,
    "noisy flow": partial(under, "FlowMatchEulerDiscrete", "sana", stochastic_sampling=True),
}
SLOW = {
    "img2img": partial(build, "sd-img2img"),
    "two experts": partial(build, "wan2.2"),
    "video with sound": joint.ltx2,
    "lists of latents": joint.z_image,
    "ControlNet": composed.controlnet,
    "modular": composed.modular_sdxl,
    "learned variance": partial(under, "DPMSolverMultistep", "pixart-sigma", algorithm_type="sde-dpmsolver++"),
    "Heun": partial(under, "FlowMatchHeunDiscrete", "sana"),
    "bf16": lambda: joint.sd3().to("cpu", torch.bfloat16),
    "LoRA": partial(set_up, "LoRA, loaded and scaled per call"),
    "offload": partial(set_up, "Model offload"),
    "compiled": partial(set_up, "`torch.compile`, prefix and cross families"),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_the_figures_are_those_of_enable_on_the_held_out_seeds(name, tmp_path):
    case = (QUICK | SLOW)[name]()
    calibrated(case, seed=10).save(tmp_path / "a.json")
    profile = cfgcache.Profile.load(tmp_path / "a.json")
    scores, reports = zip(*(psnr_of(case, {"profile": profile}, seed) for seed in (11, 13)), strict=True)
    assert (profile.psnr, profile.worst_psnr) == pytest.approx((sum(scores) / 2, min(scores)), abs=0.02)
    assert all(each.spent == profile.budget <= 0.5 and each.expected_psnr == profile.psnr for each in reports)
    measured = {score.method: score.psnr for score in profile.entries[0].scores}
    assert profile.psnr >= measured["the default rule"] and any(method.endswith(" steps") for method in measured)
    if name not in ("LoRA", "offload"):  # where the rule is as good
        assert profile.psnr > measured["the default rule"] + 2


def test_the_baselines_are_what_the_user_would_get():
    case = joint.sd3()
    profile = calibrated(case, num_inference_steps=20, output_type="np")
    measured = {score.method: score for score in profile.entries[0].scores}
    call = {"num_inference_steps": 20, "output_type": "np"}
    assert measured["the default rule"].each[0] == pytest.approx(psnr_of(case, {"budget": 0.5}, 1, **call)[0], abs=0.02)
    stock, own = output(case, 1, **call), case.pipe.scheduler
    flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": own.config.shift}
    for method, scheduler in (("10 steps", own), ("10 steps of UniPC", diffusers.UniPCMultistepScheduler(**flow))):
        case.pipe.scheduler = scheduler
        error = (output(case, 1, num_inference_steps=10, output_type="np") - stock).square().mean()
        assert (measured[method].each[0], measured[method].budget) == pytest.approx(
            (-10 * math.log10(error), 0.5), abs=0.02
        )


def counted(case):
    rows = []

    def around(forward, arguments, _):
        rows.append(len(arguments["hidden_states"]))
        return forward(**arguments)

    return wrapped(case.pipe, around), rows


@pytest.mark.parametrize("count", [2, 3, 5, 7, 9])
def test_by_default_it_costs_eight_stock_runs_however_many_prompts_it_has(count):
    case = build("sana", num_layers=1)
    counting, rows = counted(case)
    with counting:
        profile = calibrated(case, samples=256, num_inference_steps=10, budget=count / 10, runs=None)
    assert 6.5 <= sum(rows) / (10 * 2) <= 8 and "more runs= would score more" in str(profile)
    methods = [score.method for score in profile.entries[0].scores]
    assert "the default rule" in methods and (f"{count} steps" in methods) != (
        "steps were not measured" in str(profile)
    )


def test_scales_from_numpy_get_an_entry_each():
    samples = [{"guidance_scale": scale} for scale in np.array([3.0, 7.0]).repeat(4)]
    profile = calibrated(build("sana", num_layers=1), samples=samples, num_inference_steps=4, runs=8)
    assert [entry.fitted_for.call["guidance_scale"] for entry in profile.entries] == [3, 7]


def test_more_runs_give_a_surer_figure():
    case = build("sana", num_layers=1)
    few, many = (calibrated(case, samples=32, num_inference_steps=4, runs=runs).entries[0].score for runs in (8, 40))
    assert (len(few.each), len(many.each)) == (2, 7) and 2 < few.uncertainty > 1.5 * many.uncertainty


def test_a_target_out_of_reach_runs_every_step(recwarn):
    case = build("sana", num_layers=1)
    counting, rows = counted(case)
    with counting:
        profile = calibrated(case, samples=32, num_inference_steps=10, psnr=149, runs=None)
    assert sum(rows) <= 24 * 10 * 2 and profile.budget == 1 and "149 dB is out of reach" in str(profile)
    assert any("Ask for a lower psnr" in str(warning.message) for warning in recwarn)
    assert psnr_of(case, {"profile": profile}, 5, num_inference_steps=10)[1].exact


def test_the_figure_for_a_target_is_from_samples_that_did_not_choose_its_cost(monkeypatch):
    case, score, seen = joint.sd3(), runner.Runner.score, []

    def flatter_the_search(self, method, entry, samples):
        seen.append({sample.seed for sample in samples})
        result = score(self, method, entry, samples)
        flattered = replace(result, scores=(replace(result.score, psnr=140, each=(140,) * len(samples)),))
        return flattered if seen[-1] == seen[0] else result

    monkeypatch.setattr(runner.Runner, "score", flatter_the_search)
    with pytest.warns(match="On samples that the search did not see, this profile was good for .* and not 120"):
        profile = calibrated(case, samples=6, psnr=120)
    measured = [psnr_of(case, {"profile": profile}, seed)[0] for seed in sorted(seen[-1])]
    assert not seen[0] & seen[-1] and profile.entries[0].score.each == pytest.approx(measured, abs=0.02)


@pytest.mark.slow
def test_a_denoiser_whose_first_pass_fills_a_cache_of_the_pipelines():
    case = assemble("QwenImage21", RECIPES["QwenImage21"])
    profile = calibrated(case, budget=0.75)
    assert psnr_of(case, {"profile": profile}, 1)[0] == pytest.approx(profile.entries[0].score.each[0], abs=0.02)
    assert profile.entries[0].weights


def test_a_target_is_met_at_the_lowest_cost():
    case = joint.sd3()
    profile = calibrated(case, samples=6, psnr=(target := calibrated(case, budget=3 / STEPS).entries[0].reached + 1))
    assert profile.entries[0].target == target < profile.psnr and 3 / STEPS < profile.budget <= 5 / STEPS


def test_a_baseline_that_wins_is_named(monkeypatch):
    case, measure = joint.sd3(), runner.Runner.score_shorter

    def flatter_the_solver(self, method, *arguments):
        return replace(measure(self, method, *arguments), psnr=140 * ("UniPC" in method))

    monkeypatch.setattr(runner.Runner, "score_shorter", flatter_the_solver)
    advice = "A shorter run beats this profile: 140.0 dB .* with UniPCMultistepScheduler and num_inference_steps=2,"
    with pytest.warns(match=advice) as caught:
        profile = cfgcache.calibrate(case.pipe, [case.inputs] * 4, budget=0.5, runs=24, num_inference_steps=4)
    assert str(caught[-1].message) in str(profile) and caught[-1].filename == __file__


def test_two_samples_rank_only_what_is_far_apart():
    def printed(rule):
        scores = (
            Score.of(name, 0.5, [{"images": x} for x in each]) for name, each in [("ours", (44, 50)), ("rule", rule)]
        )
        return str(replace(entry, scores=tuple(scores))).split("  rule")[1].splitlines()[0].strip()

    (entry,) = cfgcache.Profile.load(Path(__file__).parents[1] / "fixtures" / "version3.json").entries
    assert printed((47, 52.2)) == "too close to rank by 2 samples" and printed((30, 37)).startswith("33.5 dB")


def test_a_bad_fit_gives_way_to_the_default_rule():
    case = joint.sd3()
    with mock.patch(
        "cfgcache.integrations.tools.calibrate.runner.fit_weights", lambda grams: (0.1,) * (len(grams[0]) - 1)
    ):
        profile = calibrated(case, num_inference_steps=20)
    assert "this profile runs the rule" in str(profile)
    results = []
    for options in ({"profile": profile}, {"budget": 0.5}):
        with cfgcache.enable(case.pipe, strict=True, **options):
            results.append(output(case, num_inference_steps=20))
    assert torch.equal(*results)


def test_each_prompt_is_encoded_once_and_none_is_stored(tmp_path, capsys):
    pipe, calls, texts = demo.load(), [], prompts(4, 0)
    pipe.text_encoder.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    pipe(texts[0], num_inference_steps=1, **demo.SETTINGS)
    each = len(calls)
    profile = cfgcache.calibrate(pipe, texts, budget=0.5, runs=16, num_inference_steps=4, **demo.SETTINGS)
    profile.save(tmp_path / "a.json")
    assert len(calls) == each + 4 + 1  # they share one negative prompt
    saved = (tmp_path / "a.json").read_text()
    assert not any(text in saved for text in [*texts, str(demo.FOLDER)])
    assert "calibrated: 100%" in (progress := capsys.readouterr().err) and "left" in progress and len(progress) < 1500


def test_a_prompt_rewriter_samples_once_and_leaves_the_random_state_as_it_would():
    case, calls, draws = build("sana"), [], {}
    vars(case.pipe)["rewriter"] = rewriter = language.build()
    rewriter.model.register_forward_hook(lambda *_: calls.append(1))

    def rewrite(*_, **__):
        tokens = rewriter.generate(torch.tensor([[5]]), do_sample=True, min_new_tokens=3, max_new_tokens=3)
        draws.setdefault(torch.initial_seed(), set()).add((*tokens[0].tolist(), torch.rand(1).item()))

    case.pipe.check_inputs = rewrite
    calibrated(case, num_inference_steps=4)
    assert len(calls) == 4 * 3 and [len(each) for each in draws.values()] == [1] * 4


@pytest.mark.slow
def test_an_input_image_is_encoded_once():
    case, calls = build("wan-image"), []
    for encoder in (next(case.pipe.image_encoder.children()), case.pipe.vae.quant_conv):
        encoder.register_forward_hook(lambda *_: calls.append(1))
    calibrated(case, num_inference_steps=4)
    assert len(calls) == 2  # the samples share their image


@pytest.mark.parametrize("interrupted_at", [None, 1, 25])
def test_the_pipeline_is_left_as_it_was(interrupted_at):
    """PAG swaps its processors for the length of a call."""
    case, passes = set_up("PAG"), []
    handle = cfgcache.enable(case.pipe, budget=0.9)

    def state():
        parts = case.pipe, case.pipe.scheduler, *case.denoiser.modules(), case.pipe.vae, type(case.pipe.scheduler)
        return [{key: id(value) for key, value in vars(part).items()} for part in parts], case.denoiser.attn_processors

    def interrupt(*_):
        passes.append(1)
        if len(passes) == interrupted_at:
            raise KeyboardInterrupt

    case.denoiser.conv_out.register_forward_hook(interrupt)
    copy.copy(case.pipe.scheduler)  # Python notes `__slotnames__` on a class at its first copy
    before, random_state = state(), torch.get_rng_state()
    try:
        calibrated(case, num_inference_steps=4)
    except KeyboardInterrupt:
        assert len(passes) == interrupted_at
    else:
        assert interrupted_at is None
    assert state() == before and torch.equal(torch.get_rng_state(), random_state) and not handle.report().passes


def test_ctrl_c_while_the_models_are_being_offloaded_leaves_them_hooked():
    case = set_up("Model offload")
    stock, moves = type(case.pipe).to, []

    def to(pipe, *arguments, **keywords):
        moves.append(1)
        if len(moves) == 2:
            raise KeyboardInterrupt
        return stock(pipe, *arguments, **keywords)

    with mock.patch.object(type(case.pipe), "to", to), pytest.raises(KeyboardInterrupt):
        calibrated(case)
    assert case.denoiser._hf_hook in [each.hook for each in case.pipe._all_hooks]


def test_blank_images_are_not_scored():
    case = build("sd")

    def check(image, *_):
        return (image * 0 - 1 if torch.initial_seed() in blanked else image), None

    case.pipe.run_safety_checker, blanked = check, {3}
    profile = calibrated(case, samples=6, num_inference_steps=4, output_type="np")
    assert "mean of 2 samples that the fit did not see, without 1 that" in str(profile)
    assert max(profile.entries[0].score.each) < MAX_PSNR
    blanked.add(1)
    with pytest.raises(ValueError, match="stock's images are blank"):
        calibrated(case, num_inference_steps=4, output_type="np")


@pytest.mark.exhaustive
def test_memory_does_not_pile_up_on_the_device():
    """A GPU would hold the tensors of the latents' full size. All else that is kept is bytes, or 32,768 points."""
    case = joint.sd3(size=128, prompt=(3,) * 256, negative=(3,) * 256, num_layers=1)

    def peak(call):
        held = []
        hook = case.denoiser.register_forward_hook(lambda *_: held.append(live.now))
        with LiveBytes() as live:
            call()
        hook.remove()
        return max(held)

    gc.disable()
    try:
        extra = peak(partial(calibrated, case, num_inference_steps=6)) - peak(partial(output, case))
    finally:
        gc.enable()
    assert extra < 24 * output(case).float().nbytes


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"budget": None}, ValueError, "give either budget"),
        ({"psnr": 30, "budget": 0.5}, ValueError, "give either budget"),
        *(({"budget": value}, ValueError, "above 0 and below 1") for value in (0, 1, math.nan)),
        *(({"psnr": value}, ValueError, "above 0 and finite") for value in (-3, math.inf)),
        ({"budget": "0.5"}, TypeError, "must be a number"),
        ({"budget": 0.2}, ValueError, "fewer than 2 of 8 steps"),
        ({"samples": 3}, ValueError, "4 to 256 prompts, got 3"),
        ({"samples": 257}, ValueError, "4 to 256 prompts, got 257"),
        ({"samples": "a lighthouse"}, TypeError, "must be a list"),
        ({"samples": [{}, {}, {}, None]}, TypeError, r"prompts\[3\] is a NoneType"),
        ({"samples": [{}] * 4 + [{"guidance_scale": 2.0}]}, ValueError, r"prompts\[4\] has 1: guidance_scale is 2.0"),
        ({"generator": torch.Generator()}, ValueError, "give seed="),
        ({"runs": 7}, ValueError, "a budget takes 8 runs or more, got 7"),
        ({"runs": 8, "psnr": 40}, ValueError, "a psnr takes 24 runs or more"),
        ({"runs": "8"}, TypeError, "runs must be a whole number"),
        ({"seed": 1.5}, TypeError, "seed must be"),
        *(({"num_inference_steps": steps}, ValueError, "is for 3 to 200") for steps in (2, 201)),
    ],
)
def test_bad_input_is_refused_after_a_step_at_most(arguments, error, cause):
    case = build("sana")
    counting, rows = counted(case)
    with counting, pytest.raises(error, match=cause):
        calibrated(case, **arguments)
    assert len(rows) <= 5


def unrepeatable():
    case = build("sana")
    case.denoiser.register_forward_hook(lambda _, __, output: (output[0] * (1 + next(calls)),))
    calls = itertools.count()
    return case


def with_callback(callback):
    case = build("sana")
    case.inputs["callback_on_step_end"] = callback
    return case


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (partial(set_up, "SeaCache on Wan"), "a cache of its own"),
        (composed.panorama, "does not follow the scheduler's timesteps"),
        (partial(set_up, "LoRA, re-weighted by a callback"), "the weights changed"),
        (unrepeatable, "two different predictions"),
        (partial(with_callback, lambda *given: {"latents": given[3]["latents"] + 1}), "8 of its 8 steps must run"),
        (partial(with_callback, lambda *given: {"latents": given[3]["latents"] * math.nan}), "not finite"),
    ],
)
def test_what_cannot_be_calibrated_says_why(make, cause):
    with pytest.raises(ValueError, match=f"cannot be calibrated: .*{cause}"):
        calibrated(make())


def test_a_language_model_is_refused():
    with pytest.raises(TypeError, match="expected a diffusers pipeline"):
        cfgcache.calibrate(language.build(), ["a"] * 4, budget=0.5)


@pytest.mark.slow
def test_eight_runs_of_calibrating_beat_the_rule_on_real_data():
    model = SUBJECTS["fashion"]
    stock, profile = model.draw(8, 20), model.calibrate(20, budget=0.3)
    fitted, rule = (psnr(model.budgeted(8, 20, **goal)[0], stock) for goal in ({"profile": profile}, {"budget": 0.3}))
    assert fitted > rule + 1


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", ["wan-image", "flux", "sdxl"])
def test_on_a_gpu_in_bf16(name, offload):
    case = build(name).to("cuda", torch.bfloat16)
    if offload:
        case.pipe.enable_model_cpu_offload()
    profile = calibrated(case)
    scores = [psnr_of(case, {"profile": profile}, seed)[0] for seed in (1, 3)]
    assert scores == pytest.approx(profile.entries[0].score.each, abs=0.5)


@pytest.mark.hub
def test_on_pretrained_weights_it_beats_every_rival():
    """The profile's own scores are from two samples, which cannot bear a ranking. So this draws 16 more."""
    cifar = SUBJECTS["cifar"]
    profile = cfgcache.calibrate(cifar.pipe, [{}] * 4, budget=0.3, runs=10, num_inference_steps=20)
    ours, report = cifar.budgeted(16, 20, profile=profile)
    rivals = cifar.budgeted(16, 20, budget=0.3)[0], cifar.draw(16, 6), cifar.draw(16, 6, pipe=cifar.using("UniPC"))
    stock = cifar.draw(16, 20)
    assert report.spent == pytest.approx(0.3)
    assert psnr(ours, stock) > max(psnr(rival, stock) for rival in rivals) + 3
