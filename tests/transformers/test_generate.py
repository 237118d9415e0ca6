"""Guided `generate` against stock, and against a cache-free reference where stock is wrong."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from transformers import (
    CompileConfig,
    DynamicCache,
    LogitsProcessorList,
    StaticCache,
    StoppingCriteriaList,
    SuppressTokensLogitsProcessor,
)
from transformers.generation import utils

import cfgcache
from cfgcache.integrations.transformers import linear, storage
from cfgcache.integrations.transformers.internals import CACHE
from cfgcache.integrations.transformers.support import FAMILIES
from tests.fixtures import internals
from tests.fixtures.counting import count_flops, probe
from tests.fixtures.language import CONFIGS, IMAGE_TOKEN, arguments, assert_same, build, cache_free, enabled, generate

each_storage = pytest.mark.parametrize("page_size", [None, 3], ids=["static", "paged"])


def test_each_family_is_tested():
    assert set(CONFIGS) == set(FAMILIES)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_family_gives_stocks_scores_in_one_forward_a_token(name, device):
    model, given = build(name).to(device), arguments([9, 2, 6], [5, 5, 5], device)
    stock, calls = generate(model, **given), []
    with model.get_output_embeddings().register_forward_hook(
        probe(lambda _, args, __: calls.append(args[0].shape[:2]))
    ):
        ours, report = enabled(model, given)
    assert_same(ours, stock)
    assert calls == [(1, 6)] + [(6, 1)] * 7
    assert (report.forwards, report.passes, report.attention_calls) == (8, 16, {"sdpa": 16})
    assert (report.condition_tokens, report.stock_condition_tokens) == (32, 42)
    other = generate(model, **given | {"negative_prompt_ids": given["negative_prompt_ids"].flip(1)})
    assert (other.scores[0] - stock.scores[0]).nan_to_num().abs().max() > 0.05


@pytest.mark.parametrize("name", CONFIGS)
def test_a_family_with_beams_and_padded_negatives(name):
    model, given = build(name), arguments([6, 3], [1, 5], num_beams=2, max_new_tokens=5)
    assert_same(enabled(model, given, page_size=2)[0], cache_free(model, given))


@each_storage
@pytest.mark.parametrize(
    "given",
    [
        lambda: arguments([7, 4], None),
        lambda: arguments([7, 4], [2, 5]),
        lambda: arguments([1], [12], guidance_scale=0.5, max_new_tokens=1),
        lambda: arguments([7, 4], [3, 3], do_sample=True, top_k=20, temperature=1.5, repetition_penalty=1.3),
        lambda: arguments([7, 4], None, do_sample=True, num_return_sequences=3),
        lambda: arguments([5], [2], position_ids=torch.tensor([[3, 4, 9, 10, 11]])),
        lambda: arguments([5, 3], [2, 2], input_ids=None, inputs_embeds=torch.randn(2, 5, 32)),
        lambda: arguments([7, 4], [2, 5], cache_implementation="static"),
    ],
    ids=["default negative", "ragged", "one token", "sampled", "copies", "positions", "embeddings", "static"],
)
def test_a_call_gives_stocks_scores(given, page_size):
    model, given = build("MistralForCausalLM"), {name: value for name, value in given().items() if value is not None}
    assert_same(enabled(model, given, page_size=page_size)[0], generate(model, **given))


@each_storage
@pytest.mark.parametrize(
    "given",
    [
        lambda: arguments([7, 4, 5], [3]),
        lambda: arguments([7, 4], [2, 5], num_beams=3, num_return_sequences=2, eos_token_id=list(range(3, 12))),
        lambda: arguments([7, 4], [2, 5], do_sample=True, top_k=0, num_return_sequences=2),
    ],
    ids=["one negative", "beams", "copies"],
)
def test_where_stock_is_wrong_a_call_gives_the_references_scores(given, page_size, device):
    model = build("GPT2LMHeadModel").to(device)
    given = {name: value.to(device) if torch.is_tensor(value) else value for name, value in given().items()}
    assert_same(enabled(model, given, page_size=page_size)[0], cache_free(model, given))


@each_storage
@pytest.mark.parametrize("drafter", ["lookup", "another model", "itself"])
def test_drafts_change_no_score(drafter, page_size):
    # transformers 5.17 cannot draft with sliding windows. With tied embeddings, the model repeats one token.
    model = build("Gemma3ForCausalLM" if drafter == "lookup" else "LlamaForCausalLM", tie_word_embeddings=False)
    given = arguments([12], [3], guidance_scale=1.2 if drafter == "lookup" else 4.0, max_new_tokens=24)
    given["logits_processor"] = LogitsProcessorList([SuppressTokensLogitsProcessor(range(6, 64))])
    given["input_ids"] = given["input_ids"][:, :4].repeat(1, 3)
    if drafter == "lookup":
        given["prompt_lookup_num_tokens"] = 3
    else:
        assistant = given["assistant_model"] = model if drafter == "itself" else copy.deepcopy(model)
        assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    ours, report = enabled(model, given, page_size=page_size)
    assert_same(ours, cache_free(model, given))
    assert 6 < report.forwards < 24  # some drafts were accepted, and some were not
    assert ours[CACHE].get_seq_length() == 12 + 23


@pytest.mark.parametrize("implementation", ["eager", "flex_attention", "flash_attention_2"])
@pytest.mark.parametrize("name", ["Gemma3ForCausalLM", "GPT2LMHeadModel", "OPTForCausalLM"])
def test_no_attention_implementation_brings_an_argument_that_means_a_fallback(name, implementation):
    model, given = build(name), arguments([6, 3], [2, 2], max_new_tokens=2)
    stock = generate(model, **given)
    internals.name_attention(model, implementation)  # its kernel never runs, so it need not be installed
    assert_same(enabled(model, given)[0], stock)


def test_streamers_stopping_criteria_and_early_ends():
    model, given = build(), arguments([7, 4], [3, 3], max_new_tokens=12)
    given["eos_token_id"] = generate(model, **given).sequences[0, 9].item()
    given["stopping_criteria"] = StoppingCriteriaList([lambda ids, _: torch.full([2], ids.shape[1] == 14)])

    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor(-1))

    ours, stock = Streamer(), Streamer()
    output, _ = enabled(model, given | {"streamer": ours})
    assert_same(output, generate(model, **given, streamer=stock))
    assert [part.tolist() for part in ours] == [part.tolist() for part in stock]
    assert output.sequences.shape[1] == 14 and not output.sequences[0, 10:].any()


@pytest.mark.parametrize("name", ["ChameleonForConditionalGeneration", "Emu3ForConditionalGeneration"])
def test_prompts_with_images(name):
    model, given = build(name), arguments([9, 9], [3, 3], pixel_values=torch.randn(2, 3, 4, 4))
    given["input_ids"] = given["input_ids"][:1].repeat(2, 1)
    given["input_ids"][:, 1 : 5 if name.startswith("Chameleon") else 7] = IMAGE_TOKEN
    if name.startswith("Emu3"):
        given["image_sizes"] = torch.tensor([[4, 4]] * 2)
    ours, report = enabled(model, given)
    assert_same(ours, generate(model, **given))
    assert (report.forwards, report.condition_tokens) == (9, 24)


@pytest.mark.parametrize("implementation", [None, "static"])
def test_the_returned_cache_is_stocks(implementation):
    model, given = build("Gemma3ForCausalLM"), arguments([7, 4], [3, 3], cache_implementation=implementation)
    ours, stock = enabled(model, given)[0][CACHE], generate(model, **given)[CACHE]
    assert type(ours) is type(stock) and ours.get_seq_length() == stock.get_seq_length()
    for own, expected in zip(ours.layers, stock.layers, strict=True):
        for name in ("keys", "values"):  # past the padding, which nothing reads
            torch.testing.assert_close(getattr(own, name)[:, :, -3:], getattr(expected, name)[:, :, -3:])


def test_a_cache_that_was_given_is_filled_and_can_be_continued():
    model, given = build(), arguments([7], [3], return_dict_in_generate=False)
    caches = DynamicCache(), DynamicCache()
    tokens, _ = enabled(model, given | {CACHE: caches[0]})
    generate(model, **given, **{CACHE: caches[1]})
    assert_same(*(generate(model, input_ids=tokens, max_new_tokens=3, **{CACHE: cache}) for cache in caches))


@pytest.mark.skipif(not hasattr(utils, "DeferredStopCheck"), reason="this transformers never stops a step late")
@pytest.mark.parametrize("packed_forwards", [9, 2, 4], ids=["packed", "out of memory", "only in the extra step"])
@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("kind", [DynamicCache, StaticCache])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Gemma3ForCausalLM"])
@pytest.mark.filterwarnings("ignore::cfgcache.FallbackWarning")
def test_a_step_past_the_end_leaves_no_trace_in_the_cache(name, kind, returned, packed_forwards, monkeypatch):
    """On MPS, stock's loop sees an end-of-text token one step late, and then undoes that step."""
    model, given = build(name, tie_word_embeddings=False), arguments([7], [3], return_dict_in_generate=returned)
    given["prefix_allowed_tokens_fn"], given["eos_token_id"] = lambda _, ids: [len(ids)], 10
    is_supported, calls = utils.DeferredStopCheck.is_supported, itertools.count()
    monkeypatch.setattr(
        utils.DeferredStopCheck, "is_supported", lambda _, *a, **kw: is_supported(torch.device("mps"), *a, **kw)
    )
    monkeypatch.setattr(torch, "Event", mock.Mock())
    ours, stock = (kind(config=model.config, **{"max_cache_len": 20} if kind is StaticCache else {}) for _ in range(2))
    generate(model, **given, **{CACHE: stock})

    def fail(*_):
        if next(calls) == packed_forwards:
            raise torch.OutOfMemoryError

    with cfgcache.enable(model) as handle, model.model.layers[1].register_forward_pre_hook(probe(fail)):
        generate(model, **given, **{CACHE: ours})
    assert "both branches in one forward" in handle.report().applied
    assert handle.report().passes == (10 if stock.is_croppable else 8)
    assert ours.get_seq_length() == stock.get_seq_length() == 10
    for own, expected in zip(ours.layers, stock.layers, strict=True):
        assert getattr(own, "record_past", None) == getattr(expected, "record_past", None)
        torch.testing.assert_close(own.keys[:, :, :10], expected.keys[:, :, :10])


