"""`register_family`, on the example's model."""

import runpy
from pathlib import Path

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel

import cfgcache
from cfgcache.integrations.diffusers import register_family
from cfgcache.integrations.diffusers.families import REGISTERED
from tests.fixtures.counting import probe

NAMES = {"latents": "canvas", "time": "noise_level"}


@pytest.fixture
def pipe():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_model.py"))
    yield example["PainterPipeline"](example["Painter"]().eval(), FlowMatchEulerDiscreteScheduler())
    REGISTERED.pop(example["Painter"], None)


def run(pipe, **options):
    inputs = torch.randn(2, 16, 32), torch.randn(2, 8, 32), torch.randn(2, 8, 32)
    stock, rows = pipe(*inputs), {"read_prompt": 0, "look.1": 0, "paint": 0}
    for name in rows:
        count = lambda _, args, name=name: rows.update({name: rows[name] + len(args[0])})  # noqa: E731
        pipe.painter.get_submodule(name).linear1.register_forward_pre_hook(probe(count))
    with cfgcache.enable(pipe, **options) as handle:
        error = (pipe(*inputs) - stock).norm() / stock.norm()
    return error, rows, handle.report()


@pytest.mark.parametrize(("pack", "text_rows"), [(False, 4), (True, 8)])
def test_each_stage_runs_once_for_each_input(pipe, pack, text_rows):
    register_family(type(pipe.painter), **NAMES, text_stages=["read_prompt"], image_stages=["look"], batched=["prompt"])
    error, rows, report = run(pipe, pack=pack, strict=True)
    assert error < 1e-4 and report.passes_packed == 19 * pack
    assert rows == {"read_prompt": text_rows, "look.1": 2 * (20 + 1), "paint": 4 * 20}


def test_a_budget_knows_its_arguments(pipe):
    register_family(type(pipe.painter), **NAMES)
    _, rows, report = run(pipe, budget=0.5, strict=True)
    assert report.spent == 0.5 and rows["paint"] == 4 * 10


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        ({"text_stages": ["look"]}, "inputs of a shared"),
        ({"image_stages": ["paint"]}, "inputs of a shared"),
        ({"image_stages": ["read_prompt"]}, "inputs of a shared"),
        ({"text_stages": ["missing"]}, "no module of Painter is named 'missing'"),
    ],
)
def test_a_wrong_declaration_costs_only_time(pipe, wrong, reason, pack):
    register_family(type(pipe.painter), **NAMES, **wrong, batched=["prompt"])
    with pytest.warns(cfgcache.FallbackWarning, match=reason):
        assert run(pipe, pack=pack)[0] < 1e-4


@pytest.mark.parametrize(
    ("keywords", "error", "text"),
    [
        ({}, ValueError, "has no argument 'hidden_states'; it has canvas"),
        (NAMES | {"batched": ["text"]}, ValueError, "has no argument 'text'"),
        (NAMES | {"text_stages": ["look("]}, ValueError, "not a regular expression"),
        (NAMES | {"image_stages": [3]}, TypeError, "must hold strings"),
    ],
)
def test_a_mistake_registers_nothing(pipe, keywords, error, text):
    with pytest.raises(error, match=text):
        register_family(type(pipe.painter), **keywords)
    assert type(pipe.painter) not in REGISTERED


def test_only_a_new_module_class_can_be_registered(pipe):
    with pytest.raises(TypeError, match="subclass"):
        register_family(pipe.painter)
    with pytest.raises(ValueError, match="built-in family Flux"):
        register_family(FluxTransformer2DModel)
