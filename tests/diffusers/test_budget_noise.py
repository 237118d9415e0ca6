"""A budget with a sampler that adds noise: one pass at the mean of a window, or a hold where that is not safe."""

from unittest import mock

import diffusers
import pytest
import torch

import cfgcache
from cfgcache.budget.windows import Windows
from tests.diffusers.test_offloaded import TABLES
from tests.fixtures import composed_pipelines as composed
from tests.fixtures.harness import build, predictions, worst_error
from tests.fixtures.probes import NOT_EXACT, budgeted, wrapped
from tests.fixtures.profiles import calibrated, output
from tests.fixtures.trained import FLOW, SDE, SUBJECTS, psnr

pytestmark = [pytest.mark.filterwarnings("ignore:the sampler adds noise"), pytest.mark.filterwarnings(NOT_EXACT)]

WINDOWS, HELD = "noisy steps averaged", "last estimate reused in noisy steps"


def holding():
    return mock.patch.object(Windows, "query", return_value=None)


def ancestral(case):
    case.pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler()
    return case


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["Euler ancestral", "DPM++ SDE"])
def test_on_a_trained_model_it_comes_closer_than_a_hold(sampler):
    subject = SUBJECTS["epsilon"]
    pipe = subject.using(sampler)
    stock = subject.draw(6, 40, pipe=pipe)
    ours, report = subject.budgeted(6, 40, pipe, budget=0.5)
    with holding():
        held = subject.budgeted(6, 40, pipe, budget=0.5)[0]
    assert WINDOWS in report.applied and psnr(ours, stock) > psnr(held, stock) + 3


def test_only_the_noisy_channels_are_averaged_and_the_timestep_is_one_of_the_windows():
    case, asked, given = ancestral(build("sd-inpaint")), [], []
    case.denoiser.register_forward_pre_hook(lambda _, args: given.append((args[0].clone(), float(args[1]))))

    def note(forward, arguments, _):
        asked.append((arguments["sample"].clone(), float(arguments["timestep"])))
        return forward(**arguments)

    with wrapped(case.pipe, note):
        steps = budgeted(case, 0.3, num_inference_steps=30)[1].steps
    computed = [index for index, kind in enumerate(steps) if kind == "F"]
    moved = 0
    for before, index, (latents, time) in zip([-1, *computed], computed, asked, strict=False):
        assert torch.equal(latents[:, 4:], given[index][0][:, 4:]) and latents.shape[1] == 9
        assert time in [each for _, each in given[before + 1 : index + 1]]
        moved += time != given[index][1] and not torch.equal(latents, given[index][0])
    assert moved >= 2


def test_a_controlnets_residuals_belong_to_the_step_so_it_holds():
    report = budgeted(ancestral(composed.controlnet()))[1]
    assert HELD in report.applied and report.controlnet_passes_skipped == report.passes


def test_guidance_alone_holds():
    assert HELD in budgeted(ancestral(build("sd")), 0.75, "guidance")[1].applied


def test_a_sampler_that_draws_all_its_noise_anew_gets_just_a_hold():
    case = build("sana")
    case.pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    torch.manual_seed(0)  # Sana does not hand this scheduler its generator
    with holding():
        held = budgeted(case)[0]
    torch.manual_seed(0)
    assert worst_error(budgeted(case)[0], held) == 0


def test_packing_and_tables_serve_the_windows_pass():
    class Solver(diffusers.DPMSolverMultistepScheduler):
        def set_timesteps(self, steps=None, device=None, sigmas=None, mu=None):
            super().set_timesteps(steps or len(sigmas), device)

    def drawn(**options):
        with cfgcache.enable(case.pipe, budget=0.4, strict=True, **options) as handle:
            return predictions(case, num_inference_steps=20), handle.report()

    case = build("flux")
    case.pipe.scheduler = Solver(**FLOW, **SDE)
    (expected, _), (got, report) = drawn(pack=False, tables=False), drawn(pack=True, tables=True)
    assert WINDOWS in report.applied and report.passes_packed >= 6 and not report.fallbacks
    assert TABLES in report.applied and worst_error(got, expected) < 1e-4


def test_a_sample_does_not_depend_on_its_batch():
    def drawn(rows):
        generators = [torch.Generator().manual_seed(row) for row in rows]
        inputs = {name: x[rows] for name, x in case.inputs.items() if torch.is_tensor(x)}
        with cfgcache.enable(case.pipe, budget=0.4):
            return case(**inputs, num_inference_steps=20, generator=generators, output_type="latent")[-1]

    case = ancestral(build("sd", prompt=(7, 7), negative=(7, 7)))
    together, alone = torch.as_tensor(drawn([0, 1])), torch.as_tensor(drawn([1]))
    assert (together - alone).norm() < 1e-4 * alone.norm()


def test_a_new_profile_is_fitted_after_windows():
    case = ancestral(build("sd"))
    profile = calibrated(case, runs=8, num_inference_steps=16)
    with cfgcache.enable(case.pipe, profile=profile, strict=True):
        ours = output(case, num_inference_steps=16)
        with holding():
            assert profile.entries[0].predictor == "windows" and not torch.equal(
                output(case, num_inference_steps=16), ours
            )
