"""The choice of steps from audits, on models whose quality is a formula."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfgcache.audits import Audit, Call, Record
from cfgcache.audits.choice import MAX_GAP, choose, estimates
from cfgcache.audits.forecast import reached_by
from cfgcache.audits.record import MAX_AUDITS, MAX_IMAGES

CALL = Call(40, 4096, 1.0, 0.6, False, {"guidance_scale": 4.0})


def typical(computed, call, at_half=50, slope=25, ceiling=math.inf):
    fineness = -math.log10((1 / computed - 1 / call.steps) * 40)
    return min(at_half + slope * fineness - 7 * math.log(call.scales["guidance_scale"] / 4), ceiling)


def stream(calls, target, seed=0, scatter=6.0, **model):
    """Returns the audited calls' numbers, and for each other call its share of the steps and its PSNR."""
    record, random, audited, others = Record(), np.random.default_rng(seed), [], []
    for number, call in enumerate(calls, 1):
        choice, luck = choose(record, call, target, call.steps), scatter * random.standard_normal()
        if choice.audit_at:
            psnr = typical(choice.audit_at, call, **model) + luck
            record = record.after_audit(Audit(call, choice.audit_at, {"images": (psnr,)}))
            audited.append(number)
        else:
            record = record.after_call()
            psnr = typical(choice.computed, call, **model) + luck if choice.computed else math.inf
            others.append(((choice.computed or call.steps) / call.steps, psnr))
    return audited, np.array(others)


def test_a_setting_is_audited_first_then_ever_less_often_but_never_not():
    audited, _ = stream([CALL] * 1600, 30)
    assert audited[:5] == [1, 3, 11, 29, 61] and np.diff(audited)[-1] == np.diff(audited).max() == MAX_GAP


@pytest.mark.parametrize("model", [{}, {"at_half": 38, "slope": 12}, {"at_half": 62, "slope": 40}])
def test_about_nine_images_in_ten_reach_the_target_whatever_the_model(model):
    calls = np.concatenate([stream([CALL] * 40, 30, seed, **model)[1] for seed in range(12)])
    assert 0.87 < np.mean(calls[:, 1] >= 29) < 0.99 and calls[:, 0].mean() < 0.75


def test_a_target_past_the_rounding_runs_every_step_and_stops_paying_for_audits():
    audited, calls = stream([CALL] * 600, 55, scatter=1, ceiling=45)
    assert len(audited) <= 4 and (calls[:, 0] == 1).all()


def test_a_script_with_a_fixed_seed_is_audited_ever_less_often_too():
    assert all(len(stream([CALL] * 300, target, scatter=0)[0]) <= 8 for target in range(30, 46, 2))


def test_changing_settings_share_their_audits():
    random = np.random.default_rng(0)
    calls = [
        replace(CALL, steps=int(random.choice([20, 30, 40, 50])), size=size, scales={"guidance_scale": scale})
        for size, scale in zip(random.choice([2304, 4096, 16384], 100), random.choice([2, 4, 7], 100), strict=True)
    ]
    audited, others = stream(calls, 30)
    assert 4 <= len(audited) <= 15 and np.mean(others[:, 1] >= 29) > 0.85


def audited_at(computed, *psnr, call=CALL):
    return Record().after_audit(Audit(call, computed, {"images": psnr}))


@pytest.mark.parametrize(
    ("change", "is_near"),
    [
        ({"steps": 30}, True),
        ({"steps": 12}, False),
        ({"size": 6000}, True),
        ({"size": 16384}, False),
        ({"first_level": 0.6}, False),
        ({"scales": {"guidance_scale": 5.5}}, True),
        ({"scales": {"guidance_scale": 12.0}}, False),
        ({"scales": {}}, False),
    ],
)
def test_only_a_far_setting_is_audited_at_once(change, is_near):
    choice = choose(audited_at(20, 55.0), replace(CALL, **change), 30, 40)
    assert (choice.audit_at is None) == (choice.computed is not None) == is_near


@settings(max_examples=30)
@given(st.integers(2, 35), st.lists(st.floats(0, 150), min_size=1, max_size=5), st.floats(10, 70), st.integers(2, 40))
def test_a_higher_target_never_takes_fewer_steps_and_none_passes_the_ceiling(computed, psnr, target, most):
    low, high = (choose(audited_at(computed, *psnr), CALL, each, most) for each in (target, target + 5))
    assert (low.computed or 41) <= (high.computed or 41)
    assert all((count or 0) <= most for choice in (low, high) for count in (choice.computed, choice.audit_at))


def test_more_images_buy_fewer_steps_and_a_repeated_one_buys_none():
    once = audited_at(20, 50.0)
    assert once.after_audit(once.audits[0]).audits == once.audits
    assert choose(audited_at(20, 48, 49, 50, 51, 52), CALL, 35, 40).computed < choose(once, CALL, 35, 40).computed
    assert reached_by([50] * 2) < reached_by([50] * 20) > reached_by([40, 60] * 10)


def test_a_plain_budget_has_an_estimate_only_near_an_audit():
    record = audited_at(20, 50.0)
    assert estimates(record, CALL, 20) == {"images": 50} and 40 < estimates(record, CALL, 15)["images"] < 50
    assert not estimates(record, CALL, 6) and not estimates(record, replace(CALL, size=10**6), 20)


def test_the_worst_output_sets_the_steps():
    both = Record().after_audit(Audit(CALL, 20, {"video": (60.0,), "sound": (45.0,)}))
    choice = choose(both, CALL, 30, 40)
    assert choice.computed == choose(audited_at(20, 45.0), CALL, 30, 40).computed
    assert choice.estimates["video"] - choice.estimates["sound"] == pytest.approx(15, abs=0.11)


def test_a_record_is_bounded():
    record = Record()
    for index in range(2 * MAX_AUDITS):
        record = record.after_audit(Audit(CALL, 20, {"images": (float(index),) * 100}))
    assert record.images == MAX_AUDITS * MAX_IMAGES
