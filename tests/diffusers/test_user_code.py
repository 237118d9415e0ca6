"""Whatever the user's code does between steps or passes, to weights or to latents, the result follows it."""

import gc
import inspect
from contextlib import nullcontext
from functools import partial
from unittest import mock

import diffusers
import pytest
import torch

import cfgcache
from cfgcache.integrations.common import changes
from cfgcache.integrations.diffusers import offload_modulation
from cfgcache.integrations.diffusers.internals import modular_blocks
from tests.fixtures import composed_pipelines as composed
from tests.fixtures import internals
from tests.fixtures.counting import probe
from tests.fixtures.harness import CASES, build, predictions, worst_error
from tests.fixtures.probes import STEPS, at_step, budgeted
from tests.fixtures.weights import offload

KEEPS = ["ltx", "sd", "wan-image", "omnigen-edit", "krea2", "lumina2", "z-image", "flux", "qwen-image"]
NO_CALLBACK = ["hunyuan-video", "flux3", *(name for name in CASES if "modular" in name)]
WRITES = {
    "in place": lambda weight: weight.data.mul_(1.1),
    "assigned": lambda weight: setattr(weight, "data", weight.data * 1.1),
    "through numpy": lambda weight: weight.detach().numpy().__imul__(1.1),
    "inference mode": lambda weight: weight.mul_(1.1),
}


def edited_in_mid_call(name, write, enabled=True):
    case = build(name)
    callback = at_step(5 if name == "ltx" else 2, lambda *_: [*map(write, case.denoiser.parameters())] and {})
    call = {"num_inference_steps": 8, "callback_on_step_end": callback}
    with cfgcache.enable(case.pipe, strict=True, tables=True) if enabled else nullcontext() as handle:
        return predictions(case, **call, output_type="latent"), handle and handle.report()


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *(("ltx", how) for how in WRITES),
        *(pytest.param(name, "in place", marks=pytest.mark.slow) for name in KEEPS[1:]),
    ],
)
def test_a_callback_writes_to_the_weights_where_no_count_shows_it(name, how):
    with torch.inference_mode(how == "inference mode"):
        expected, _ = edited_in_mid_call(name, WRITES[how], enabled=False)
        got, report = edited_in_mid_call(name, WRITES[how])
        untouched, _ = edited_in_mid_call(name, lambda weight: None, enabled=False)
    assert worst_error(got, expected) < 1e-4 < 1e-3 < worst_error(untouched, expected)
    assert report.exact and (report.passes_from_cache or "timestep layers run ahead" in report.applied)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*KEEPS, "sana", "wan", "sdxl", "sd3"])
def test_every_weight_behind_a_kept_tensor_is_watched(name):
    """One weight at a time, in a call with an edit after each step."""

    def run(enabled):
        case = build(name)
        weights = list(case.denoiser.parameters())
        edit = lambda pipe, step, *_: (weights[step % len(weights)].data.mul_(-1.5 if step % 2 else -0.7), {})[1]  # noqa: E731
        with cfgcache.enable(case.pipe, strict=True, tables=True) if enabled else nullcontext():
            return predictions(case, num_inference_steps=len(weights) + 1, callback_on_step_end=edit)

    assert worst_error(run(True), run(False)) < 1e-4


def test_edits_are_still_seen_after_a_callback_swaps_the_scheduler():
    def run(enabled):
        def callback(pipe, step, *_):
            if step == 1:
                pipe.scheduler = diffusers.DDIMScheduler()
                pipe.scheduler.set_timesteps(8)
            if step == 4:
                weight.data.mul_(2)
            return {}

        case = build("sd")
        case.pipe.scheduler = diffusers.DDPMScheduler()
        weight = case.denoiser.mid_block.attentions[0].transformer_blocks[0].attn2.to_v.weight
        with cfgcache.enable(case.pipe, strict=True) if enabled else nullcontext() as handle:
            seen = []
            case.denoiser.register_forward_hook(probe(lambda module, args, output: seen.append(output[0])))
            case(num_inference_steps=8, callback_on_step_end=callback)
        return seen, handle and handle.report().caches_built

    (expected, _), (got, built) = run(False), run(True)
    assert worst_error(got, expected) < 1e-4 and built == 2


