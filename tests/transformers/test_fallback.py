"""Where guided `generate` falls back to stock, and what `enable` leaves untouched."""

import copy
import functools
import gc
import inspect
import itertools
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from transformers import (
    AttentionInterface,
    CompileConfig,
    DynamicCache,
    GenerationConfig,
    JanusForConditionalGeneration,
    LogitsProcessorList,
    MusicgenForCausalLM,
    UnbatchedClassifierFreeGuidanceLogitsProcessor,
)
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import cfgcache
from cfgcache import FallbackError, FallbackWarning
from cfgcache.integrations.transformers.internals import CACHE
from tests.fixtures import internals
from tests.fixtures.counting import probe
from tests.fixtures.language import IMAGE_TOKEN, arguments, assert_same, build, cache_free, enabled, generate


def assert_left_to_stock(model, given, reason):
    """`given` makes the arguments anew, since a call fills the cache that it is given."""
    stock = generate(model, **given())
    with cfgcache.enable(model) as handle:
        with pytest.warns(FallbackWarning, match=reason):
            assert_same(generate(model, **given()), stock, tolerance=0)
        assert handle.report().fallbacks and not handle.report().applied
        with handle.options(strict=True), pytest.raises(FallbackError, match=reason):
            generate(model, **given())


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("Gemma2ForCausalLM", {"head_dim": 8}, "softcap"),
        ("GptOssForCausalLM", {"head_dim": 8, "num_local_experts": 4}, "attention sinks"),
        ("Llama4ForCausalLM", {"head_dim": 8, "intermediate_size_mlp": 8, "num_local_experts": 2}, "chunked"),
        ("LlamaForCausalLM", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"]}, "recurrent layers"),
        ("Gemma3ForCausalLM", {"use_bidirectional_attention": True}, "bidirectional"),
        ("GPT2LMHeadModel", {"reorder_and_upcast_attn": True, "attn_implementation": "eager"}, "reorder_and_upcast"),
        ("OlmoForCausalLM", {}, "not of a supported family"),
    ],
)
def test_a_model_that_is_not_understood(name, changes, reason):
    assert_left_to_stock(build(name, **changes), arguments().copy, reason)


@pytest.mark.parametrize("kind", [JanusForConditionalGeneration, MusicgenForCausalLM])
def test_a_model_with_guidance_of_its_own(kind):
    model = kind.__new__(kind)  # its class is reason enough
    torch.nn.Module.__init__(model)
    model.config = kind.config_class()
    with cfgcache.enable(model, strict=True), pytest.raises(FallbackError, match="generate of its own"):
        model.generate(guidance_scale=3.0)


def started(model, given):
    return {CACHE: model(given["input_ids"][:, :3])[CACHE]}


def own_guidance(model, _):
    return {"logits_processor": LogitsProcessorList([UnbatchedClassifierFreeGuidanceLogitsProcessor(3.0, model)])}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"use_cache": False}, "use_cache"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"prefill_chunk_size": 2}, "prefill_chunk_size"),
        ({"token_type_ids": torch.zeros(1, 7, dtype=torch.long)}, "token_type_ids"),
        ({"negative_prompt_attention_mask": torch.tensor([[1, 1, 0]])}, "negative prompt is masked other than"),
        ({"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1, 1]])}, "a prompt is masked other than"),
        ({"is_causal": False}, "is_causal"),
        (lambda *_: {CACHE: DynamicCache(config=build("MistralForCausalLM").config)}, "other sliding windows"),
        (lambda *given: started(*given) | {"attention_mask": torch.tensor([[0] * 4 + [1] * 3])}, "does not cover"),
        (own_guidance, "processor of its own"),
    ],
)
def test_a_call_that_is_not_understood(changes, reason):
    model, given = build("GPT2LMHeadModel"), arguments()
    assert_left_to_stock(model, lambda: given | (changes(model, given) if callable(changes) else changes), reason)


def test_gemmas_images_stay_on_stock_and_its_text_does_not():
    model, given = build("Gemma3ForConditionalGeneration"), arguments(token_type_ids=torch.zeros(1, 7).long())
    assert_same(enabled(model, given)[0], generate(model, **given))
    given["input_ids"][:, 1:5], given["token_type_ids"][:, 1:5] = IMAGE_TOKEN, 1
    assert_left_to_stock(model, (given | {"pixel_values": torch.randn(1, 3, 8, 8)}).copy, "token_type_ids")


class Shift(torch.nn.Module):
    def forward(self, x):
        return x.roll(1, 1)


def own_attention(model):
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    AttentionInterface.register("halved", lambda *args, **kwargs: (sdpa(*args, **kwargs)[0] / 2, None))
    model.set_attn_implementation("halved")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.train(), "training mode"),
        (lambda model: setattr(model.model.layers[0], "mlp", Shift()), "layers.0.mlp has a forward from outside"),
        (lambda model: setattr(model.model.layers[0].mlp, "forward", Shift().forward), "has a replaced forward"),
        (lambda model: model.compile(backend="eager"), "the model is compiled"),
        (lambda model: torch.ao.quantization.quantize_dynamic(model, inplace=True), "may quantise its input"),
        (own_attention, "'halved'"),
    ],
)
def test_a_model_that_was_changed(change, reason):
    model = build(num_hidden_layers=1)
    change(model)
    assert_left_to_stock(model, arguments(max_new_tokens=1).copy, reason)


