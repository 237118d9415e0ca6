"""A budget on every shape of loop. With frozen denoisers its predictions must be stock's."""

from functools import partial

import diffusers
import pytest
import torch

import cfgcache
from tests.fixtures import composed_pipelines as composed
from tests.fixtures import joint_pipelines as joint
from tests.fixtures.harness import CASES, ONE_PER_FAMILY, build, worst_error
from tests.fixtures.probes import NOT_EXACT, STEPS, at_step, budgeted, frozen, stock, wrapped

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(NOT_EXACT),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

TWO = {"prompt": (7, 5), "negative": (3, 2)}
GUIDED = {
    "qwen-image": partial(joint.qwen_image, **TWO),
    "flux": joint.flux,
    "flux-kontext": partial(joint.flux, pipeline="FluxKontextPipeline"),
    "sd3": partial(joint.sd3, **TWO),
    "z-image": partial(joint.z_image, **TWO),
    "ltx2": joint.ltx2,
    "ideogram4": joint.ideogram4,
    "lumina2": joint.lumina2,
    "cogvideox": joint.cogvideox,
    "hunyuan-video": joint.hunyuan_video15,
    "controlnet": composed.controlnet,
    "instruct-pix2pix": composed.instruct_pix2pix,
    "modular-sdxl": composed.modular_sdxl,
    **{name: partial(build, name) for name in [*ONE_PER_FAMILY, "ltx-image", "wan2.2-5b-image"]},
}
UNGUIDED = {
    "flux-distilled": partial(joint.flux, true_cfg_scale=1.0),
    "dit": composed.dit,  # guided, but it hands its scheduler both branches
    "unconditional": partial(composed.ddpm, pipeline="DDIMPipeline"),
}


@pytest.mark.parametrize("name", [*GUIDED, *UNGUIDED])
def test_whole_steps_are_skipped(name, device):
    case = (GUIDED | UNGUIDED)[name]().to(device, torch.float32)
    with frozen(case.pipe) as rows:
        expected, stock_rows = stock(case), rows.copy()
        rows.clear()
        got, report = budgeted(case)
    assert worst_error(got, expected) < 1e-4
    assert report.spent == sum(rows) / sum(stock_rows) == 0.5 and not report.restarts
    assert report.passes == report.passes_predicted == len(rows)


@pytest.mark.parametrize("name", GUIDED)
def test_only_guidance_is_predicted(name, device):
    """What all branches share is too rough to predict, so the result is stock's only if one of them always runs."""
    case = GUIDED[name]().to(device, torch.float32)
    with frozen(case.pipe, drift=0.3) as rows:
        expected, stock_rows = stock(case), rows.copy()
        assert worst_error(budgeted(case, 0.75)[0], expected) > 1e-2
        rows.clear()
        got, report = budgeted(case, 0.75, "guidance")
    assert worst_error(got, expected) < 1e-4
    assert 0.72 < report.spent == sum(rows) / sum(stock_rows) <= 0.75


@pytest.mark.parametrize(("name", "row"), [("sd3", 1), ("z-image", 0), ("instruct-pix2pix", 0), ("ltx-image", 1)])
def test_the_branch_that_always_runs_is_the_conditional_one(name, row):
    case, seen = GUIDED[name](), []

    def around(forward, arguments, _):
        seen.append(arguments.get("cap_feats") or list(arguments["encoder_hidden_states"]))
        return forward(**arguments)

    with wrapped(case.pipe, around):
        budgeted(case, 0.75, "guidance")
    alone = min(seen, key=len)
    assert len(alone) < len(seen[0]) and all(map(torch.equal, alone, seen[0][row * len(alone) :]))


def test_the_conditional_branch_may_be_called_last():
    class Reversed(diffusers.ClassifierFreeGuidance):
        def prepare_inputs(self, data):
            return super().prepare_inputs(data)[::-1]

        def prepare_inputs_from_block_state(self, data, fields):
            return super().prepare_inputs_from_block_state(data, fields)[::-1]

    case, calls = composed.modular_sdxl(guider=Reversed(guidance_scale=5.0)), []

    def around(forward, arguments, _):
        calls.append(torch.equal(arguments["encoder_hidden_states"], case.inputs["prompt_embeds"]))
        return forward(**arguments)

    with frozen(case.pipe, drift=0.3):
        expected = stock(case)
        with wrapped(case.pipe, around):
            got, _ = budgeted(case, 0.75, "guidance")
    assert worst_error(got, expected) < 1e-4
    assert calls[:2] == [False, True] and (calls.count(True), calls.count(False)) == (STEPS, STEPS / 2)


