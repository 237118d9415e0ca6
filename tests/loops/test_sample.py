"""`sample` on loops as researchers write them."""

import random
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from tqdm import tqdm

import cfgcache
from cfgcache.budget.placement import computed_steps
from cfgcache.budget.schedule import FLOW, Loop, steps_between
from cfgcache.integrations.loops import reading
from tests.fixtures.loops import denoised, velocity
from tests.fixtures.plain import flow_euler

pytestmark = pytest.mark.filterwarnings("ignore:the sampler adds noise")

SIGMAS = torch.linspace(1, 0, 31)
NOISE = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))


def drawn(sampler, model=velocity, x=NOISE, sigmas=SIGMAS, **keywords):
    reports = []
    keywords = {"budget": 0.4, "prediction": "flow", "on_report": reports.append} | keywords
    return cfgcache.sample(sampler, model, x.clone(), sigmas, **keywords), reports[0]


def error(sampler, ours, model=velocity, **keywords):
    stock = sampler(model, NOISE.clone(), SIGMAS, **keywords)
    return ((ours - stock).norm() / stock.norm()).item()


def ancestral(model, x, sigmas, generator=None):
    for sigma, lower in pairwise(sigmas):
        clean = x - sigma * (output := model(x, sigma))
        fresh = torch.randn(x.shape, generator=generator)
        x = (1 - lower) * clean + lower * (0.9**0.5 * (clean + output) + 0.1**0.5 * fresh)
    return x


def test_a_budget_comes_far_closer_than_a_shorter_run():
    model = mock.Mock(side_effect=velocity)
    ours, report = drawn(flow_euler, model)
    assert error(flow_euler, ours) < 0.2 * error(flow_euler, flow_euler(velocity, NOISE, torch.linspace(1, 0, 13)))
    assert (model.call_count, report.passes, report.passes_predicted, report.steps.count("F")) == (12, 12, 18, 12)
    assert report.spent == report.work == 0.4 and not report.exact and report.target == "flow_euler"


@pytest.mark.parametrize("budget", [None, 1])
def test_with_no_budget_it_is_the_plain_call(budget):
    sampler = mock.Mock(side_effect=flow_euler)
    ours, report = drawn(sampler, budget=budget)
    assert error(flow_euler, ours) == 0 and report.exact and sampler.call_count == 1


def test_an_unconditional_model_gets_the_rule_that_its_pipeline_would():
    loop = Loop(steps_between(SIGMAS.tolist()), FLOW)
    plans = {}
    for conditioned in (True, False):
        _, report = drawn(flow_euler, conditioned=conditioned)
        plans[conditioned] = {place for place, kind in enumerate(report.steps) if kind == "F"}
        assert plans[conditioned] == computed_steps(replace(loop, conditioned=conditioned), 12)
    assert plans[True] != plans[False]


def test_a_clean_estimate_gives_what_its_velocity_does():
    def euler(model, x, sigmas):
        for sigma, lower in pairwise(sigmas):
            x = x + (lower - sigma) * (x - model(x, sigma)) / sigma
        return x

    levels = 0.95 * SIGMAS
    by_estimate = drawn(euler, denoised, NOISE / 0.05, levels / (1 - levels), prediction="denoised")[0]
    torch.testing.assert_close(by_estimate, drawn(flow_euler, sigmas=levels)[0], atol=1e-3, rtol=1e-3)


def test_a_loop_that_steps_in_place_on_a_list_in_bf16():
    def sampler(model, x, sigmas):
        for sigma, lower in pairwise(sigmas):
            x += model(x.bfloat16(), sigma).mul_(lower - sigma)
        return x

    ours, report = drawn(sampler, sigmas=SIGMAS.tolist(), strict=True)
    assert report.spent == 0.4 and error(flow_euler, ours) < 0.03


def guided(model, x, sigmas, until=0.0, switch=0.0):
    """It does its own guidance, with Bagel's renormalising."""
    for sigma, lower in pairwise(sigmas):
        output = conditional = model(x, sigma, shift=0.3 if sigma > switch else -0.3)
        if sigma > until:
            output = torch.lerp(model(x, sigma, shift=0.0), conditional, 3.0)
            output = output * conditional.norm() / output.norm()
        x = x + (lower - sigma) * output
    return x


def shifted(x, sigma, shift):
    return velocity(x, sigma) + shift