def test_a_patched_eager_attention(monkeypatch):
    stock = modeling_llama.eager_attention_forward
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", lambda *a, **kw: (stock(*a, **kw)[0] / 2, None))
    assert_left_to_stock(build(attn_implementation="eager"), arguments().copy, "'eager'")


def newer_release(monkeypatch, change):
    """Llama's layers pass `change(args, keywords)` to their attention function, from code that is transformers' own."""

    class Interface:
        def get_interface(self, *names):
            attend = ALL_ATTENTION_FUNCTIONS.get_interface(*names)

            def changed(*args, **keywords):
                args, keywords = change(args, keywords)
                return attend(*args, **keywords)

            return changed

    monkeypatch.setattr(modeling_llama, "ALL_ATTENTION_FUNCTIONS", Interface())


def favour_last_key(args):
    return (torch.arange(args[2].shape[2]) == args[2].shape[2] - 1).expand(1, 1, args[1].shape[2], -1) * 3.0


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda args, given: (args, given | {"position_bias": favour_last_key(args)}), "position_bias"),
        (lambda args, given: (args, given | {"is_causal": False}), "is_causal=False"),
        (lambda args, given: (args, given | {"dropout": 1.0}), "dropout"),
        (lambda args, given: (args, given | {"normalise": False}), "normalise"),
        (lambda args, given: ((*args[:4], favour_last_key(args)), given), "an attention_mask of its own"),
        (lambda args, given: ((*args, given.pop("dropout"), given.pop("scaling") * 3), given), "further positional"),
    ],
)
def test_an_argument_of_attention_that_is_not_understood(change, reason, monkeypatch):
    newer_release(monkeypatch, change)
    model, given, reason = build(), arguments(), f"layer 0 is given {reason}"
    stock = generate(model, **given)
    with cfgcache.enable(model) as handle:
        with pytest.warns(FallbackWarning, match=reason):
            assert_same(generate(model, **given), stock)
        assert reason in handle.report().fallbacks[0] and not handle.report().applied
        with handle.options(strict=True), pytest.raises(FallbackError, match=reason):
            generate(model, **given)


def test_arguments_of_attention_that_are_named_or_switched_off_stay_fast(monkeypatch):
    off = {"position_bias": None, "is_causal": True, "output_attentions": False}
    names = ("value", "attention_mask")
    newer_release(monkeypatch, lambda args, given: (args[:3], given | off | dict(zip(names, args[3:], strict=True))))
    model, given = build(), arguments()
    assert_same(enabled(model, given)[0], generate(model, **given))


def test_an_argument_that_only_the_compiled_step_meets(monkeypatch):
    bias = torch.zeros(1, 1, 1, 1)
    newer_release(monkeypatch, lambda a, given: (a, given | {"position_bias": bias if a[1].shape[2] == 1 else None}))
    model, given = build(num_hidden_layers=1), arguments(cache_implementation="static", max_new_tokens=3)
    stock = generate(model, **given)
    torch.compiler.reset()
    config = CompileConfig(fullgraph=True, mode=None, backend="eager")
    internals.compile_on_any_device(config)
    with cfgcache.enable(model), pytest.warns(FallbackWarning, match="is given position_bias"):
        assert_same(generate(model, **given, compile_config=config), stock)


def test_an_input_that_the_decoding_loop_adds(monkeypatch):
    model, given = build("GPT2LMHeadModel"), arguments()
    prepare = type(model).prepare_inputs_for_generation

    @functools.wraps(prepare)
    def with_types(self, *args, **kwargs):
        inputs = prepare(self, *args, **kwargs)
        return inputs | {"token_type_ids": torch.ones_like(inputs["input_ids"])}

    monkeypatch.setattr(type(model), "prepare_inputs_for_generation", with_types)
    stock = generate(model, **given)
    with cfgcache.enable(model), pytest.warns(FallbackWarning, match="the model is given token_type_ids"):
        assert_same(generate(model, **given), stock)


def test_router_logits_in_the_config():
    model, given = build("MixtralForCausalLM", output_router_logits=True), arguments()
    assert_same(enabled(model, given)[0], generate(model, **given))


def edit(change):
    return lambda _, __, output: (change(output), None)[1]


@pytest.mark.parametrize(
    "hook",
    [
        lambda _, __, output: output + output[:, -1:],
        lambda _, __, output: output + 1 if output.shape[1] == 1 else None,
        edit(lambda output: output.data[:, -1].add_(1)),
        edit(lambda output: output[1, -1].add_(1)),
        functools.partial(lambda calls, _, __, output: output * 2 if next(calls) % 2 else None, itertools.count()),
    ],
    ids=["returned", "decoding only", "through data", "one row", "counting"],
)
def test_a_hook_that_edits_gets_a_forward_for_each_branch(hook):
    model, given = build(), arguments([7, 4], [3, 3])
    model.model.layers[0].mlp.register_forward_hook(hook)
    stock = generate(model, **given)
    with cfgcache.enable(model), pytest.warns(FallbackWarning, match="hook on model.layers.0.mlp"):
        assert_same(generate(model, **given), stock)


