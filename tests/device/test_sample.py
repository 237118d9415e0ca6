"""`sample` on the device: the host's result, with no wait in any step."""

import warnings
from itertools import pairwise

import pytest
import torch

import cfgcache

from .backend import NAME, counted_waits, without_float64

pytestmark = pytest.mark.slow


def model(x, sigma):
    return x / (1 + sigma**2)


def euler(model, x, sigmas, eta=0.0, bend=1.0):
    noises = torch.randn(len(sigmas), *x.shape).to(x.device)
    for (sigma, lower), noise in zip(pairwise(sigmas), noises, strict=False):
        clean = model(x, sigma if x.is_cpu else sigma * bend)
        x = clean + lower * ((1 - eta**2) ** 0.5 * (x - clean) / sigma + eta * noise)
    return x


def drawn(device, steps, **keywords):
    torch.manual_seed(0)
    x = (10 * torch.randn(2, 8)).to(device)
    sigmas = torch.logspace(1, -2, steps + 1).to(device)
    reports = []
    with warnings.catch_warnings(), counted_waits() as waits:
        warnings.simplefilter("ignore", cfgcache.FallbackWarning)
        result = cfgcache.sample(euler, model, x, sigmas, on_report=reports.append, **keywords)
    return result.cpu(), reports[0], waits


@pytest.mark.parametrize("eta", [0.0, 0.5])
def test_a_budget_waits_once_before_the_loop_and_once_after_it(eta):
    with without_float64():
        ours, report, waits = drawn(NAME, 24, budget=0.5, eta=eta)
        added = waits - drawn(NAME, 24, eta=eta)[2]
    torch.testing.assert_close(ours, drawn("cpu", 24, budget=0.5, eta=eta)[0])
    assert report.spent == 0.5 and added.total() <= 3, added
    assert drawn(NAME, 24, budget=0.5, eta=eta)[2].total() == waits.total() - 2  # the dry runs read the sigmas


def test_a_sampler_that_strays_on_the_device_is_run_again():
    ours, report, _ = drawn(NAME, 24, budget=0.5, bend=1.2)
    assert torch.equal(ours, drawn(NAME, 24, bend=1.2)[0]) and report.exact and report.spent == 1.5
    assert drawn(NAME, 24, budget=0.5, bend=1.2)[1].spent == 1
