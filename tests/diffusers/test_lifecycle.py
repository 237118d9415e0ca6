"""enable, disable and the handle; what a call leaves behind."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import GPT2Config, GPT2Model

import cfgcache
from tests.fixtures import internals
from tests.fixtures.counting import probe
from tests.fixtures.harness import ONE_PER_FAMILY, assert_exact, build, predictions, worst_error
from tests.fixtures.pipelines import Case


def state(pipe):
    """The identity of everything that cfgcache could have touched."""
    parts = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
    modules = [module for part in parts for module in part.modules()]
    touched = [[id(vars(module).get(name)) for name in ("forward", "processor", "decode")] for module in modules]
    return touched, [internals.forward_hooks(module) for module in modules]


def test_import_leaves_the_big_libraries_alone():
    code = "import sys, cfgcache; print(sorted({'diffusers', 'transformers', 'torchvision'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("name", ONE_PER_FAMILY)
def test_disable_restores_stock_bit_for_bit(name):
    case = build(name)
    stock, before, stock_class = case(), state(case.pipe), type(case.pipe)
    handle = cfgcache.enable(case.pipe)
    case()
    assert handle.report().passes_from_cache and state(case.pipe) == before
    cfgcache.disable(case.pipe)
    assert type(case.pipe) is stock_class and np.array_equal(case(), stock)


@pytest.mark.parametrize("name", ["omnigen-edit", "cosmos3", "sana"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("at_call", [1, 3])
def test_the_call_after_a_failure(name, failure, at_call):
    case = build(name)
    expected, before, calls = predictions(case), state(case.pipe), []

    def fail(*_):
        calls.append(None)
        if len(calls) == at_call:
            raise failure("injected")

    blocks = case.denoiser.layers if hasattr(case.denoiser, "layers") else case.denoiser.transformer_blocks
    with cfgcache.enable(case.pipe, strict=True) as handle:
        with blocks[1].register_forward_pre_hook(probe(fail)), pytest.raises(failure, match="injected"):
            case()
        assert state(case.pipe) == before
        assert worst_error(predictions(case), expected) < 1e-4 and handle.report().passes_from_cache


@pytest.mark.parametrize("target", [None, "a/model", torch.nn.Linear(1, 1), object()])
def test_other_targets_are_a_type_error(target):
    for function in (cfgcache.enable, cfgcache.disable):
        with pytest.raises(TypeError, match="diffusers pipeline or a transformers model"):
            function(target)


def test_a_transformers_model_with_no_generate_is_left_as_it_is():
    model = GPT2Model(GPT2Config(n_layer=1, n_embd=8, n_head=1))
    before = dict(vars(model))
    with pytest.warns(cfgcache.FallbackWarning, match="transformers model"), cfgcache.enable(model) as handle:
        assert handle.report().fallbacks and vars(model) == before
    with pytest.raises(cfgcache.FallbackError):
        cfgcache.enable(model, strict=True)


def test_a_second_enable_replaces_the_first():
    case = build("sana")
    stock_class = type(case.pipe)
    first, second = cfgcache.enable(case.pipe), cfgcache.enable(case.pipe)
    first.disable()
    case()
    assert (first.report().passes, second.report().passes) == (0, 3)
    second.disable()
    second.disable()
    cfgcache.disable(case.pipe)
    assert type(case.pipe) is stock_class


def test_bad_options_change_nothing():
    case = build("sana")
    handle = cfgcache.enable(case.pipe)
    with pytest.raises(ValueError, match="backend must be"):
        cfgcache.enable(case.pipe, backend="flash")
    with pytest.raises(TypeError, match="strict must be"), handle.options(strict="no"):
        pass
    case()
    assert handle.report().passes_from_cache == 2


def test_options_last_for_their_block_and_a_named_back_end_must_serve():
    case = build("sana")
    handle = cfgcache.enable(case.pipe)
    with handle.options(backend="fused"), pytest.raises(ValueError, match="float16 or bfloat16"):
        case()
    case()
    assert handle.report().attention_calls == {"sdpa": 6}


def test_others_see_no_difference(tmp_path):
    case, other = build("sana"), build("sana")
    signature = inspect.signature(case.pipe.__call__)
    case.pipe.save_pretrained(tmp_path / "stock")
    handle = cfgcache.enable(case.pipe)
    case.pipe.save_pretrained(tmp_path / "enabled")
    files = [[path.read_bytes() for path in sorted(root.rglob("*.*"))] for root in tmp_path.iterdir()]
    assert files[0] == files[1] != []
    assert inspect.signature(case.pipe.__call__) == signature and isinstance(case.pipe, type(other.pipe))

    twins = [copy.deepcopy(case.pipe), pickle.loads(pickle.dumps(case.pipe)), type(case.pipe)(**case.pipe.components)]
    for twin in twins:
        assert np.array_equal(Case(twin, case.inputs)(), other())
    assert handle.report().passes == 0


def test_the_pipeline_keeps_its_handle_and_the_handle_does_not_keep_the_pipeline():
    case = build("sana")
    handle = weakref.ref(cfgcache.enable(case.pipe))
    gc.collect()
    case()
    handle, model = handle(), weakref.ref(case.denoiser)
    del case
    gc.collect()
    assert model() is None and handle.report().passes_from_cache == 2


def test_threads_share_a_denoiser():
    """Two calls of one enabled pipeline and one of a stock twin, held in step inside the same block."""
    case = build("sd")
    case.pipe.scheduler.step = lambda prediction, _, latents, **__: (latents - 0.01 * prediction,)  # has no state
    case.pipe.scheduler.scale_model_input = lambda latents, _: latents
    twin = Case(type(case.pipe)(**case.pipe.components, requires_safety_checker=False), case.inputs)
    jobs = [(caller, {"prompt_embeds": torch.randn(1, 77, 24)}) for caller in (case, case, twin)]
    expected = [caller(output_type="latent", **changes) for caller, changes in jobs]
    before, barrier = state(case.pipe), threading.Barrier(3, timeout=60)
    handle = cfgcache.enable(case.pipe, strict=True)

    def meet(*_):
        barrier.wait()

    def work(job):
        return job[0](output_type="latent", **job[1]), handle.report().passes_from_cache

    with case.denoiser.mid_block.register_forward_hook(probe(meet)), ThreadPoolExecutor(3) as pool:
        got, reused = zip(*pool.map(work, jobs), strict=True)
    assert reused == (2, 2, 0) and state(case.pipe) == before
    torch.testing.assert_close(list(got[:2]), expected[:2], atol=1e-5, rtol=1e-5)
    assert torch.equal(got[2], expected[2])


def test_a_callback_meets_stock_processors_and_may_decode_a_preview():
    case, seen = build("sd"), set()

    def preview(pipe, step, timestep, tensors):
        seen.update(type(processor).__name__ for processor in pipe.unet.attn_processors.values())
        pipe.vae.decode(tensors["latents"])
        return {}

    assert assert_exact(case, callback_on_step_end=preview).caches_built == 1
    assert seen == {"AttnProcessor2_0"}
