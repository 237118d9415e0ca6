"""Sound is predicted on its own noise levels, scored, drawn and saved."""

import json
import wave
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch

import cfgcache
from cfgcache.budget import Loop, steps_between
from cfgcache.budget.rule import Rule
from cfgcache.cli import main
from cfgcache.integrations.tools.outputs import Sound
from tests.fixtures import bounce
from tests.fixtures.audio_pipelines import AUDIO, RATE, ace_step
from tests.fixtures.harness import build, predictions, rewritten, worst_error
from tests.fixtures.loops import euler
from tests.fixtures.offloaded_pipelines import minimax_h3
from tests.fixtures.probes import NOT_EXACT, wrapped
from tests.fixtures.profiles import calibrated

pytestmark = [pytest.mark.filterwarnings("ignore:the sampler adds noise"), pytest.mark.filterwarnings(NOT_EXACT)]
slow = pytest.mark.slow
BALL = bounce.inputs(torch.tensor([1])) | {"num_inference_steps": 16}


def snr(ours, stock):
    ours, stock = torch.as_tensor(ours), torch.as_tensor(stock)
    return 10 * (stock.square().sum() / (ours - stock).square().sum()).log10().item()


def tone(hertz, phase=0.0, gain=1.0):
    return Sound(gain * torch.sin(2 * torch.pi * hertz * torch.arange(8000) / 8000 + phase)[None, None] / 2, 8000)


def test_the_snr_counts_phase_and_the_log_mel_distance_does_not():
    assert tone(440, gain=1.1).error(tone(440)) == pytest.approx(0.01, rel=1e-3)
    assert tone(440, torch.pi).error(tone(440)) == pytest.approx(4, rel=1e-3)
    assert tone(440, torch.pi).log_mel_distance(tone(440)) < 0.01 < 3 < tone(880).log_mel_distance(tone(440))
    low, high = (tone(hertz).frames(tone(hertz))[0, :, 100, 0].argmax() for hertz in (200, 3000))
    assert high < low  # high notes are at the top


def test_silence_and_a_very_short_clip_are_scored():
    silence = Sound(torch.zeros(1, 2, 5), 48000)
    assert silence.error(silence) == silence.log_mel_distance(silence) == 0 and silence.is_blank


@slow
@pytest.mark.parametrize("name", AUDIO)
def test_an_audio_pipeline_takes_a_budget_a_profile_and_compare(name, tmp_path):
    case, call = AUDIO[name](), {"num_inference_steps": 12, "output_type": "np"}
    profile = calibrated(case, runs=8, **call)
    result = cfgcache.compare(case.pipe, {}, budget=0.5, profile=profile, rounds=1, **case.inputs | call)
    budget, fitted = result.to_dict()["budgets"]
    assert budget["spent"] == fitted["spent"] == 0.5 and fitted["report"]["expected_psnr"] == profile.psnr
    assert list(fitted["report"]["estimated_psnr_by_output"]) == ["sound"]

    assert result.to_dict()["exact"]["psnr"] is None

    stock = case(**call)[0]
    with cfgcache.enable(case.pipe, budget=0.5):
        assert snr(case(**call)[0], stock) == pytest.approx(budget["outputs"]["sound"]["snr"], abs=0.01)
    assert "SNR " in str(result) and "log-mel distance" in str(result) and "looks the same" not in str(result)
    with wave.open(str(result.save(tmp_path / "a.png")[1])) as file:
        saved = np.frombuffer(file.readframes(10**6), np.int16).reshape(-1, file.getnchannels()).T / 32767
        assert file.getframerate() == RATE and np.abs(saved - stock.clip(-1, 1)).max() < 1e-4


def test_stable_audios_sampler_is_followed_exactly_where_the_clean_estimate_holds():
    case = AUDIO["stable_audio"]()
    clean = torch.randn(1, 4, 32)

    def ideal(_, arguments, __):
        angle = arguments["timestep"] * torch.pi / 2
        return ((angle.cos() * arguments["hidden_states"] - clean) / angle.sin(),)

    with wrapped(case.pipe, ideal):
        expected = predictions(case, num_inference_steps=12)
        with cfgcache.enable(case.pipe, budget=0.5) as handle:
            assert worst_error(predictions(case, num_inference_steps=12), expected) < 1e-3
    assert handle.report().spent == 0.5


