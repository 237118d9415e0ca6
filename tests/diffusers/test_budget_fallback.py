"""Where a budget spends more than it was given, and says so."""

import inspect
import sys
from dataclasses import replace
from types import SimpleNamespace

import diffusers
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig

import cfgcache
from cfgcache.integrations.diffusers.layers.budget import sampler
from tests.fixtures import joint_pipelines as joint
from tests.fixtures.harness import build, worst_error
from tests.fixtures.probes import NOT_EXACT, budgeted, frozen, stock, wrapped
from tests.fixtures.profiles import calibrated, output

pytestmark = pytest.mark.filterwarnings(NOT_EXACT)


def assert_spends_all(case, reason, budget=0.5, predict="all", **changes):
    expected = stock(case, **changes)
    with pytest.warns(cfgcache.FallbackWarning, match=f"more than the budget: .*{reason}"):
        got, report = budgeted(case, budget, predict, **changes)
    assert worst_error(got, expected) < 1e-4 and report.spent >= 1 and reason in str(report)
    strict = cfgcache.enable(case.pipe, budget=budget, predict=predict, strict=True)
    with strict, pytest.raises(cfgcache.FallbackError, match=reason):
        stock(case, **changes)


def test_a_prompt_that_changes_at_every_step_is_never_predicted():
    changes = {
        "callback_on_step_end": lambda pipe, step, time, tensors: {"prompt_embeds": -tensors["prompt_embeds"]},
        "callback_on_step_end_tensor_inputs": ["prompt_embeds"],
    }
    assert_spends_all(build("sd"), "encoder_hidden_states changed", **changes)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_run_of_two_steps_is_exact(steps):
    assert_spends_all(joint.flux(), f"a run of {steps} step", budget=0.4, num_inference_steps=steps)


@pytest.mark.parametrize(("steps", "budget", "computed"), [(4, 0.75, 3), (8, 0.65, 5), (24, 0.01, 2)])
def test_with_few_computed_steps_it_says_that_a_shorter_run_may_win(steps, budget, computed):
    with pytest.warns(cfgcache.FallbackWarning) as caught:
        report = budgeted(joint.sd3(), budget, num_inference_steps=steps)[1]
    assert report.passes == computed and f"only {computed} steps are computed, so a shorter run" in str(report)
    assert str(caught[-1].message) in report.notes and bool(report.fallbacks) == (budget == 0.01)


def test_six_of_eight_steps_need_no_warning():
    with cfgcache.enable((case := joint.sd3()).pipe, budget=0.75, strict=True) as handle:
        case(num_inference_steps=8)
    assert handle.report().spent == 0.75 and not handle.report().notes


def test_guidance_under_a_multistep_solver_keeps_more_steps():
    with pytest.warns(cfgcache.FallbackWarning, match="needs 18 of them in full with predict"):
        assert budgeted(build("wan"), 0.65, "guidance", num_inference_steps=40)[1].passes == 40 + 18


class Negating(diffusers.FlowMatchEulerDiscreteScheduler):
    def step(self, model_output, timestep, sample, return_dict):
        return super().step(-model_output, timestep, sample, return_dict=False)


class Clipping(diffusers.FlowMatchEulerDiscreteScheduler):
    def step(self, model_output, timestep, sample, return_dict):
        return super().step(model_output.clamp(-3, 3), timestep, sample, return_dict=False)


class Remembering(diffusers.FlowMatchEulerDiscreteScheduler):
    def step(self, model_output, timestep, sample, return_dict):
        self.memory.steps += 1
        return super().step(model_output, timestep, sample, return_dict=False)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Negating, "does not move its latents as"),
        (Clipping, "is not linear"),
        (Remembering, "keeps an object in memory"),
    ],
)
def test_a_scheduler_that_a_dry_run_cannot_read(kind, reason):
    case = joint.flux()
    case.pipe.scheduler = kind()
    if kind is Remembering:
        case.pipe.scheduler.memory = SimpleNamespace(steps=0)
    assert_spends_all(case, f"{kind.__name__} {reason}")


def test_a_copy_of_a_solver_under_another_name_gets_its_budget():
    """Wan's repository ships such a copy of UniPC."""
    case = build("wan")
    expected, _ = budgeted(case)
    source = inspect.getsource(sys.modules[type(case.pipe.scheduler).__module__])
    copy = {"__name__": "wan.solvers"}
    exec(source.replace("from ..", "from diffusers.").replace("from .", "from diffusers.schedulers."), copy)
    case.pipe.scheduler = copy["UniPCMultistepScheduler"].from_config(case.pipe.scheduler.config)
    got, report = budgeted(case)
    assert worst_error(got, expected) < 1e-4 and report.spent == 0.5 and not report.fallbacks


def test_a_subclass_that_steps_as_its_base_does_is_known():
    case = joint.flux()
    expected = budgeted(case)[0]
    case.pipe.scheduler = type("Mine", (type(case.pipe.scheduler),), {}).from_config(case.pipe.scheduler.config)
    got, report = budgeted(case)
    assert worst_error(got, expected) == 0 and report.spent == 0.5