@pytest.mark.parametrize(
    ("keywords", "restarts"),
    [
        ({}, {}),
        ({"until": 0.49}, {16: "a branch was added or dropped"}),
        ({"switch": 0.49}, {16: "the model's other arguments changed"}),
    ],
)
def test_each_branch_of_a_loop_that_guides_has_its_own_history(keywords, restarts):
    ours, report = drawn(guided, shifted, **keywords)
    assert report.restarts == restarts and report.spent < 0.5 and error(guided, ours, shifted, **keywords) < 0.02


def test_branches_in_one_batch():
    def batched(model, x, sigmas):
        for sigma, lower in pairwise(sigmas):
            x = x + (lower - sigma) * torch.lerp(*model(torch.cat([x, x]), sigma).chunk(2), 3.0)
        return x

    assert error(batched, drawn(batched, strict=True)[0]) < 0.02


def test_a_window_is_asked_about_only_where_no_other_argument_moves():
    def numbered(model, x, sigmas):
        steps = iter(range(len(sigmas)))
        return ancestral(lambda x, sigma: model(x, sigma, next(steps)), x, sigmas)

    def seeded_error(sampler, model):
        torch.manual_seed(0)
        ours, report = drawn(sampler, model)
        torch.manual_seed(0)
        return error(sampler, ours, model), report.applied

    by_windows, applied = seeded_error(ancestral, velocity)
    by_holding, also_applied = seeded_error(numbered, lambda x, sigma, _: velocity(x, sigma))
    assert (
        "noisy steps averaged" in applied
        and "last estimate reused in noisy steps" in also_applied
        and by_windows < 0.6 * by_holding
    )


def test_dry_runs_leave_no_trace(capsys):
    own, steps = torch.Generator().manual_seed(0), []

    def sampler(model, x, sigmas, step_callback):
        for index in tqdm(range(len(sigmas) - 1), desc="sampling"):
            x = ancestral(model, x, sigmas[index : index + 2], own) + 0 * torch.rand_like(x)
            step_callback(index + 0 * random.random() * np.random.rand())
        return x

    def states_after(run):
        own.manual_seed(0), torch.manual_seed(0), random.seed(0), np.random.seed(0)
        run(step_callback=steps.append)
        return own.get_state().tolist(), torch.get_rng_state().tolist(), random.random(), np.random.rand()

    assert states_after(partial(drawn, sampler, strict=True)) == states_after(partial(sampler, velocity, NOISE, SIGMAS))
    assert steps == 2 * list(range(30)) and capsys.readouterr().err.count(" 0/30") == 2


def with_a_scheduler(model, x, sigmas, scheduler):
    """Wan's repository sets its solver up before the loop, and calls its model by keywords."""
    for sigma, timestep in zip(sigmas, scheduler.timesteps, strict=False):
        x = scheduler.step(model(x, t=sigma), timestep, x)[0]
    return x


def popping(model, x, sigmas):
    while len(sigmas) > 1:
        x = x + (sigmas[1] - sigmas[0]) * model(img=x, timesteps=sigmas.pop(0))
    return x


def shifting(model, x, sigmas):
    return flow_euler(model, x, sigmas.pow_(0.7))


class Counting:
    steps = 0

    def __call__(self, model, x, sigmas, out):
        while self.steps < len(sigmas) - 1:
            x = flow_euler(model, x, sigmas[self.steps : self.steps + 2])
            out.append(x)
            self.steps += 1
        assert len(out) == self.steps
        return x


def unipc():
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    scheduler.set_timesteps(30)
    return with_a_scheduler, scheduler.sigmas, {"scheduler": scheduler}


@pytest.mark.parametrize(
    "make",
    [
        unipc,
        lambda: (popping, SIGMAS.tolist(), {}),
        lambda: (shifting, SIGMAS.clone(), {}),
        lambda: (Counting(), SIGMAS, {"out": []}),
    ],
)
def test_dry_runs_and_audits_leave_a_samplers_state_alone(make):
    def model(x=None, t=None, img=None, timesteps=None):
        return velocity(x, t) if img is None else velocity(img, timesteps)

    def run(**options):
        sampler, sigmas, keywords = make()
        return drawn(sampler, model, sigmas=sigmas, strict=True, **keywords, **options)

    stock = run(budget=None)[0]
    ours, report = run()
    assert report.spent == 0.4 and (ours - stock).norm() < 0.03 * stock.norm()
    ours, report = run(budget=None, psnr=30)
    assert torch.equal(ours, stock) and min(report.measured_psnr) > 45


def test_numpys_noise_is_not_followed_and_not_used_up():
    def sampler(model, x, sigmas, rng):
        return flow_euler(lambda x, sigma: model(x, sigma) + torch.tensor(rng.normal(size=x.shape)).float(), x, sigmas)

    with pytest.warns(cfgcache.FallbackWarning, match="not linear"):
        ours = drawn(sampler, rng=np.random.default_rng(0))[0]
    assert error(sampler, ours, rng=np.random.default_rng(0)) == 0


