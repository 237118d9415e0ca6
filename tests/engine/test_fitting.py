"""A profile's arithmetic, with no pipeline."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cfgcache.budget.fitting import EMPHASES, Placer, fit_weights, gram, points
from cfgcache.budget.solver import MAX_WEIGHT, Solver, moved, term_counts


def trajectory(outputs, noise=0.0):
    """The Gram matrix of Euler's method on these outputs, and its levels."""
    latents = [torch.randn_like(outputs[0])]
    for output in outputs:
        latents.append(latents[-1] - output / len(outputs) + noise * torch.randn_like(output))
    return gram([*latents[:-1], *outputs, *latents[1:]]), np.linspace(1, 0, len(outputs) + 1)[:-1].tolist()


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_computed_steps_go_where_the_output_changes(noise):
    plateaus = torch.randn(4, 20_000, dtype=torch.float64).repeat_interleave(torch.tensor([3, 1, 6, 2]), 0)
    placer = Placer(*trajectory(list(plateaus), noise), noisy=bool(noise), forced=())
    assert {placer.place(4, emphasis) for emphasis in EMPHASES} == {"F..FF.....F."}


@settings(max_examples=40)
@given(st.data(), st.integers(3, 30), st.booleans())
def test_any_count_can_be_placed_around_the_steps_that_must_run(data, length, noisy):
    forced = data.draw(st.sets(st.integers(1, length - 1), max_size=length - 2))
    count = data.draw(st.integers(len(forced) + 1, length))
    outputs = data.draw(st.sampled_from([torch.randn, torch.zeros, torch.ones]))(length, 8)
    passes = Placer(*trajectory(list(outputs)), noisy, forced).place(count, EMPHASES[0])
    assert len(passes) == length and passes.count("F") == count and all(passes[step] == "F" for step in (0, *forced))


def test_weights_are_recovered_despite_one_wild_sample():
    truth, grams = torch.tensor([0.0, 0.5, -2.0]), []
    for sample in range(4):
        terms = torch.randn(3, 1000)
        target = (truth if sample else -5 * truth + 3) @ terms + 0.01 * torch.randn(1000)
        grams.append(gram([*terms, target]))
    assert fit_weights(grams) == pytest.approx(truth.tolist(), abs=0.02)


@pytest.mark.parametrize("target", [torch.zeros(50), torch.ones(50)])
def test_weights_stay_bounded_on_terms_that_are_alike_or_empty(target):
    base = torch.randn(50)
    weights = fit_weights([gram([base, base + 1e-6, torch.zeros(50), target])])
    assert np.linalg.norm(weights) <= (MAX_WEIGHT if target.any() else 0)


@given(st.text("Fc.", max_size=30), st.booleans())
def test_the_solver_has_the_terms_that_a_file_is_checked_for(rest, noisy):
    passes, solver = "F" + rest, Solver(noisy)
    ends = [end for step in range(len(passes)) if (end := solver.step(passes, step, *torch.ones(3, 1)))]
    assert [(segment, len(terms)) for segment, terms in ends] == list(enumerate(term_counts(passes, noisy)))


def test_half_precision_is_summed_in_fp32():
    terms = [torch.tensor([value], dtype=torch.bfloat16) for value in (1.0, 256.0, 256.0)]
    result = moved(terms, [0.5, 100, -100])
    assert (result.item(), result.dtype, terms[0].item()) == (1.5, torch.bfloat16, 1)


def test_points_are_the_same_each_time_and_reach_every_channel():
    image = torch.arange(3.0).expand(300, 300, 3)
    assert torch.equal(points(image, 3000), points(image, 3000))
    assert points(image, 3000).long().bincount().min() > 900
