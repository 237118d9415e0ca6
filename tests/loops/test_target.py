"""`sample` under `psnr=`."""

import threading
from functools import partial

import pytest
import torch
from torch import nn

from cfgcache.integrations.common.closeness import sample_psnr
from tests.fixtures.loops import velocity
from tests.fixtures.plain import flow_euler

from .test_sample import NOISE, SIGMAS, ancestral
from .test_sample import drawn as with_budget

drawn = partial(with_budget, budget=None, psnr=40)


class Model(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([gain]), requires_grad=False)

    def forward(self, x, sigma):
        return self.gain * velocity(x, sigma)


@pytest.mark.filterwarnings("ignore:the sampler adds noise")
@pytest.mark.parametrize("kind", ["no noise", "global noise", "a generator", "a generator in a closure"])
def test_an_audit_returns_stocks_result_and_measures_the_budgets(kind):
    own = torch.Generator()
    sampler = {"no noise": flow_euler, "a generator in a closure": lambda *given: ancestral(*given, own)}.get(
        kind, ancestral
    )
    keywords = {"generator": own} if kind == "a generator" else {}

    def seeded(**options):
        own.manual_seed(1), torch.manual_seed(1)
        result, report = with_budget(sampler, Model(), **keywords | options)
        return result, report, own.get_state().tolist() + torch.get_rng_state().tolist()

    (stock, _, end), (budgeted, *_) = seeded(budget=None), seeded(budget=0.5)
    ours, report, our_end = seeded(budget=None, psnr=40)
    assert torch.equal(ours, stock) and our_end == end and report.exact and report.spent == report.work == 1.5
    assert report.measured_psnr == pytest.approx(list(map(sample_psnr, budgeted, stock)), abs=0.01)


def test_later_calls_reach_the_target_with_fewer_passes():
    model, reached, reports = Model(), [], []
    for x in torch.randn(12, 4, 16):
        ours, report = drawn(flow_euler, model, x)
        reports.append(report)
        reached += map(sample_psnr, ours, flow_euler(model, x, SIGMAS))
    assert [index for index, report in enumerate(reports) if report.measured_psnr] == [0, 2, 10]
    assert min(reached) > 39 and reports[-1].spent < 0.5 and reports[-1].audits == 12
    assert len(reports[-1].estimated_psnr) == 4


def test_a_modules_audits_go_by_its_weights(audit_home):
    audited = [bool(drawn(flow_euler, Model(gain))[1].measured_psnr) for gain in (1.0, 1.0, 1.1)]
    assert audited == [True, False, True] and len(list(audit_home.rglob("*.json"))) == 2


def test_wrappers_of_one_network_have_their_own_audits():
    class Guided(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.network, self.scale = Model(), scale

        def forward(self, x, sigma):
            return self.scale * self.network(x, sigma)

    models = Guided(1), Guided(1), Guided(3), type("Other", (Guided,), {"__qualname__": "Other"})(1)
    assert [bool(drawn(flow_euler, model)[1].measured_psnr) for model in models] == [True, False, True, True]


def test_a_functions_audits_outlast_it_only_under_a_name(audit_home):
    model = partial(velocity)
    first, second, other = (drawn(flow_euler, each)[1] for each in (model, model, partial(velocity)))
    assert first.measured_psnr and not second.measured_psnr and other.measured_psnr
    assert "give sample a name=" in first.notes[-1] and not audit_home.exists()
    audited = [bool(drawn(flow_euler, partial(velocity), name=name)[1].measured_psnr) for name in "aab"]
    assert audited == [True, False, True] and len(list(audit_home.rglob("*.json"))) == 2


def test_audits_of_one_rule_do_not_stand_for_the_other():
    reports = [drawn(flow_euler, Model(), conditioned=each)[1] for each in (True, True, False)]
    assert [bool(report.measured_psnr) for report in reports] == [True, False, True]


def test_audits_in_memory_leave_the_disk_alone(audit_home):
    reports = [drawn(flow_euler, Model(), audits="memory")[1] for _ in range(2)]
    assert reports[1].audits == 4 and not audit_home.exists()


def test_a_far_guidance_scale_is_audited():
    def sampler(model, x, sigmas, extra_args):
        return flow_euler(model, x, sigmas)

    reports = [drawn(sampler, Model(), extra_args={"cond_scale": scale})[1] for scale in (2.0, 2.2, 9.0)]
    assert [bool(report.measured_psnr) for report in reports] == [True, False, True]


def test_a_target_out_of_reach_runs_every_pass():
    drawn(flow_euler, Model(), psnr=140)
    ours, report = drawn(flow_euler, Model(), psnr=140)
    assert (
        torch.equal(ours, flow_euler(Model(), NOISE, SIGMAS)) and report.spent == 1 and "reach only" in report.notes[0]
    )


def test_running_out_of_memory_in_the_second_run_loses_only_the_audit():
    calls = iter(range(30))

    def model(x, sigma):
        if next(calls, None) is None:
            raise torch.OutOfMemoryError
        return velocity(x, sigma)

    ours, report = drawn(flow_euler, model)
    assert torch.equal(ours, flow_euler(velocity, NOISE, SIGMAS)) and "ran out of memory" in report.notes[0]


def test_global_noise_is_not_rewound_beside_another_thread():
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        report = drawn(ancestral, Model())[1]
    finally:
        done.set()
    assert not report.measured_psnr and "a generator of its own" in report.notes[0]
