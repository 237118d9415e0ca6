"""Loops written by hand, subclasses, pipelines that share weights, previews, and what an operator is told."""

import asyncio
import json
import threading
import warnings
from unittest import mock

import diffusers
import pytest
import torch

import cfgcache
from cfgcache.cli import main
from tests.fixtures import prompted
from tests.fixtures.counting import LiveBytes
from tests.fixtures.harness import build, predictions, rewritten, worst_error
from tests.fixtures.probes import at_step
from tests.fixtures.setups import cache_dit


@torch.no_grad()
def by_hand(case, steps=4, batched=True, scheduler=None, scale=7.5):
    """The usual Stable Diffusion loop. Yields each prediction, and so can be paused."""
    unet, scheduler = case.pipe.unet, scheduler or case.pipe.scheduler
    texts = case.inputs["negative_prompt_embeds"], case.inputs["prompt_embeds"]
    scheduler.set_timesteps(steps)
    latents = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0)) * scheduler.init_noise_sigma
    for t in scheduler.timesteps:
        x = scheduler.scale_model_input(latents, t)
        if batched:
            negative, positive = unet(torch.cat([x, x]), t, torch.cat(texts)).sample.chunk(2)
        else:
            negative, positive = (unet(x, t, encoder_hidden_states=text).sample for text in texts)
        yield (prediction := negative + scale * (positive - negative))
        latents = scheduler.step(prediction, t, latents).prev_sample


@pytest.mark.parametrize("batched", [True, False])
def test_a_loop_by_hand_gets_the_exact_mode(batched):
    case = build("sd")
    expected = list(by_hand(case, batched=batched))
    with cfgcache.enable(case.pipe, strict=True) as handle:
        with handle.run():
            got = list(by_hand(case, batched=batched))
        report = handle.report()
        list(by_hand(case))  # outside the block it is stock's
    assert worst_error(got, expected) < 1e-4 and handle.report() is report
    assert (report.caches_built, report.passes_from_cache) == ((1, 3) if batched else (2, 6))


def test_a_loop_by_hand_gets_the_budget_that_the_pipeline_does():
    case = build("sd")
    with cfgcache.enable(case.pipe, budget=0.5, strict=True) as handle:
        expected = predictions(case, num_inference_steps=24)
        with handle.options(budget=1):
            case(num_inference_steps=3)  # whose step count stays on the pipeline
        with handle.run():
            got = list(by_hand(case, 24))
    assert worst_error(got, expected) < 1e-4 and handle.report().spent == 0.5


def test_a_loop_by_hand_that_steps_no_scheduler_says_so():
    case = build("sd")
    handle = cfgcache.enable(case.pipe, budget=0.5)
    with pytest.warns(cfgcache.FallbackWarning, match="no loop in which a scheduler steps"), handle.run():
        list(by_hand(case, 12, scheduler=diffusers.DDIMScheduler()))
    assert handle.report().spent == 1 and handle.report().passes_from_cache == 11