def test_callbacks_are_silenced_wherever_they_are_held(capsys):
    def sampler(model, x, sigmas, callback, on_step):
        callback("a"), on_step("b")
        return flow_euler(model, x, sigmas)

    drawn(partial(sampler, callback=print), on_step=print, strict=True)
    assert capsys.readouterr().out.split() == ["a", "b"]


SETTINGS = {"eta": 0}


def test_a_reading_does_not_outlive_the_settings_that_it_rests_on(monkeypatch):
    class Wrapper(torch.nn.Module):
        def loop(self, model, x, sigmas):
            return (ancestral if self.eta or SETTINGS["eta"] else flow_euler)(model, x, sigmas)

    wrapper, noisy = Wrapper(), []
    for wrapper.eta, eta in (0, 0), (1, 0), (0, 1):
        monkeypatch.setitem(SETTINGS, "eta", eta)
        noisy.append("noisy steps averaged" in drawn(wrapper.loop)[1].applied)
    assert noisy == [False, True, True]


def test_a_new_prompt_is_seen_beside_arguments_that_move():
    def sampler(model, x, sigmas, prompts):
        for step, (sigma, lower) in enumerate(pairwise(sigmas)):
            x = x + (lower - sigma) * model(x, sigma, prompts[step], step, torch.full([1], 3.5))
        return x

    def model(x, sigma, prompt, *_):
        return velocity(x, sigma) + prompt[0, 0]

    a, b = torch.ones(77, 64), -torch.ones(77, 64)
    assert not drawn(sampler, model, prompts=[a] * 30)[1].restarts
    assert list(drawn(sampler, model, prompts=[a] * 12 + [b] * 18)[1].restarts) == [12]
    with pytest.warns(cfgcache.FallbackWarning, match="kept restarting"):
        assert drawn(sampler, model, prompts=[a, b] * 15)[1].exact


def test_a_loop_that_sets_the_models_attributes_gets_every_pass():
    def sampler(model, x, sigmas):
        model.gain = 2
        return flow_euler(model, x, sigmas)

    def model(x, sigma):
        return model.gain * velocity(x, sigma)

    with pytest.warns(cfgcache.FallbackWarning, match="sets the model's gain"):
        assert error(sampler, drawn(sampler, model)[0], model) == 0


def test_a_schedule_is_run_dry_once_even_for_a_new_lambda():
    def with_eta(eta):
        return lambda model, x, sigmas: (ancestral if eta else flow_euler)(model, x, sigmas)

    with mock.patch.object(reading, "probe", wraps=reading.probe) as probe:
        applied = [drawn(with_eta(eta))[1].applied for eta in (0, 0, 1, 1)]
        drawn(with_eta(0), sigmas=SIGMAS**2)
    assert probe.call_count == 3 and applied[0] == applied[1] != applied[2] == applied[3]


def clipping(model, x, sigmas):
    return flow_euler(lambda x, sigma: model(x, sigma).clamp(-2, 2), x, sigmas)


def normalising(model, x, sigmas):
    return flow_euler(lambda x, sigma: (output := model(x, sigma)) / output.std(), x, sigmas)


def masking(model, x, sigmas):
    return flow_euler(lambda x, sigma: model(x, sigma) * torch.ones(16), x, sigmas)


def one_by_one(model, x, sigmas):
    return torch.cat([flow_euler(model, row, sigmas) for row in x.split(1)])


def with_timesteps(model, x, sigmas):
    return flow_euler(lambda x, sigma: model(x, 1000 * sigma), x, sigmas)


@pytest.mark.parametrize(
    ("sampler", "keywords", "reason"),
    [
        (clipping, {}, "is not linear"),
        (normalising, {}, "is not linear"),
        (masking, {}, "failed in a dry run on small latents"),
        (one_by_one, {}, "do not fall"),
        (with_timesteps, {}, "within 1 and 0"),
        (flow_euler, {"prediction": "denoised"}, 'give prediction="flow"'),
    ],
)
def test_a_loop_that_cannot_be_read_gets_every_pass(sampler, keywords, reason):
    with pytest.warns(cfgcache.FallbackWarning, match=f"{sampler.__name__} .*{reason}"):
        ours, report = drawn(sampler, **keywords)
    assert error(sampler, ours) == 0 and report.exact and report.spent == 1 and report.fallbacks
    with pytest.raises(cfgcache.FallbackError, match=reason):
        drawn(sampler, mock.Mock(side_effect=AssertionError), strict=True, **keywords)


