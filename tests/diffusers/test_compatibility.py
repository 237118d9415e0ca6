"""cfgcache beside adapters, offload, compiling and other caches, and pipelines in servers."""

import gc
import itertools
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from diffusers.hooks import TaylorSeerCacheConfig

import cfgcache
from cfgcache.integrations.diffusers import families
from tests.fixtures import internals, language
from tests.fixtures.counting import LiveBytes, count_flops, probe
from tests.fixtures.harness import CASES, assert_exact, assert_falls_back, build, predictions, worst_error
from tests.fixtures.pipelines import Case, embeddings
from tests.fixtures.setups import NO_BUDGET, NO_EXACT_SAVING, SETUPS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")]


@pytest.fixture(autouse=True)
def keep_diffusers_backend():
    with internals.keeping_attention_backend():
        yield


def run(name, steps, order=None, **options):
    """On a new case each time, since caches and callbacks leave their mark."""
    torch.manual_seed(0)
    make, set_up = SETUPS[name]
    case = make()
    handle = cfgcache.enable(case.pipe, **options) if order == "enable first" else None
    set_up(case)
    if order == "enable last":
        handle = cfgcache.enable(case.pipe, **options)
    return predictions(case, num_inference_steps=steps, output_type="latent"), handle and handle.report()


@pytest.mark.parametrize("name", SETUPS)
def test_the_exact_mode_beside(name):
    expected, _ = run(name, 4)
    for order in ("enable first", "enable last"):
        got, report = run(name, 4, order)
        assert worst_error(got, expected) < 1e-4
        if name not in NO_EXACT_SAVING:
            assert report.applied and (report.passes_from_cache or "other families" in name)
        else:
            assert report.fallbacks and not report.applied


@pytest.mark.parametrize("name", SETUPS)
def test_a_budget_beside(name, monkeypatch):
    if name in NO_BUDGET:
        got, report = run(name, 4, "enable first", budget=0.75)
        assert worst_error(got, run(name, 4)[0]) < 1e-4
        assert any(re.search("cache of its own|training mode", reason) for reason in report.fallbacks)
        return
    got, report = run(name, 16, "enable first", budget=0.75)
    assert report.passes_predicted and report.spent < 0.9
    monkeypatch.setattr(families, "family_of", lambda _: None)  # the same budget, over stock's passes
    assert worst_error(got, run(name, 16, "enable last", budget=0.75)[0]) < 1e-3


@pytest.mark.parametrize("name", [name for name in SETUPS if re.search("Cache|Taylor|PAB|cache", name)])
def test_the_other_cache_does_skip(name):
    case = SETUPS[name][0]()
    alone = predictions(case, num_inference_steps=4, output_type="latent")
    assert worst_error(run(name, 4)[0], alone) > 1e-3


@pytest.mark.parametrize("pattern", [r"condition_embedder\.text_embedder", r"blocks\.0\.attn2\.to_k"])
def test_a_cache_on_the_texts_own_modules_is_left_to_stock(pattern):
    case = build("wan")
    case.denoiser.enable_cache(TaylorSeerCacheConfig(3, 2, cache_identifiers=[pattern]))
    assert_falls_back(case, "has the diffusers hook 'taylorseer_cache'")


def test_an_ip_adapter_saves_work():
    make, set_up = SETUPS["IP-Adapter, with a scale that a callback changes"]
    set_up(case := make())
    stock = count_flops(case)
    with cfgcache.enable(case.pipe, strict=True):
        assert count_flops(case) < 0.98 * stock


@pytest.mark.parametrize("name", ["wan-image", "ltx", "cosmos3", "qwen-image-padded", "krea2"])
def test_the_users_attention_backend_does_all_the_attending(name, monkeypatch):
    """This one halves its result, so a row that went past it would show."""
    kernels = internals.attention_kernels()
    stock = kernels[internals.MATH_BACKEND]
    monkeypatch.setitem(kernels, internals.MATH_BACKEND, lambda **arguments: stock(**arguments) / 2)
    case = build(name)
    case.denoiser.set_attention_backend(internals.MATH_BACKEND)
    assert list(assert_exact(case, pack=True).attention_calls) == [f"diffusers {internals.MATH_BACKEND}"]


@pytest.mark.parametrize("name", ["ltx", "wan"])
def test_cudnn_is_never_given_a_single_key(name, monkeypatch):
    """As an empty negative prompt would."""
    kernels, lengths = internals.attention_kernels(), set()
    native = kernels["native"]
    monkeypatch.setitem(
        kernels, internals.CUDNN_BACKEND, lambda **given: lengths.add(given["key"].shape[1]) or native(**given)
    )
    case = build(name, negative=(int(name == "ltx"),))
    case.denoiser.set_attention_backend(internals.CUDNN_BACKEND)
    assert assert_exact(case).attention_calls and min(lengths) == 2