@pytest.mark.parametrize("predict", ["all", "guidance"])
@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_it_stacks_on_the_exact_mode(name, predict):
    case = build(name)
    with wrapped(case.pipe, lambda forward, arguments, _: forward(**arguments)):
        expected, plain = budgeted(case, 0.75, predict)
    got, report = budgeted(case, 0.75, predict)
    assert worst_error(got, expected) < 1e-3  # a correction multiplies rounding too
    assert plain.caches_built == 0 and report.caches_built <= 3 and not report.fallbacks
    assert report.passes_from_cache + report.caches_built + report.passes_packed == report.passes == plain.passes


@pytest.mark.parametrize("predict", ["all", "guidance"])
def test_a_guider_that_starts_and_stops(predict):
    guider = diffusers.ClassifierFreeGuidance(guidance_scale=5.0, start=0.25, stop=0.75)
    case = composed.modular_sdxl(guider=guider)
    with frozen(case.pipe):
        got, report = budgeted(case, 0.75, predict)
        assert worst_error(got, stock(case)) < 1e-4
    assert report.restarts == {6: "a branch was added", 18: "a branch was dropped"} and report.spent < 1


def test_the_second_denoiser_starts_afresh():
    case = CASES["wan2.2"]()
    with frozen(case.pipe):
        got, report = budgeted(case)
        assert worst_error(got, stock(case)) < 1e-4
    assert list(report.restarts.values()) == ["the denoiser changed"] and report.spent <= 0.5 + 2 / STEPS


def count_calls(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize(
    "make",
    [composed.controlnet, partial(composed.controlnet, nets=2), composed.flux_controlnet],
    ids=["1", "2", "flux"],
)
def test_a_controlnet_is_skipped_with_its_step(make):
    case = make()
    net = getattr(case.pipe.controlnet, "nets", [case.pipe.controlnet])[0]
    calls = count_calls(getattr(net, "conv_in", None) or net.x_embedder)
    assert budgeted(case)[1].controlnet_passes_skipped == len(calls) == STEPS / 2


def test_a_skipped_controlnet_runs_after_all_if_the_denoiser_must():
    case = composed.controlnet()
    with frozen(case.pipe):
        for step in (12, 13, 14):  # some of which are followed by a predicted step
            callback = at_step(step, lambda pipe, _: pipe.unet.conv_out.bias.add_(0.5).numel() and None)
            before = case.denoiser.conv_out.bias.clone()
            expected = stock(case, callback_on_step_end=callback)
            case.denoiser.conv_out.bias.data.copy_(before)
            got, report = budgeted(case, callback_on_step_end=callback)
            assert worst_error(got, expected) < 1e-4 and report.restarts == {step + 1: "the weights changed"}


@pytest.mark.parametrize(
    ("changes", "skipped", "restarts"),
    [({"guess_mode": True}, False, {}), ({"control_guidance_end": 0.5}, True, {12: "conditioning_scale changed"})],
)
def test_controlnet_modes(changes, skipped, restarts):
    case = composed.controlnet()
    with frozen(case.pipe):
        got, report = budgeted(case, **changes)
        assert worst_error(got, stock(case, **changes)) < 1e-4
    assert (report.controlnet_passes_skipped > 0, report.restarts) == (skipped, restarts) and report.spent < 0.6


@pytest.mark.parametrize("budget", [0.2, 0.5])
def test_a_users_loop_over_tiles_is_left_alone(budget):
    pipe, tiles, text = build("sd").pipe, torch.randn(2, 1, 4, 8, 8), build("sd").inputs["prompt_embeds"][:1]

    @torch.no_grad()
    def loop():
        pipe.scheduler, latents = diffusers.DDIMScheduler(), list(tiles)
        pipe.scheduler.set_timesteps(STEPS)
        for time in pipe.scheduler.timesteps:
            latents = [pipe.scheduler.step(pipe.unet(x, time + 0, text)[0], time, x)[0] for x in latents]
        return torch.cat(latents)

    expected = loop()
    with cfgcache.enable(pipe, budget=budget) as handle, pytest.warns(cfgcache.FallbackWarning), handle.run():
        assert torch.allclose(loop(), expected, atol=1e-4)
    assert handle.report().exact


def test_a_loop_with_several_scheduler_steps_per_timestep_is_left_alone():
    case = composed.panorama()
    expected = stock(case)
    with pytest.warns(cfgcache.FallbackWarning, match="does not follow the scheduler's timesteps"):
        got, report = budgeted(case)
    assert worst_error(got, expected) < 1e-4 and report.spent == 1 and "step" not in vars(case.pipe.scheduler)
