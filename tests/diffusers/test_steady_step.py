"""What a steady step asks of the host and the device, counted; and what happens if its trust is misplaced."""

import diffusers
import pytest
import torch

import cfgcache
from tests.fixtures.counting import steady_step
from tests.fixtures.harness import CASES, build, predictions, worst_error

# Deep enough that the few operations of a pass's own weigh no more than at real depth.
DEEP = {
    "sd": {"layers_per_block": 2},
    "sdxl": {"layers_per_block": 2},
    "sana": {"num_layers": 6},
    "pixart-sigma": {"num_layers": 6},
    "flux": {"num_layers": 3, "num_single_layers": 6},
    "qwen-image": {"num_layers": 6},
    "wan": {"num_layers": 6},
}
# diffusers' guiders hook the model between its passes, as a callback might.
LIBRARY_LOOPS = [name for name in CASES if not name.startswith("modular")]


def added_waits(case, steps=(5, 6), **options):
    stock = steady_step(case, steps)
    with cfgcache.enable(case.pipe, strict=True, **options) as handle:
        ours = steady_step(case, steps)
    assert handle.report().applied
    return ours.by_wait - stock.by_wait


@pytest.mark.parametrize(
    "name", [name if name in DEEP else pytest.param(name, marks=pytest.mark.slow) for name in LIBRARY_LOOPS]
)
def test_the_exact_mode_adds_no_wait(name):
    steps = (20, 24) if name.startswith("wan2.2") or name.endswith(("img2img", "-video")) else (5, 6)
    assert not added_waits(build(name), steps)


@pytest.mark.parametrize("predict", ["all", "guidance"])
@pytest.mark.parametrize("name", ["sd", "flux", pytest.param("wan", marks=pytest.mark.slow)])
def test_a_budget_adds_no_wait(name, predict):
    assert not added_waits(build(name), (24, 28), budget=0.75, predict=predict)


@pytest.mark.filterwarnings("ignore:the scheduler adds noise")
def test_nor_does_it_under_a_scheduler_that_adds_noise():
    case = build("sd")
    case.pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler()
    assert not added_waits(case, (16, 20), budget=0.75)


@pytest.mark.parametrize("pack", ["auto", False])
@pytest.mark.parametrize("name", [*DEEP, "omnigen-edit"])
def test_a_step_dispatches_no_more_than_stocks(name, pack):
    case = build(name, **DEEP.get(name, {"num_layers": 6}))
    stock = steady_step(case, (4, 5))
    with cfgcache.enable(case.pipe, strict=True, pack=pack):
        assert steady_step(case, (4, 5)).ops <= (1.02 if name in DEEP else 1.2) * stock.ops


def test_beside_a_callback_every_step_is_compared_by_value():
    """It edits through `.data`, which no count of edits shows, long after the first steps."""
    case = build("flux")
    negative = case.inputs["negative_prompt_embeds"]

    def edit(pipe, step, *_):
        if step in (5, 7):
            negative.data.neg_()
        return {}

    call = {"num_inference_steps": 10, "callback_on_step_end": edit}
    expected = predictions(case, **call)
    with cfgcache.enable(case.pipe, strict=True) as handle:
        assert worst_error(predictions(case, **call), expected) < 1e-4
    assert handle.report().passes_packed > 3


def test_misplaced_trust_never_returns_an_image(monkeypatch):
    """As a later diffusers might: late in the loop, the branches of one batch get different latents."""
    case = build("sd")
    scheduler = type(case.pipe.scheduler)
    scale = scheduler.scale_model_input

    def part_late(self, sample, timestep):
        return scale(self, sample, timestep) + (timestep < 300) * torch.arange(len(sample)).view(-1, 1, 1, 1)

    monkeypatch.setattr(scheduler, "scale_model_input", part_late)
    expected = predictions(case, num_inference_steps=10)
    with cfgcache.enable(case.pipe, strict=True) as handle:
        with pytest.raises(RuntimeError, match="Call it again"):
            case(num_inference_steps=10)
        assert worst_error(predictions(case, num_inference_steps=10), expected) < 1e-4
    assert "image stages shared" in handle.report().applied