def test_guidance_with_one_branch_runs_every_pass():
    assert_spends_all(joint.flux(true_cfg_scale=1.0), "no unconditional branch", 0.9, "guidance")


@pytest.mark.parametrize("steps", [2, 8, 10, 11, 12, 14])
@pytest.mark.parametrize("budget", [0.2, 0.7, 0.99])
@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
def test_guidance_never_costs_more_than_stock(steps, budget):
    case = joint.sd3()
    with frozen(case.pipe) as rows:
        report = budgeted(case, budget, "guidance", num_inference_steps=steps)[1]
    assert report.spent == sum(rows) / (2 * steps) <= 1


def test_a_block_cache_keeps_every_pass():
    case = joint.flux()
    case.denoiser.enable_cache(FirstBlockCacheConfig(0.2))
    assert_spends_all(case, "a cache of its own")


def test_added_noise_with_a_negated_output():
    case = joint.lumina2()
    case.pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    assert_spends_all(case, "converts the denoiser's input or output")


def test_a_denoiser_that_mixes_its_rows_is_not_shrunk():
    case = joint.cogvideox()
    with wrapped(case.pipe, lambda forward, given, _: (forward(**given)[0] + len(given["hidden_states"]),)):
        assert_spends_all(case, "cannot be run without the others", 0.75, "guidance")


def test_a_denoiser_that_refuses_one_branch_costs_what_stock_does():
    case = joint.cogvideox()
    with wrapped(case.pipe, lambda forward, given, _: (given["hidden_states"][1], forward(**given))[1]):
        assert_spends_all(case, "cannot be run without the others", 0.75, "guidance")
        with pytest.warns(cfgcache.FallbackWarning):
            assert budgeted(case, 0.75, "guidance")[1].spent == 1


def test_an_output_that_is_not_a_tensor():
    case = joint.cogvideox()
    with wrapped(case.pipe, lambda forward, arguments, _: (*forward(**arguments), object())):
        assert_spends_all(case, "which cannot be predicted")


def test_perturbed_attention_is_not_shrunk():
    case = build("sd")
    case.pipe = diffusers.StableDiffusionPAGPipeline(**case.pipe.components, requires_safety_checker=False)
    assert_spends_all(case, "may count on having every branch", 0.75, "guidance", pag_scale=3.0)
    assert budgeted(case, pag_scale=3.0)[1].spent == 0.5


def test_a_loop_past_the_limit_runs_every_pass(monkeypatch):
    monkeypatch.setattr("cfgcache.integrations.diffusers.layers.budget.sampler.MAX_PLANNED_STEPS", 3)
    assert_spends_all(joint.sd3(), "the loop has 4 steps, and at most 3", num_inference_steps=4)


def euler_case(**inherited):
    case = build("sd")
    case.pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config({"steps_offset": 1} | inherited)
    return case


def test_an_inherited_setting_changes_neither_the_image_nor_which_profile_fits():
    fresh, inheriting = euler_case(), euler_case(algorithm_type="sde-dpmsolver++")
    assert worst_error(*(budgeted(case, num_inference_steps=12)[0] for case in (inheriting, fresh))) == 0
    profile = calibrated(euler_case(algorithm_type="dpmsolver++"), runs=8)
    with cfgcache.enable(fresh.pipe, profile=profile, strict=True) as handle:
        handle.add(inheriting.pipe)
        assert torch.equal(output(inheriting), output(fresh))


@pytest.mark.parametrize("inherited", [{"algorithm_type": "sde-dpmsolver++"}, {"use_flow_sigmas": True}])
def test_a_profile_that_was_fitted_under_an_inherited_setting_gives_the_same_image(inherited, monkeypatch):
    case = euler_case(**inherited)

    def drawn():
        with cfgcache.enable(case.pipe, profile=profile, strict=True):
            return output(case)

    with monkeypatch.context() as patch:  # as the release that took every key for the scheduler's own
        for module in ("sampler", "setting"):
            path = f"cfgcache.integrations.diffusers.layers.budget.{module}.own_config"
            patch.setattr(path, lambda scheduler: dict(scheduler.config))
        if "algorithm_type" in inherited:  # and so took it for noisy, and held its estimates
            patch.setattr(sampler, "probe_scheduler", lambda _, start, form, *__, **___: replace(form, noisy=True))
        profile = cfgcache.Profile(tuple(replace(x, weights_digest="") for x in calibrated(case, runs=8).entries))
        expected = drawn()
    assert torch.equal(drawn(), expected)


@pytest.mark.filterwarnings("ignore:the sampler adds noise")
def test_kdpm2_ancestral_gets_a_budget():
    case = build("sd")
    settings = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    case.pipe.scheduler = diffusers.KDPM2AncestralDiscreteScheduler(**settings, timestep_spacing="leading")
    assert budgeted(case, num_inference_steps=10)[1].spent == 9 / 19