@pytest.mark.parametrize("name", CASES)
def test_no_linear_layer_is_given_zero_tokens(name, monkeypatch):
    """Some of torchao's fail on them."""
    sizes, linear = set(), torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *rest: sizes.add(x.numel()) or linear(x, *rest))
    case = build(name)
    with cfgcache.enable(case.pipe, strict=True) as handle:
        case()
    assert handle.report().applied and min(sizes) > 0


def test_threads_have_their_own_options_and_reports():
    case, barrier = build("sd"), threading.Barrier(4, timeout=60)

    def in_step(*_):
        barrier.wait()
        return {}

    def sharing():
        scheduler = type(case.pipe.scheduler).from_config(case.pipe.scheduler.config)
        pipe = type(case.pipe).from_pipe(case.pipe, scheduler=scheduler)
        return Case(pipe, case.inputs | {"prompt_embeds": torch.randn(1, 77, 24), "output_type": "latent"})

    def work(own, options, **more):
        if options is None:
            return own(num_inference_steps=14, **more), None
        with cfgcache.enable(own.pipe, strict=True) as handle, handle.options(**options):
            return own(num_inference_steps=14, **more), handle.report()

    jobs = [(sharing(), options) for options in ({}, {"budget": 0.75}, {"kv_bits": 8}, None)]
    alone = [work(*job, callback_on_step_end=lambda *_: time.sleep(0) or {}) for job in jobs]  # it waits too
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda job: work(*job, callback_on_step_end=in_step), jobs))
    for (got, report), (expected, own_report) in zip(together, alone, strict=True):
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
        assert report == own_report
    assert [report.exact for _, report in together[:3]] == [True, False, False]


def target(name):
    """The object to enable, the model that it runs, and a call that gives tensors to compare."""
    if name == "generate":
        model, given = language.build(num_hidden_layers=1), language.arguments([5, 3], [2, 2], max_new_tokens=2)
        return model, model, lambda: list(language.generate(model, **given).scores)
    case = build(name, num_layers=1)
    return case.pipe, case.denoiser, lambda: predictions(case, num_inference_steps=2, output_type="latent")


@pytest.mark.parametrize("failure", [ValueError, torch.OutOfMemoryError])
@pytest.mark.parametrize("name", ["omnigen", "wan", "generate"])
def test_a_failure_at_any_module_call(name, failure):
    """Out of memory is survived, and anything else is raised. Either way the next call is right."""
    enabled, model, call = target(name)
    expected, countdown = call(), [0]

    def fail(*_):
        countdown[0] -= 1
        if not countdown[0]:
            raise failure("injected")

    for module in list(model.modules())[1:]:
        module.register_forward_pre_hook(probe(fail))
    before = [set(vars(module)) for module in model.modules()]
    with cfgcache.enable(enabled) as handle:
        call()
        for place in range(1, 1 - countdown[0]):
            countdown[0] = place
            if failure is ValueError:
                with pytest.raises(failure, match="injected"):
                    call()
            else:
                assert worst_error(call(), expected) < 1e-4
            if not place % 10:
                assert worst_error(call(), expected) < 1e-4 and handle.report().caches_built
        countdown[0] = place  # the last call, when every cache is full
        with LiveBytes() as live, suppress(ValueError):
            call()
        assert place > 20 and live.now < handle.report().cache_bytes
    assert [set(vars(module)) for module in model.modules()] == before


@pytest.mark.exhaustive
def test_a_thousand_calls_of_mixed_sizes_leave_memory_flat():
    case, sizes = build("sana", num_layers=1), itertools.cycle([32, 64, 96])
    slots, width = case.inputs["prompt_embeds"].shape[1:]

    def census(calls):
        for index in range(calls):
            prompts = embeddings([1 + index % slots] * (1 + index % 2), [1] * (1 + index % 2), slots, width, True)
            case(**prompts, height=next(sizes), width=32, num_inference_steps=2, output_type="latent")
        gc.collect()
        objects = gc.get_objects()
        return len(objects), sum(item.nbytes for item in objects if type(item) is torch.Tensor and item.is_cpu)

    with cfgcache.enable(case.pipe, strict=True) as handle:
        (objects, nbytes), (later_objects, later_nbytes) = census(40), census(960)
    assert later_nbytes <= nbytes and later_objects < objects + 100 and handle.report().passes_from_cache