@slow
def test_the_commands_take_an_audio_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ace_step().pipe.save_pretrained("model")
    flags = ["--model", "model", "--seconds", "1", "--steps", "12"]
    assert main(["compare", "w1 w2", *flags, "--budget", "0.5", "--rounds", "1", "--json"]) == 0
    files = json.loads(capsys.readouterr().out)["files"]
    assert (
        files[0] == "compare.png"
        and files[-1] == "compare.2.fewer-steps.wav"
        and all(map(Path.exists, map(Path, files)))
    )
    assert main(["compare", "w1", *flags, "--perceptual"]) == 1 and "or sound" in capsys.readouterr().err


def test_video_and_sound_are_each_scored_and_shown(tmp_path):
    pipe = bounce.load()
    result = cfgcache.compare(pipe, BALL, budget=0.5, rounds=1)
    row = result.to_dict()["budgets"][0]
    stock = pipe(**BALL, generator=torch.Generator().manual_seed(0), output_type="np")
    with cfgcache.enable(pipe, budget=0.5):
        ours = pipe(**BALL, generator=torch.Generator().manual_seed(0), output_type="np")
    video = -10 * np.log10(np.square(ours.frames - stock.frames).mean())
    assert row["outputs"]["video"]["psnr"] == pytest.approx(video, abs=0.01)
    assert row["outputs"]["sound"]["snr"] == pytest.approx(snr(ours.audio, stock.audio), abs=0.01)
    assert row["psnr"] == min(row["outputs"]["video"]["psnr"], row["outputs"]["sound"]["snr"])
    assert [path.suffix for path in result.save(tmp_path / "a.png")] == [".png", ".webp", *[".wav"] * 5]


@slow
def test_a_target_and_a_profile_hold_for_the_worst_stream():
    pipe = bounce.load()
    row = cfgcache.compare(pipe, BALL, psnr=25, rounds=1).to_dict()["budgets"][0]
    assert row["spent"] < 1 and row["psnr"] > 25
    assert all(each[0] > 25 for each in row["report"]["estimated_psnr_by_output"].values())
    profile = cfgcache.calibrate(pipe, [BALL] * 4, budget=0.5)
    promised = dict(profile.entries[0].score.outputs)
    assert profile.psnr <= min(promised["video"], promised["sound"]) and f"sound {promised['sound']:.1f}" in str(
        profile
    )
    with cfgcache.enable(pipe, profile=profile) as handle:
        pipe(**BALL, generator=torch.Generator().manual_seed(0))
    assert handle.report().expected_psnr_by_output == promised


def test_each_stream_is_predicted_on_its_own_noise_levels(monkeypatch):
    """The sound gets the very prediction that it would get as the only stream."""
    case = minimax_h3()
    sound = case.pipe.audio_scheduler

    def by_level(forward, *args, **kwargs):
        video, audio = forward(*args, **kwargs)
        return torch.zeros_like(video), torch.full_like(audio, sound.sigmas[sound.step_index or 0].item()).sin()

    monkeypatch.setattr(type(case.denoiser), "forward", rewritten(type(case.denoiser), "forward", by_level))
    with cfgcache.enable(case.pipe, budget=0.4) as handle:
        given = [each.flatten()[0] for each in predictions(case, num_inference_steps=21)[1::2]]

    loop = Loop(steps_between(sound.sigmas.tolist()))
    assert not torch.equal(sound.sigmas, case.pipe.scheduler.sigmas) and "." in handle.report().steps
    run = euler(loop, Rule(loop, handle.report().steps), lambda x, step: torch.full_like(x, step.noise_level).sin())
    assert given == pytest.approx(run.given[:, 0, 0].tolist(), abs=1e-4)


def test_a_second_scheduler_that_cannot_be_followed_runs_every_pass():
    case = minimax_h3()
    case.pipe.update_components(audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0, stochastic_sampling=True))
    with cfgcache.enable(case.pipe, budget=0.5) as handle, pytest.warns(cfgcache.FallbackWarning, match="noise"):
        case(num_inference_steps=14)
    assert handle.report().spent == 1


@pytest.mark.parametrize("tool", [cfgcache.compare, lambda *a, **k: cfgcache.calibrate(*a, budget=0.5, **k)])
def test_an_output_that_cannot_be_scored_is_refused_before_any_pass(tool):
    case, passes = build("modular-wan"), []
    with case.denoiser.register_forward_pre_hook(lambda *_: passes.append(1)):
        with pytest.raises(ValueError, match=r"cannot score what WanModularPipeline returns \(timesteps\)"):
            tool(case.pipe, [case.inputs | {"output": "timesteps"}] * 4)
        with pytest.raises(ValueError, match=r"\(sequences, texts\)"):
            tool(diffusers.LLaDA2Pipeline(case.denoiser, case.pipe.scheduler), ["w1"] * 4)
    assert not passes
