"""A budget's options, its count of steps and its restarts."""

import threading
from functools import partial

import diffusers
import numpy as np
import peft
import pytest
import torch

import cfgcache
from cfgcache.integrations.common.trees import map_tensors
from tests.fixtures import composed_pipelines as composed
from tests.fixtures import joint_pipelines as joint
from tests.fixtures.counting import LiveBytes
from tests.fixtures.harness import build, predictions, worst_error
from tests.fixtures.probes import NOT_EXACT, STEPS, at_step, budgeted, frozen, stock, wrapped

pytestmark = pytest.mark.filterwarnings(NOT_EXACT)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *(({"budget": value}, ValueError) for value in (0, -0.5, 1.01, float("nan"), float("inf"))),
        *(({"budget": value}, TypeError) for value in ("0.5", True)),
        ({"predict": "some"}, ValueError),
    ],
)
def test_a_bad_option_changes_nothing(options, error):
    case = build("sana")
    handle = cfgcache.enable(case.pipe, budget=np.float32(0.5))
    with pytest.raises(error, match=next(iter(options))):
        cfgcache.enable(case.pipe, **options)
    with pytest.raises(error, match=next(iter(options))), handle.options(**options):
        pass
    case(num_inference_steps=STEPS)
    assert handle.report().spent == 0.5


@pytest.mark.parametrize(("make", "budget"), [(joint.sd3, 0.49), (composed.instruct_pix2pix, 0.3), (joint.ltx2, 0.2)])
def test_guidance_below_one_branchs_share_spends_the_least_that_it_can(make, budget):
    with pytest.warns(cfgcache.FallbackWarning, match="needs 10 of them in full"):
        assert budget < budgeted(make(), budget, "guidance")[1].spent < 0.75


def test_a_model_with_no_family_is_no_cause_for_a_warning():
    case = joint.cogvideox()
    with cfgcache.enable(case.pipe, budget=0.5, strict=True) as handle:
        case(num_inference_steps=STEPS)
    for text in ("steps predicted", "0.5, spent 0.5", "12 run", "12 predicted", "not of a supported family"):
        assert text in str(handle.report())


def test_options_hold_for_one_thread():
    case, spent = build("sana"), []
    with cfgcache.enable(case.pipe) as handle, handle.options(budget=0.5):
        other = threading.Thread(target=lambda: (case(num_inference_steps=STEPS), spent.append(handle.report().spent)))
        other.start(), other.join()
        case(num_inference_steps=STEPS)
    assert (spent, handle.report().spent) == ([1.0], 0.5)


def test_threads_with_different_budgets_share_a_denoiser():
    first = build("sana")
    cases = [first, *(type(first)(type(first.pipe)(**first.pipe.components), first.inputs) for _ in range(2))]
    for case in cases:
        case.pipe.scheduler = type(first.pipe.scheduler).from_config(first.pipe.scheduler.config)
    handles, barrier, results = [cfgcache.enable(case.pipe) for case in cases], threading.Barrier(3), {}
    stock_step = type(first.pipe.scheduler).step

    def call(index, budget, **changes):
        with handles[index].options(budget=budget):
            return cases[index](num_inference_steps=STEPS, **changes), handles[index].report().spent

    def work(index, budget):
        results[budget] = call(index, budget, callback_on_step_end=lambda *_: barrier.wait(30) * 0 or {})

    threads = [threading.Thread(target=work, args=job) for job in enumerate((1.0, 0.75, 0.5))]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for budget in (1.0, 0.75, 0.5):
        assert results[budget][1] == budget and np.array_equal(results[budget][0], call(0, budget)[0])
    assert type(first.pipe.scheduler).step is stock_step


HEUN = diffusers.HeunDiscreteScheduler


@pytest.mark.parametrize(
    ("name", "scheduler", "changes"),
    [
        ("sd-img2img", None, {"strength": 0.6}),
        ("sd-img2img", HEUN, {"strength": 0.5}),
        ("sd-img2img", diffusers.DDIMScheduler, {"strength": 0.6}),
        ("sd-img2img", partial(diffusers.PNDMScheduler, skip_prk_steps=True), {"strength": 0.6}),
        ("sdxl", None, {"denoising_end": 0.6}),
        ("sdxl-img2img", None, {"denoising_start": 0.4}),
        ("sd", None, {"num_inference_steps": None, "sigmas": [*np.geomspace(14, 0.1, 26), 0.0]}),
        ("sd", diffusers.KDPM2DiscreteScheduler, {"num_inference_steps": 15}),
    ],
)
def test_the_step_count_comes_from_the_run(name, scheduler, changes):
    case, real = build(name), []
    if scheduler:
        case.pipe.scheduler = scheduler()
    with frozen(case.pipe) as rows:
        changes = {"num_inference_steps": 40, "callback_on_step_end": lambda *_: real.append(len(rows)) or {}} | changes
        got, report = budgeted(case, **changes)
    assert report.passes == len(got) // 2 and real[0] == 1 and real[-1] > real[-len(real) // 5]


