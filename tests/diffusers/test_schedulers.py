"""What a dry run reads from a scheduler, against a run of the scheduler itself."""

import copy
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch

from cfgcache.integrations.common.fallback import Unsupported
from cfgcache.integrations.diffusers.layers.budget import dry_run
from cfgcache.integrations.diffusers.layers.budget.sampler import Sampler
from cfgcache.integrations.tools.schedulers import scheduler_like

FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
SOLVERS = [
    ("UniPCMultistep", FLOW),
    ("UniPCMultistep", {"solver_order": 3, "prediction_type": "v_prediction"}),
    ("DPMSolverMultistep", {"use_karras_sigmas": True}),
    ("DPMSolverMultistep", FLOW),
    ("DPMSolverSinglestep", {"lower_order_final": True}),
    ("DEISMultistep", {}),
    ("PNDM", {"skip_prk_steps": True}),
    ("HeunDiscrete", {}),
    ("KDPM2Discrete", {}),
    ("FlowMatchHeunDiscrete", {}),
]


def started(name, settings, steps=12):
    scheduler = getattr(diffusers, f"{name}Scheduler")(**settings)
    scheduler.set_timesteps(steps)
    return scheduler, Sampler(None, scheduler, {"timestep": scheduler.timesteps[0]}, None).loop


@pytest.mark.parametrize(("name", "settings"), SOLVERS)
def test_the_response_gives_what_the_denoiser_is_shown(name, settings):
    scheduler, loop = started(name, settings)
    velocities = torch.randn(len(loop.steps), 1, 1, 1, 5)
    sample, shown = torch.zeros(1, 1, 1, 5), []
    for step, timestep in zip(loop.steps, scheduler.timesteps, strict=True):
        given = scheduler.scale_model_input(sample, timestep) if hasattr(scheduler, "scale_model_input") else sample
        shown.append(given * (1 if "flow" in loop.prediction else np.hypot(step.noise_level, 1 - step.noise_level)))
        of_latents, of_velocity = loop.output_mix(step)
        sample = scheduler.step(of_latents * shown[-1] + of_velocity * velocities[step.place], timestep, sample)[0]
    expected = loop.response[:-1] @ velocities.flatten(1).numpy()
    assert np.abs(torch.stack(shown).flatten(1).numpy() - expected).max() < 1e-4
    # A steady velocity carries any solver along the noise levels.
    levels = np.array([step.noise_level for step in loop.steps])
    assert loop.response[:-1].sum(1) == pytest.approx(levels - levels[0], abs=0.02)


@pytest.mark.parametrize(("name", "settings"), SOLVERS)
def test_measuring_leaves_the_scheduler_and_the_random_state_as_they_were(name, settings):
    scheduler = getattr(diffusers, f"{name}Scheduler")(**settings)
    scheduler.set_timesteps(7)
    before, random_state = repr(vars(copy.deepcopy(scheduler))), torch.get_rng_state()
    assert Sampler(None, scheduler, {"timestep": scheduler.timesteps[0]}, None).loop.response is not None
    assert repr(vars(scheduler)) == before and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("name", "settings"), [*SOLVERS, ("PNDM", {})])
def test_a_solver_is_measured_alike_after_an_earlier_loop(name, settings):
    scheduler, first = started(name, settings)
    sample = torch.ones(1, 2, 3, 3)
    for timestep in scheduler.timesteps:
        sample = scheduler.step(torch.ones_like(sample), timestep, sample)[0]
    scheduler.set_timesteps(12)
    dry_run.probe_once.cache_clear()
    second = Sampler(None, scheduler, {"timestep": scheduler.timesteps[0]}, None).loop
    assert np.array_equal(second.response, first.response)


def test_runge_kutta_steps_from_an_input_image_are_refused():
    scheduler, _ = started("PNDM", {})
    with pytest.raises(Unsupported, match="Runge-Kutta"):
        Sampler(None, scheduler, {"timestep": scheduler.timesteps[-5]}, None)


def test_a_solver_that_is_under_way_is_measured_from_there_on():
    scheduler, whole = started("DPMSolverMultistep", {})
    scheduler.step(torch.ones(1, 2, 3, 3), scheduler.timesteps[0], torch.ones(1, 2, 3, 3))
    held = scheduler.model_outputs[-1].clone()
    rest = Sampler(None, scheduler, {"timestep": scheduler.timesteps[1]}, None).loop
    assert rest.higher_order and rest.steps[0].noise_level == whole.steps[1].noise_level
    assert torch.equal(scheduler.model_outputs[-1], held) and scheduler.step_index == 1