def test_a_hook_outside_the_loop_does_not_cost_a_reading_in_each_pass():
    case = build("qwen-image")
    case.pipe.vae.register_forward_hook(lambda *_: None)
    with cfgcache.enable(case.pipe) as handle, mock.patch.object(changes, "read_state") as read:
        case()
    assert handle.report().passes_packed and not read.called


def test_a_loop_by_hand_that_merges_a_lora_into_one_branch():
    def loop(case):
        model, text = case.denoiser, [case.inputs[name] for name in ("prompt_embeds", "negative_prompt_embeds")]
        latents, seen = torch.randn(1, 16, 1, 4, 4, generator=torch.Generator().manual_seed(0)), []
        case.pipe.scheduler.set_timesteps(6)
        for step, time in enumerate(case.pipe.scheduler.timesteps):
            first = model(latents, time[None], text[0])[0]
            model.proj_out.weight.data[0, 0] += step in (3, 4)
            seen.append(first + 3 * (first - model(latents, time[None], text[1])[0]))
            model.proj_out.weight.data[0, 0] -= float(step in (3, 4))
            latents = case.pipe.scheduler.step(seen[-1], time, latents)[0]
        return seen

    case = build("wan")
    with torch.no_grad():
        expected = loop(case)
        with cfgcache.enable(case.pipe, strict=True) as handle, handle.run():
            assert worst_error(loop(case), expected) < 1e-4
    assert handle.report().passes_packed == 3


@pytest.mark.parametrize("options", [{}, {"budget": 0.5}])
@pytest.mark.parametrize("name", ["ltx", "flux", "modular-qwen-image"])
def test_without_the_users_code_no_weight_is_read(name, options):
    case = build(name)
    with cfgcache.enable(case.pipe, tables=True, **options), mock.patch.object(changes, "read_state") as read:
        case(num_inference_steps=20)
    read.assert_not_called()


@pytest.mark.parametrize(
    "name",
    [x if x in KEEPS[:2] else pytest.param(x, marks=pytest.mark.exhaustive) for x in CASES if x not in NO_CALLBACK],
)
def test_a_callback_that_only_looks_costs_no_saving(name):
    case, reports = build(name), []
    with cfgcache.enable(case.pipe, budget=0.75, tables=True, on_report=reports.append):
        is_newer = "callback_on_step_end" in inspect.signature(case.pipe.__call__).parameters
        for call in ({"callback_on_step_end" if is_newer else "callback": lambda *_: {}}, {}):
            case(num_inference_steps=STEPS, output_type="latent", **call)
    watched, plain = ((each.steps, each.caches_built, each.passes_packed, each.applied) for each in reports)
    assert watched == plain


@pytest.mark.parametrize("way", [None, "sequential"])
def test_under_a_budget_weights_written_through_data_restart_the_history(way):
    case = build("flux")
    weight = case.denoiser.proj_out.weight.data  # offloading keeps this very tensor
    callback = at_step(12, lambda *_: weight[:, 1:].mul_(1.1).numel() and None)
    assert budgeted(offload(case, way) if way else case, callback_on_step_end=callback)[1].restarts == {
        13: "the weights changed"
    }


@torch.no_grad()
def loop(pipe, texts, edit):
    pipe.scheduler.set_timesteps(STEPS)
    latents, seen = torch.ones(1, 4, 8, 8).cumsum(3).sin() * pipe.scheduler.init_noise_sigma, []
    for step, time in enumerate(pipe.scheduler.timesteps):
        x = pipe.scheduler.scale_model_input(torch.cat([latents] * 2), time)
        negative, positive = pipe.unet(x, time, texts).sample.chunk(2)
        seen.append(negative + 7.5 * (positive - negative))
        latents = pipe.scheduler.step(seen[-1], time, latents).prev_sample
        latents = edit(latents) if step == 12 else latents
    return seen