def test_denoising_end_in_a_modular_pipeline():
    got, report = budgeted(composed.modular_sdxl(), num_inference_steps=40, denoising_end=0.6)
    assert report.passes == report.passes_predicted == len(got) == 24


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("predict", ["all", "guidance"])
def test_an_edited_prompt_restarts_the_history(predict, in_place):
    def edit(pipe, tensors):
        embeds = tensors["prompt_embeds"]
        return {"prompt_embeds": embeds.mul_(-1) if in_place else -embeds}

    case = build("sd")
    changes = {"callback_on_step_end": at_step(12, edit), "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    with frozen(case.pipe):
        got, report = budgeted(case, 0.75, predict, **changes)
        assert worst_error(got, stock(case, **changes)) < 1e-4 < worst_error(got, stock(case))
    assert report.restarts == {13: "encoder_hidden_states changed"} and report.spent < 0.85


@pytest.mark.parametrize("how", ["replaced", "in place", "only read"])
def test_a_callback_that_edits_the_latents_restarts_the_history(how):
    def edit(pipe, tensors):
        latents = tensors["latents"]
        return {"latents": {"replaced": latents.neg, "in place": latents.neg_, "only read": latents.clone}[how]()}

    report = budgeted(build("sd"), callback_on_step_end=at_step(12, edit))[1]
    assert report.restarts == ({} if how == "only read" else {13: "a callback edited the latents"})


def test_frequent_restarts_are_warned_of():
    callback = lambda pipe, step, time, tensors: {"latents": tensors["latents"] + (step % 4 == 0)}  # noqa: E731
    with pytest.warns(cfgcache.FallbackWarning, match="kept restarting"):
        assert 0.65 < budgeted(build("sd"), callback_on_step_end=callback)[1].spent < 1


@pytest.mark.parametrize("scheduler", [HEUN, partial(diffusers.PNDMScheduler, skip_prk_steps=True)])
def test_repeated_timesteps_in_a_modular_pipeline(scheduler):
    case = composed.modular_sdxl()
    case.pipe.update_components(scheduler=scheduler())
    report = budgeted(case)[1]
    assert report.spent < 0.55 and not report.fallbacks  # stock's guider stops guiding early here, which is a restart


def test_a_denoiser_in_a_peft_wrapper():
    case = joint.flux()
    case.pipe.transformer = peft.get_peft_model(case.denoiser, peft.LoraConfig(target_modules=["to_k"]))
    assert budgeted(case)[1].spent == 0.5


def test_guidance_cut_off_by_a_callback():
    case, callback = build("sd"), diffusers.callbacks.SDCFGCutoffCallback(cutoff_step_ratio=0.5)
    with frozen(case.pipe):
        got, report = budgeted(case, callback_on_step_end=callback)
        assert worst_error(got, stock(case, callback_on_step_end=callback)) < 1e-4
    assert report.restarts == {13: "sample changed"}


@pytest.mark.parametrize("predict", ["all", "guidance"])
def test_a_sample_does_not_depend_on_its_batch(predict):
    both = joint.qwen_image(prompt=(7, 7), negative=(3, 3))
    latents = torch.randn(2, 16, 16)
    together, _ = budgeted(both, 0.75, predict, latents=latents)
    second = {name: value[1:] for name, value in both.inputs.items() if isinstance(value, torch.Tensor)}
    alone, _ = budgeted(both, 0.75, predict, latents=latents[1:], **second)
    assert worst_error([prediction[1:] for prediction in together], alone) < 1e-4


def test_half_precision_is_predicted_in_fp32():
    case, inner, outer = joint.sd3().to("cpu", torch.bfloat16), [], []

    def record(forward, arguments, _):
        inner.append(forward(**arguments))
        return map_tensors(torch.clone, inner[-1])

    case.denoiser.register_forward_hook(lambda module, args, output: outer.append(output[0]))
    with wrapped(case.pipe, record):
        budgeted(case)
    replay = iter(inner)
    with wrapped(case.pipe, lambda *_: map_tensors(torch.Tensor.float, next(replay))):
        case.to("cpu", torch.float32)
        budgeted(case)
    assert outer[0].dtype == torch.bfloat16 and len(outer) == 2 * STEPS
    assert all(torch.equal(half, full.bfloat16()) for half, full in zip(outer[:STEPS], outer[STEPS:], strict=True))


@pytest.mark.slow
def test_memory_is_a_few_latents_whatever_the_step_count():
    case = joint.sd3(size=256)

    def peak(steps, budget):
        held = []
        with cfgcache.enable(case.pipe, budget=budget), LiveBytes() as live:
            case(num_inference_steps=steps, callback_on_step_end=lambda *_: held.append(live.now) or {})
        return max(held)

    both_branches = 2 * 4 * 32 * 32 * 4
    assert all(peak(steps, 0.5) - peak(steps, 1.0) < 5 * both_branches for steps in (20, 60))


def test_the_call_after_an_exception_starts_afresh():
    case = joint.flux()
    expected, stock_step = budgeted(case)[0], type(case.pipe.scheduler).step
    with cfgcache.enable(case.pipe, budget=0.5):
        with pytest.raises(ZeroDivisionError):
            case(num_inference_steps=STEPS, callback_on_step_end=at_step(12, lambda *_: 1 / 0))
        assert type(case.pipe.scheduler).step is stock_step and "forward" not in vars(case.denoiser)
        assert worst_error(predictions(case, num_inference_steps=STEPS), expected) == 0


def test_a_scheduler_whose_step_is_patched_on_the_instance():
    case, seen = joint.flux(), []
    step = case.pipe.scheduler.step
    case.pipe.scheduler.step = spy = lambda *args, **kwargs: seen.append(1) or step(*args, **kwargs)
    assert budgeted(case)[1].spent == 0.5 and len(seen) == STEPS and case.pipe.scheduler.step is spy


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_denoiser(in_place):
    case, graphs = joint.sd3(), []
    expected, _ = budgeted(case)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    if in_place:
        case.denoiser.compile(backend=backend, fullgraph=True)
    else:
        case.pipe.transformer = torch.compile(case.denoiser, backend=backend, fullgraph=True)
    got, report = budgeted(case)
    assert worst_error(got, expected) < 1e-4 and report.spent == 0.5 and len(graphs) == 1


def test_inference_mode():
    case = composed.controlnet()
    expected, _ = budgeted(case)
    with torch.inference_mode():
        got, report = budgeted(case)
    assert worst_error(got, expected) < 1e-4 and report.controlnet_passes_skipped == STEPS / 2


@pytest.mark.parametrize(
    ("name", "scheduler", "changes"),
    [
        ("sd", partial(diffusers.DDPMScheduler, clip_sample=False, prediction_type="sample"), {}),
        ("sd", partial(diffusers.DDIMScheduler, clip_sample=False), {"eta": 1.0}),
        ("sd-inpaint", partial(diffusers.EulerAncestralDiscreteScheduler, prediction_type="v_prediction"), {}),
        ("pixart-sigma", partial(diffusers.DPMSolverMultistepScheduler, algorithm_type="sde-dpmsolver++"), {}),
        ("sana", partial(diffusers.FlowMatchEulerDiscreteScheduler, stochastic_sampling=True), {}),
    ],
)
def test_fresh_noise_is_removed_in_predicted_steps_too(name, scheduler, changes):
    """This denoiser is sure of the clean image, so holding its estimate loses nothing."""
    case = build(name)
    case.pipe.scheduler = scheduler = scheduler()

    def ideal(forward, arguments, _):
        noisy = arguments.get("sample", arguments.get("hidden_states"))[:, :4]
        clean, time = torch.linspace(-1, 1, noisy.shape[-1]).expand_as(noisy), arguments["timestep"].max().item()
        if name == "sana":
            return ((noisy - clean) / (time / 1000),)
        power = float(np.interp(time, range(1000), scheduler.alphas_cumprod.tolist()))
        noise = (noisy - power**0.5 * clean) / (1 - power) ** 0.5
        output = {"epsilon": noise, "sample": clean, "v_prediction": power**0.5 * noise - (1 - power) ** 0.5 * clean}
        variances = [torch.ones_like(noisy)] * (name == "pixart-sigma")
        return (torch.cat([output[scheduler.config.prediction_type], *variances], 1),)

    with wrapped(case.pipe, ideal), pytest.warns(cfgcache.FallbackWarning, match="adds noise"):
        got, report = budgeted(case, num_inference_steps=30, **changes)
        assert worst_error(got, stock(case, num_inference_steps=30, **changes)) < 1e-3 and report.spent == 0.5
