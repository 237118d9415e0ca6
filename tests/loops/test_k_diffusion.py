"""`sample` on each of k-diffusion's own samplers, with an exact denoiser of Gaussian data."""

import inspect

import pytest
import torch

import cfgcache
from tests.fixtures.loops import denoised
from tests.fixtures.plain import k_diffusion

K = k_diffusion()
pytestmark = [
    pytest.mark.skipif(K is None, reason="needs k-diffusion: pip install --no-deps k-diffusion torchdiffeq"),
    pytest.mark.filterwarnings("ignore:the sampler adds noise"),
]
SMOOTH = ["euler", "heun", "dpm_2", "lms", "dpmpp_2m", "dpm_fast"]
NOISY = ["euler_ancestral", "dpm_2_ancestral", "dpmpp_2s_ancestral", "dpmpp_sde", "dpmpp_2m_sde", "dpmpp_3m_sde"]


def sampler_named(name):
    sampler = getattr(K, f"sample_{name}")
    if "sigmas" in inspect.signature(sampler).parameters:
        return sampler
    counts = [40] if name == "dpm_fast" else []
    return lambda model, x, sigmas, **keywords: sampler(model, x, 0.03, 14.6, *counts, **keywords)


def drawn(name, model=denoised, **keywords):
    """Returns the result, the report, and how often the model ran."""
    reports, calls = [], []
    sigmas = K.get_sigmas_karras(20 if name in ("heun", "dpm_2", *NOISY[1:4]) else 40, 0.03, 14.6)
    torch.manual_seed(1)
    x = torch.randn(32, 16) * sigmas[0]
    if name in NOISY:  # a Brownian tree is slow
        keywords.setdefault("noise_sampler", lambda *_: torch.randn_like(x))

    def counted(x, sigma):
        calls.append(sigma)
        return model(x, sigma)

    result = cfgcache.sample(
        sampler_named(name), counted, x, sigmas, on_report=reports.append, disable=True, **keywords
    )
    return result, reports[0], len(calls)


def test_every_sampler_is_listed():
    assert {name for name in vars(K) if name.startswith("sample_")} == {
        f"sample_{name}" for name in (*SMOOTH, *NOISY, "dpm_adaptive")
    }


@pytest.mark.parametrize("name", [*SMOOTH, *NOISY])
def test_half_of_the_passes_come_closer_than_holding_every_other_output(name):
    outputs = []

    def holding(x, sigma):
        outputs.append(outputs[-1] if len(outputs) % 2 else denoised(x, sigma))
        return outputs[-1]

    stock, _, all_calls = drawn(name)
    end_state = torch.get_rng_state()
    ours, report, calls = drawn(name, budget=0.5, strict=True)
    assert torch.equal(torch.get_rng_state(), end_state)
    assert calls == report.passes == all_calls // 2 and report.passes_predicted == all_calls - calls
    assert ("noisy steps averaged" in report.applied) == (name in NOISY)
    assert (ours - stock).norm() < (0.5 if name in SMOOTH else 1) * (drawn(name, holding)[0] - stock).norm()


@pytest.mark.parametrize("name", ["euler_ancestral", "dpmpp_2m_sde"])
def test_an_eta_of_zero_adds_no_noise(name):
    assert "noisy steps averaged" in drawn(name, budget=0.5)[1].applied
    assert drawn(name, budget=0.5, eta=0.0)[1].applied == ["steps predicted"]


def test_a_brownian_tree_gives_the_noise_that_it_gives_stock():
    stock = drawn("dpmpp_2m_sde", noise_sampler=None)[0]
    ours, report, _ = drawn("dpmpp_2m_sde", noise_sampler=None, budget=0.75)
    assert report.spent == 0.75 and (ours - stock).norm() < 0.1 * stock.norm()


@pytest.mark.parametrize(
    ("name", "keywords", "reason"),
    [("dpm_adaptive", {}, "chooses its steps as it goes"), ("heun", {"s_churn": 5.0}, "do not fall")],
)
def test_one_that_cannot_be_planned_gets_every_pass(name, keywords, reason):
    with pytest.warns(cfgcache.FallbackWarning, match=reason):
        ours, report, _ = drawn(name, budget=0.5, **keywords)
    assert torch.equal(ours, drawn(name, **keywords)[0]) and report.exact and report.spent == 1


def test_the_user_sees_one_run(capsys):
    steps, sigmas = [], K.get_sigmas_karras(12, 0.03, 14.6)
    cfgcache.sample(
        K.sample_euler,
        denoised,
        torch.randn(2, 16),
        sigmas,
        psnr=30,
        disable=False,
        callback=lambda x: steps.append(x["i"]),
    )
    assert steps == list(range(12)) and capsys.readouterr().err.count(" 0/12") == 1