EDITS = {"replaced": torch.neg, "in place": torch.Tensor.neg_, "scaled": lambda x: 1.01 * x, "only read": torch.clone}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("where", ["by hand", "a custom pipeline"])
def test_a_loop_that_edits_the_latents_gets_what_a_callback_does(where, edit):
    case = build("sd")
    texts = torch.cat([case.inputs["negative_prompt_embeds"], case.inputs["prompt_embeds"]])
    callback = at_step(12, lambda _, tensors: {"latents": EDITS[edit](tensors["latents"])})
    expected, like = budgeted(case, latents=torch.ones(1, 4, 8, 8).cumsum(3).sin(), callback_on_step_end=callback)
    call = partial(loop, case.pipe) if where == "by hand" else case.pipe
    if where == "a custom pipeline":
        case.pipe.__class__ = type("Mine", (type(case.pipe),), {"__call__": loop})
    with cfgcache.enable(case.pipe, budget=0.5) as handle, handle.run() if where == "by hand" else nullcontext():
        got = call(texts, EDITS[edit])
    assert handle.report().restarts == ({} if edit == "only read" else {13: "the loop edited the latents"})
    assert handle.report().steps == like.steps and worst_error(got, expected) < 1e-3


def test_an_edit_that_the_denoisers_input_cannot_show_restarts_as_its_step_ends():
    case = build("sd")
    case.denoiser.register_forward_pre_hook(lambda _, args: (args[0] / 2, *args[1:]))
    with cfgcache.enable(case.pipe, budget=0.5) as handle, handle.run():
        loop(case.pipe, case.inputs["prompt_embeds"].repeat(2, 1, 1), torch.neg)
    assert handle.report().restarts == {13: "the loop edited the latents"} and "FF" in handle.report().steps[13:16]


@pytest.mark.parametrize("where", ["in the loop", "the loop itself"])
def test_a_modular_block_that_edits_the_latents(where):
    class Flip(diffusers.ModularPipelineBlocks):
        def __call__(self, components, block_state, i, t):
            block_state.latents = -block_state.latents if i == 12 else block_state.latents
            return components, block_state

    class FlipsAfterItsStep:
        def loop_step(self, *given, **when):
            return Flip()(*super().loop_step(*given, **when), **when)

    case = composed.modular_sdxl()
    blocks = modular_blocks(case.pipe)
    for block in [block for block in blocks if hasattr(block, "loop_step")]:
        if where == "in the loop":
            block.sub_blocks["flip"] = Flip()
        else:
            block.__class__ = type("Mine", (FlipsAfterItsStep, type(block)), {})
    report = budgeted(case)[1]
    assert report.restarts == {13: "the loop edited the latents"} and report.steps[13:15] == "FF"


def test_inpaintings_own_blend_is_no_edit_even_in_a_subclass():
    case = build("sdxl-inpaint")
    expected, _ = budgeted(case, num_inference_steps=30)
    stock = type(case.pipe)
    case.pipe.__class__ = type("Mine", (stock,), {"__call__": lambda self, **given: stock.__call__(self, **given)})
    got, report = budgeted(case, num_inference_steps=30)
    assert worst_error(got, expected) < 1e-4 and not report.restarts and report.spent < 0.55


def test_no_global_hook_outlives_its_use():
    hooks = internals.registration_hooks()
    gc.collect()
    before, case = len(hooks), build("flux")
    with cfgcache.enable(case.pipe, prompt_cache="1MB", tables=True):
        case(callback_on_step_end=lambda *_: {})
    assert len(hooks) == before
    offload_modulation(case.pipe, "cpu")
    del case
    gc.collect()
    assert len(hooks) == before