@each_storage
def test_the_cache_starts_small_and_grows(page_size, monkeypatch):
    model, given = build(), arguments([7, 4], [3, 3], max_new_tokens=12)
    monkeypatch.setattr(storage, "FIRST_TOKENS", 2)
    monkeypatch.setattr(storage, "FIRST_BYTES", 0)
    ours, grown = enabled(model, given, page_size=page_size)
    assert_same(ours, generate(model, **given))
    _, early = enabled(model, given | {"max_new_tokens": 10**9, "max_time": 0}, page_size=page_size)
    assert early.cache_bytes < grown.cache_bytes


def test_beams_share_their_prompts_work_and_pages():
    model, given = build(), arguments([64], [16], num_beams=4, max_new_tokens=4)
    (_, static), (_, paged) = enabled(model, given), enabled(model, given, page_size=16)
    assert paged.condition_tokens == 80 and "paged cache" in paged.applied
    assert paged.cache_bytes == cfgcache.PagedCache.bytes_needed(2, 2, 8, 5 + 8, dtype=torch.float32)
    assert static.cache_bytes == cfgcache.StaticCache.bytes_needed(2, 2, 8, [68, 20] * 4, dtype=torch.float32)


def test_padding_costs_nothing():
    model = build()
    flops = [count_flops(lambda: enabled(model, arguments(lengths, [3, 3]))) for lengths in ([40, 2], [40, 40])]  # noqa: B023
    assert flops[0] < 0.65 * flops[1]


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Gemma3ForCausalLM", "GPT2LMHeadModel"])
def test_the_static_step_compiles_once(name, device):
    model, graphs = build(name).to(device), []
    torch.compiler.reset()
    config = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _, **__: graphs.append(graph) or graph)
    internals.compile_on_any_device(config)
    calls = [arguments(*lengths, device) for lengths in (([9, 4], [3, 3]), ([3, 20], [6, 6]))]
    stock = [generate(model, **given) for given in calls]
    with cfgcache.enable(model, strict=True) as handle:
        for given, expected in zip(calls, stock, strict=True):
            assert_same(generate(model, **given, cache_implementation="static", compile_config=config), expected)
            assert "compiled decode step" in handle.report().applied
    assert len(graphs) == 1