@pytest.mark.parametrize("later", [SIGMAS[15:] ** 2, torch.cat([SIGMAS[15:], torch.zeros(3)])])
def test_a_loop_that_strays_gets_every_pass_from_then_on(later):
    def sampler(model, x, sigmas):
        x = flow_euler(model, x, sigmas[:16])
        return flow_euler(model, x, later if x.shape[1] == 16 else sigmas[15:])

    with pytest.warns(cfgcache.FallbackWarning, match="than in its dry run"):
        first, second = drawn(sampler)[1], drawn(sampler)[1]
    assert first.passes_predicted == first.steps.count(".") > 0 and len(first.steps) in (15, 30)
    assert second.exact and second.spent == 1


def test_a_model_that_returns_a_tuple_gets_every_pass():
    def sampler(model, x, sigmas):
        return flow_euler(lambda x, sigma: model(x, sigma)[0], x, sigmas)

    with pytest.warns(cfgcache.FallbackWarning, match="returns no tensor"):
        ours, report = drawn(sampler, lambda x, sigma: (velocity(x, sigma),))
    assert error(flow_euler, ours) == 0 and report.spent == 1


def test_the_sampler_can_read_the_models_attributes():
    model = partial(velocity)
    model.shift = 1.0
    assert drawn(lambda model, x, sigmas: flow_euler(model, x, sigmas**model.shift), model)[1].spent == 0.4


def test_an_error_of_the_model_is_reported_and_raised():
    reports = []
    with pytest.raises(ZeroDivisionError):
        cfgcache.sample(
            flow_euler, lambda *_: 1 / 0, NOISE, SIGMAS, budget=0.5, prediction="flow", on_report=reports.append
        )
    assert reports[0].error.startswith("ZeroDivisionError")


@pytest.mark.parametrize(
    ("changes", "kind", "cause"),
    [
        ({"sampler": "euler"}, TypeError, "sampler must be a function"),
        ({"model": None}, TypeError, "model must be a function"),
        ({"x": NOISE.long()}, TypeError, "tensor of floats"),
        ({"x": NOISE.numpy()}, TypeError, "tensor of floats"),
        ({"x": NOISE[0]}, ValueError, r"\[batch, ...\]"),
        ({"sigmas": 30}, TypeError, "1-D tensor"),
        ({"sigmas": "karras"}, TypeError, "1-D tensor"),
        ({"sigmas": SIGMAS[None]}, TypeError, "1-D tensor"),
        ({"sigmas": [1.0]}, ValueError, "one after the last"),
        ({"sigmas": SIGMAS.flip(0)}, ValueError, "must fall"),
        ({"sigmas": [1.0, float("nan"), 0.0]}, ValueError, "finite"),
        ({"sigmas": 1000 * SIGMAS}, ValueError, "are they timesteps"),
        ({"prediction": "epsilon"}, ValueError, "prediction must be"),
        ({"conditioned": "no"}, TypeError, "conditioned must be True or False"),
        ({"budget": 0}, ValueError, "budget"),
        ({"psnr": -1}, ValueError, "psnr"),
        ({"name": ""}, ValueError, "name"),
        ({"on_report": 3}, TypeError, "on_report"),
        ({"buget": 0.5}, TypeError, "flow_euler cannot be called .*buget"),
    ],
)
def test_a_bad_argument_is_refused_before_the_model_runs(changes, kind, cause):
    model = mock.Mock(side_effect=AssertionError)
    good = {"sampler": flow_euler, "model": model, "x": NOISE, "sigmas": SIGMAS, "budget": 0.5, "prediction": "flow"}
    with pytest.raises(kind, match=cause):
        cfgcache.sample(**good | changes)


def test_a_loop_past_the_limit_is_not_planned():
    with pytest.warns(cfgcache.FallbackWarning, match="takes over the 1,200"):
        assert drawn(flow_euler, sigmas=torch.linspace(1, 0, 1202))[1].exact


@pytest.mark.slow
def test_it_imports_neither_diffusers_nor_transformers():
    program = """
import sys, torch, cfgcache
def euler(model, x, sigmas):
    for sigma, lower in zip(sigmas, sigmas[1:]):
        x = x + (lower - sigma) * model(x, sigma)
    return x
cfgcache.sample(euler, lambda x, s: x.sin(), torch.randn(2, 8), torch.linspace(1, 0, 21), psnr=30, prediction="flow")
assert not {"diffusers", "transformers"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and "ran twice" in done.stderr, done.stderr