def test_a_loop_by_hand_gets_a_profile_if_it_names_its_scale():
    case = build("sd")
    inputs = case.inputs | {"output_type": "latent"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # on random weights a baseline may win
        profile = cfgcache.calibrate(case.pipe, [inputs] * 4, budget=0.5, num_inference_steps=6)
    with cfgcache.enable(case.pipe, profile=profile, strict=True) as handle:
        expected = predictions(case, num_inference_steps=6)
        with handle.run(guidance_scale=7.5):
            assert worst_error(list(by_hand(case, 6)), expected) < 1e-4
        assert handle.report().expected_psnr and handle.report().spent == 0.5
        with pytest.raises(cfgcache.FallbackError, match="guidance_scale"), handle.run():
            list(by_hand(case, 6))


def test_loops_by_hand_in_tasks_that_take_turns():
    case = build("sd")
    handle = cfgcache.enable(case.pipe, budget=0.5, strict=True)

    async def job(steps, scale):
        got = []
        with handle.run():
            for prediction in by_hand(case, steps, True, type(case.pipe.scheduler)(), scale):
                got.append(prediction)
                await asyncio.sleep(0)
        assert handle.report().spent == 0.5
        return got

    async def both():
        return await asyncio.gather(job(20, 3.0), job(22, 9.0))

    alone = asyncio.run(job(20, 3.0)), asyncio.run(job(22, 9.0))
    assert all(worst_error(got, expected) == 0 for got, expected in zip(asyncio.run(both()), alone, strict=True))
    assert "forward" not in vars(case.pipe.unet)


@pytest.mark.parametrize("own_scheduler", [False, True])
def test_weights_written_through_data_between_two_loops(own_scheduler):
    def two_images(case):
        scheduler = diffusers.DDIMScheduler() if own_scheduler else None
        list(by_hand(case, scheduler=scheduler))
        case.denoiser.mid_block.attentions[0].transformer_blocks[0].attn2.to_v.weight.data.mul_(3)
        return list(by_hand(case, scheduler=scheduler))

    expected, case = two_images(build("sd")), build("sd")
    with cfgcache.enable(case.pipe, strict=True) as handle, handle.run():
        assert worst_error(two_images(case), expected) < 1e-4
    assert (handle.report().caches_built, handle.report().passes_from_cache) == (2, 6)


def test_a_lora_that_a_callback_fuses_and_unloads():
    def merge(pipe, _):
        pipe.load_lora_weights(prompted.lora(pipe.unet, "unet", 0, ("attn2.to_k", "attn2.to_v")))
        pipe.fuse_lora()
        pipe.unload_lora_weights()

    expected, case = predictions(build("sd"), callback_on_step_end=at_step(0, merge)), build("sd")
    with cfgcache.enable(case.pipe, strict=True) as handle:
        assert worst_error(predictions(case, callback_on_step_end=at_step(0, merge)), expected) < 1e-4
    assert handle.report().caches_built == 2


def test_a_denoiser_is_told_what_to_do_instead():
    denoiser = build("sana").denoiser
    for target in (denoiser, torch.compile(denoiser)):
        with pytest.raises(TypeError, match=r"SanaTransformer2DModel is a part of a pipeline.*handle\.run"):
            cfgcache.enable(target)


def test_run_and_add_need_a_handle_that_is_enabled():
    pipe, other = build("sana").pipe, build("sana").pipe
    with cfgcache.enable(pipe) as handle, pytest.raises(ValueError, match=r"handle\.add"), handle.run(other):
        pass
    with pytest.raises(RuntimeError, match="disabled"), handle.run():
        pass
    with pytest.raises(RuntimeError, match="disabled"):
        handle.add(other)


def test_a_subclass_method_that_calls_super_is_served():
    class Mine(diffusers.SanaPipeline):
        def __call__(self, **inputs):
            return super().__call__(**inputs)

        def draw(self, **inputs):
            return super().__call__(**inputs)

    case, reports = build("sana"), []
    case.pipe.__class__ = Mine
    expected = predictions(case)
    with cfgcache.enable(case.pipe, strict=True, on_report=reports.append):
        assert worst_error(predictions(case), expected) < 1e-4
        with mock.patch.object(type(case.pipe), "__call__", Mine.draw):
            assert worst_error(predictions(case), expected) < 1e-4
    assert [report.passes_from_cache for report in reports] == [2, 2] and type(case.pipe) is Mine


def test_pipelines_that_share_weights_are_stock_until_added():
    case, reports = prompted.stable_diffusion(), []
    handle = cfgcache.enable(case.pipe, prompt_cache="10MB", on_report=reports.append)
    other = prompted.img2img_of(case)
    case()
    expected = predictions(other)
    assert len(reports) == 1
    handle.add(other.pipe)
    assert worst_error(predictions(other), expected) < 1e-4
    report = handle.report()
    assert (report.target, report.prompt_cache_hits) == ("StableDiffusionImg2ImgPipeline", 4)
    with handle.options(kv_bits=8):
        other()
    assert not handle.report().exact


@pytest.mark.parametrize(
    ("action", "left"),
    [
        (lambda handle, first, added: handle.disable(), 0),
        (lambda handle, first, added: cfgcache.disable(first), 0),
        (lambda handle, first, added: cfgcache.enable(first), 0),
        (lambda handle, first, added: cfgcache.disable(added), 1),
        (lambda handle, first, added: cfgcache.enable(added), 1),
    ],
)
def test_what_ends_an_added_pipelines_part(action, left):
    first, added, reports = build("sana"), build("sana"), []
    handle = cfgcache.enable(first.pipe, on_report=reports.append)
    handle.add(added.pipe)
    action(handle, first.pipe, added.pipe)
    first(), added()
    assert len(reports) == left


def preview(pipe, step, timestep, tensors):
    pipe.vae.decode(tensors["latents"])
    return {}


@pytest.mark.parametrize("budget", [1, 0.5])
@pytest.mark.parametrize("name", ["sana", "omnigen-edit", "sd-img2img"])
def test_a_preview_at_every_step_makes_one_cache(name, budget):
    case, steps = build(name), {"num_inference_steps": 4 if budget == 1 else 26}
    with cfgcache.enable(case.pipe, budget=budget, strict=True) as handle:
        expected = predictions(case, **steps)
        assert worst_error(predictions(case, **steps, callback_on_step_end=preview), expected) < 1e-4
    assert handle.report().caches_built == 1


def test_the_last_decode_after_previews_has_no_cache_beside_it():
    def held_at_each_decode():
        held = []
        with LiveBytes() as live, case.pipe.vae.decoder.register_forward_pre_hook(lambda *_: held.append(live.now)):
            case(callback_on_step_end=preview)
        return held

    case = build("omnigen-edit")
    case()
    stock = held_at_each_decode()
    with cfgcache.enable(case.pipe):
        ours = held_at_each_decode()
    assert ours[0] > stock[0] and ours[-1] <= stock[-1]


def test_a_preview_that_does_not_fit_beside_the_cache_takes_its_place():
    case, failures = build("sana"), [torch.OutOfMemoryError("out of memory")]
    expected, kind = predictions(case), type(case.pipe.vae.decoder)

    def forward(stock, *args):
        if failures:
            raise failures.pop()
        return stock(*args)

    with cfgcache.enable(case.pipe) as handle, mock.patch.object(kind, "forward", rewritten(kind, "forward", forward)):
        assert worst_error(predictions(case, callback_on_step_end=preview), expected) < 1e-4
    assert handle.report().caches_built == 2


def test_on_report_is_called_once_for_each_call_in_its_thread_and_for_a_failure():
    case, seen = build("sana"), []
    cfgcache.enable(case.pipe, budget=0.5, on_report=lambda report: seen.append((report, threading.get_ident())))
    thread = threading.Thread(target=case, kwargs={"num_inference_steps": 20})
    thread.start(), thread.join()
    with pytest.raises(ValueError, match="divisible"):
        case(height=33)
    (done, worker), (failed, own) = seen
    assert (worker, own) == (thread.ident, threading.get_ident()) and isinstance(done, cfgcache.Report)
    assert done.error is None and done.spent == 0.5 and failed.error.startswith("ValueError: `height`")
    assert failed.error in str(failed)
    done.restarts[3] = "a branch was added"
    assert json.loads(json.dumps(done.to_dict(), allow_nan=False)) == done.to_dict()


def test_an_on_report_that_fails_is_logged_and_loses_no_image(caplog):
    case = build("sana")
    with cfgcache.enable(case.pipe, on_report=lambda report: 1 / 0):
        assert case().shape == (1, 32, 32, 3)
    assert "on_report failed" in caplog.text and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("callback", ["print", asyncio.sleep])
def test_on_report_must_be_a_plain_function(callback):
    with pytest.raises(TypeError, match="on_report must be"):
        cfgcache.enable(build("sana").pipe, on_report=callback)


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"cfgcache {cfgcache.__version__}\n"


def test_after_cache_dit_is_disabled_the_reason_says_how_to_save_again():
    case = build("flux")
    expected = predictions(case)
    cache_dit(case)
    pytest.importorskip("cache_dit").disable_cache(case.pipe)
    with cfgcache.enable(case.pipe) as handle:
        with pytest.warns(cfgcache.FallbackWarning, match="cache-dit leaves behind"):
            case()
        exec(handle.report().fallbacks[0].partition("run: ")[2], {"pipe": case.pipe})
        assert worst_error(predictions(case), expected) < 1e-4
    assert handle.report().passes_packed and not handle.report().fallbacks


def test_a_block_that_sees_no_pass_says_so():
    case = build("sana")
    with cfgcache.enable(case.pipe) as handle, handle.run():
        pass
    assert handle.report().notes == ["the block called no denoiser in the thread that opened it"]