def test_a_window_that_only_stocks_cache_applies():
    model, given = build(sliding_window=4), arguments([7, 4], [3, 3])
    stock = generate(model, **given)
    with cfgcache.enable(model), pytest.warns(FallbackWarning, match="attention of layer 0"):
        assert_same(generate(model, **given), stock)


@pytest.mark.parametrize("failing", [0, 3])
@pytest.mark.parametrize("mode", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=["beams", "drafts"])
def test_running_out_of_memory_changes_no_score(mode, failing):
    model = build("Gemma3ForCausalLM")
    given = arguments([8, 3], [2, 5], **mode) if "num_beams" in mode else arguments([8], [5], **mode)
    given["input_ids"][0, 4:] = given["input_ids"][0, :4]
    expected, calls = cache_free(model, given), iter(range(100))

    def fail(*_):
        if next(calls) == failing:
            raise torch.OutOfMemoryError

    model.model.layers[1].register_forward_pre_hook(probe(fail))
    with cfgcache.enable(model) as handle, pytest.warns(FallbackWarning, match="does not fit"):
        assert_same(generate(model, **given), expected)
    assert handle.report().forwards == handle.report().passes - failing


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"negative_prompt_ids": torch.ones(2, 0).long()}, r"at least one token, got \[2, 0\]"),
        ({"negative_prompt_ids": torch.ones(3, 3).long()}, "3 rows for 2 prompts"),
        ({"negative_prompt_attention_mask": torch.ones(2, 4)}, r"is \[2, 4\] but negative_prompt_ids is \[2, 3\]"),
    ],
)
def test_a_bad_negative_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        enabled(build(), arguments([4, 4], [3, 3], **changes))


def test_unguided_calls_are_untouched_and_guidance_may_come_from_a_config():
    model, given = build(), arguments([5], None)
    del given["guidance_scale"]
    stock = generate(model, **given)
    with cfgcache.enable(model, strict=True) as handle:
        assert_same(generate(model, **given), stock, tolerance=0)
        assert "no guidance_scale" in handle.report().fallbacks[0]
        model.generate(given["input_ids"], GenerationConfig(guidance_scale=2.0, max_new_tokens=3))
        assert handle.report().forwards == 3
        model.generation_config.guidance_scale = 2.0
        for changes, forwards in (({}, 8), ({"guidance_scale": 1}, 0)):
            generate(model, **given, **changes)
            assert handle.report().forwards == forwards
        with handle.options(pack=False):
            generate(model, **given)
            assert handle.report().fallbacks == ["pack is False"]
        with handle.options(budget=0.5), pytest.raises(FallbackError, match="no passes to predict"):
            generate(model, **given)


def test_lora_and_a_model_once_asked_for_hidden_states_stay_fast():
    base, given = build(), arguments([7, 4], [3, 3])
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    model(given["input_ids"], output_hidden_states=True)
    stock = generate(model, **given)
    with cfgcache.enable(base, strict=True) as handle, torch.inference_mode():
        assert_same(generate(model, **given), stock)
    assert handle.report().forwards == 8


def test_threads_share_a_model():
    model, barrier = build(), threading.Barrier(3, timeout=20)
    calls = [arguments([7, 4], [3, 3]), arguments([5], [9]), arguments([6], None, guidance_scale=None)]
    stock = [generate(model, **given) for given in calls]
    in_step = LogitsProcessorList([lambda _, scores: (barrier.wait(), scores)[1]])
    with cfgcache.enable(model, strict=True) as handle, ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda given: (generate(model, **given, logits_processor=in_step), handle.report()), calls)
        for (ours, report), expected, forwards in zip(results, stock, (8, 8, 0), strict=True):
            assert_same(ours, expected)
            assert report.forwards == forwards


def test_nothing_is_left_behind():
    model, given = build(), arguments()
    stock, before, signature = generate(model, **given), dict(vars(model)), inspect.signature(model.generate)
    handle = cfgcache.enable(model)
    assert inspect.signature(model.generate) == signature
    with pytest.raises(ZeroDivisionError):
        generate(model, **given, logits_processor=LogitsProcessorList([lambda *_: 1 / 0]))
    assert "get_interface" not in vars(ALL_ATTENTION_FUNCTIONS)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert clone.generate.__self__ is clone
        assert_same(generate(clone, **given), stock, tolerance=0)
        assert_same(enabled(clone, given)[0], stock)
    handle.disable()
    assert vars(model) == before
    cfgcache.enable(model)
    generate(model, **given)
    dropped = weakref.ref(model)
    del model
    gc.collect()
    assert dropped() is None