@pytest.mark.parametrize(
    ("name", "settings", "step", "noisy", "higher_order"),
    [
        ("EulerDiscrete", {}, {}, False, False),
        ("EulerDiscrete", {}, {"s_churn": 2.0}, True, False),
        ("FlowMatchEulerDiscrete", {}, {"s_churn": 2.0}, False, False),  # it takes that, and ignores it
        ("FlowMatchEulerDiscrete", {"stochastic_sampling": True}, {}, True, False),
        ("FlowMatchLCM", {}, {}, True, False),
        ("DDIM", {"thresholding": True}, {}, False, False),
        ("DDIM", {}, {"eta": 0.3}, True, False),
        ("DDPM", {"variance_type": "learned_range"}, {}, True, False),
        ("LCM", {}, {}, True, False),
        ("TCD", {}, {"eta": 0.0}, False, False),
        ("TCD", {}, {}, True, False),
        ("EulerAncestralDiscrete", {}, {}, True, False),
        ("DPMSolverMultistep", {"solver_order": 1}, {}, False, False),
        ("DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++"}, {}, True, True),
        ("DPMSolverSDE", {}, {}, True, True),
        ("SASolver", {}, {}, True, True),
        ("PNDM", {"skip_prk_steps": True}, {}, False, True),
        ("LMSDiscrete", {}, {}, False, True),
    ],
)
@pytest.mark.parametrize("steps", [4, 25])
def test_a_dry_run_tells_the_kind_of_sampler(name, settings, step, noisy, higher_order, steps):
    scheduler = getattr(diffusers, f"{name}Scheduler")(**settings)
    scheduler.set_timesteps(steps)
    random_state = torch.get_rng_state()
    loop = Sampler(None, scheduler, {"timestep": scheduler.timesteps[0], **step}, None).loop
    assert (loop.noisy, loop.higher_order) == (noisy, higher_order)
    assert (loop.response is None) == (not noisy and not higher_order)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_schedule_is_run_dry_once():
    started("UniPCMultistep", {}, steps=9)
    with mock.patch.object(dry_run, "probe", side_effect=AssertionError):
        assert started("UniPCMultistep", {}, steps=9)[1].higher_order


@pytest.mark.parametrize("ends_clean", [True, False])
def test_the_last_step_ends_where_the_scheduler_does(ends_clean):
    scheduler, loop = started("DDIM", {"set_alpha_to_one": ends_clean, "steps_offset": 1})
    power = scheduler.final_alpha_cumprod.item()
    end = (1 - power) ** 0.5 / ((1 - power) ** 0.5 + power**0.5)
    assert loop.steps[-1].noise_level - loop.steps[-1].size == pytest.approx(end, abs=1e-6)


def described(scheduler):
    scheduler.set_timesteps(12)
    sampler = Sampler(None, scheduler, {"timestep": scheduler.timesteps[0]}, None)
    return sampler.loop


@pytest.mark.parametrize("name", ["EulerDiscrete", "DDIM", "UniPCMultistep", "FlowMatchEulerDiscrete", "PNDM"])
@pytest.mark.parametrize(
    "setting",
    [
        {"algorithm_type": "sde-dpmsolver++"},
        {"use_flow_sigmas": True, "prediction_type": "flow_prediction"},
        {"solver_order": 3},
        {"stochastic_sampling": True},
        {"invert_sigmas": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_counts_only_for_a_scheduler_that_reads_it(name, setting):
    kind = getattr(diffusers, f"{name}Scheduler")
    if not setting.keys() <= kind().config.keys():
        setting = dict([next(iter(setting.items()))])
    read = {name: value for name, value in setting.items() if name in kind().config}
    assert described(kind.from_config(setting)) == described(kind(**read))


def test_another_scheduler_follows_the_settings_that_the_models_own_reads():
    own = diffusers.FlowMatchEulerDiscreteScheduler.from_config(FLOW | {"shift": 5.0})
    assert scheduler_like(own, "UniPC").config.flow_shift == 5.0


def test_a_subclass_reads_its_bases_settings():
    class Mine(diffusers.DPMSolverMultistepScheduler):
        def __init__(self):
            super().__init__(algorithm_type="sde-dpmsolver++")

    assert described(Mine()).noisy


@pytest.mark.parametrize("name", ["KDPM2AncestralDiscrete", "KDPM2Discrete"])
@pytest.mark.parametrize("spacing", ["linspace", "leading", "trailing"])
@pytest.mark.parametrize("karras", [False, True])
def test_a_level_that_rises_by_rounding_is_held(name, spacing, karras):
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    for steps in (4, 20, 50):
        _, loop = started(name, betas | {"timestep_spacing": spacing, "use_karras_sigmas": karras}, steps)
        assert len(loop.steps) == 2 * steps - 1 and min(step.size for step in loop.steps) >= 0


@pytest.mark.parametrize("name", ["DDIM", "FlowMatchEulerDiscrete"])
def test_a_level_that_truly_rises_is_refused(name):
    scheduler, _ = started(name, {})
    scheduler.timesteps[3] = scheduler.timesteps[2] + 1
    if hasattr(scheduler, "sigmas"):
        scheduler.sigmas[3] = scheduler.sigmas[2] + 0.001
    with pytest.raises(Unsupported, match="do not fall"):
        Sampler(None, scheduler, {"timestep": scheduler.timesteps[0]}, None)


@pytest.mark.parametrize(("name", "settings"), [("FlowMatchEulerDiscrete", {}), ("UniPCMultistep", FLOW)])
def test_a_loop_past_the_limit_is_refused_before_it_is_measured(name, settings, monkeypatch):
    measured = []
    monkeypatch.setattr(f"{Sampler.__module__}.probe_scheduler", lambda *given, **_: measured.append(given) or given[2])
    with pytest.raises(Unsupported, match="has 1,201 steps, and at most 1,200"):
        started(name, settings, 1201)
    assert not measured and len(started(name, settings, 1200)[1].steps) == 1200