def test_a_forward_that_the_user_compiled_runs_the_static_step():
    model, given, graphs = build(), arguments(cache_implementation="static"), []
    stock = generate(model, **given)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same(enabled(model, given)[0], stock)
    assert len(graphs) == 1


@pytest.mark.gpu
def test_the_static_step_runs_under_cuda_graphs():
    model, given = build().cuda(), arguments([9, 4], [3, 3], "cuda")
    stock = generate(model, **given)
    for _ in range(2):
        ours, report = enabled(model, given | {"cache_implementation": "static"})
        assert_same(ours, stock)
        assert "compiled decode step" in report.applied


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_near_to_float32_as_stock_is(autocast, fused_device):
    model = build(initializer_range=0.1).to(fused_device)
    given = arguments([9, 2, 6], [5, 5, 5], fused_device, prefix_allowed_tokens_fn=lambda _, ids: [len(ids)])
    exact = torch.stack(generate(model, **given).logits)
    with torch.autocast(fused_device, torch.bfloat16, enabled=autocast):
        stock = generate(model if autocast else model.bfloat16(), **given)
        ours, report = enabled(model, given)
    assert report.attention_calls == {"fused": 16}
    errors = [(torch.stack(output.logits) - exact).square().mean().sqrt() for output in (ours, stock)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("faster", [True, False])
def test_the_flipped_matmul_runs_only_where_it_measures_faster(faster, monkeypatch):
    monkeypatch.setattr(linear, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(linear, "is_faster", {})
    monkeypatch.setattr(linear, "MARGIN", float("inf") if faster else 0)
    model, given = build("OPTForCausalLM"), arguments()
    for layer in model.model.decoder.layers:
        torch.nn.init.normal_(layer.fc1.bias)
    ours, report = enabled(model, given)
    assert_same(ours, generate(model, **given))
    assert ("a faster matmul for few rows" in report.applied) == faster
    assert not any("forward" in vars(module) for module in model.modules())
