"""The objects that hold a language model, chats of several turns, and streaming."""

import copy
import threading

import peft
import pytest
import torch
import transformers
from transformers import DynamicCache

import cfgcache
from cfgcache.integrations.transformers.internals import CACHE
from tests.fixtures.language import arguments, assert_same, build, cache_free, generate, padded
from tests.sweep.parts import tokenizer

ONE_FORWARD, KEPT = "both branches in one forward", "negative prompt kept from the last turn"


@pytest.mark.parametrize(
    "wrap",
    [
        torch.compile,
        lambda model: peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        ).eval(),
        lambda model: torch.compile(peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).eval()),
    ],
)
def test_a_wrapper_is_accepted(wrap):
    model, given = build(), arguments()
    wrapper = wrap(model)
    expected, handle = generate(wrapper, **given), cfgcache.enable(wrapper, strict=True)
    assert_same(generate(wrapper, **given), expected)
    assert ONE_FORWARD in handle.report().applied
    cfgcache.disable(wrapper)
    assert "generate" not in vars(model)


def test_a_pipeline_is_accepted():
    pipe = transformers.pipeline("text-generation", build(), tokenizer=tokenizer(), device="cpu")
    call = {"guidance_scale": 2.5, "negative_prompt_ids": torch.tensor([[5, 6]]), "do_sample": False}
    expected = pipe("w1 w2 w3", max_new_tokens=6, **call)
    with cfgcache.enable(pipe, strict=True) as handle:
        assert pipe("w1 w2 w3", max_new_tokens=6, **call) == expected
    assert handle.report().forwards == 6


def next_turn(given, output, tokens=3):
    rows = len(output.sequences)
    ids = torch.cat([output.sequences, padded([tokens] * rows)[0]], 1)
    mask = torch.nn.functional.pad(given["attention_mask"], (0, ids.shape[1] - given["input_ids"].shape[1]), value=1)
    return given | {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize(
    ("name", "prompts", "options"),
    [
        ("LlamaForCausalLM", (7,), {}),
        ("LlamaForCausalLM", (7, 3), {"page_size": 4}),
        ("GPT2LMHeadModel", (4, 7), {}),
        ("MistralForCausalLM", (7, 5), {}),
        ("Gemma3ForCausalLM", (7,), {}),
    ],
)
@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_a_chat_prefills_only_each_new_turn(name, prompts, options, static):
    model = build(name)
    given = arguments(prompts, [9] * len(prompts), max_new_tokens=4)
    cache = transformers.StaticCache(model.config, 64) if static else DynamicCache(config=model.config)
    handle = cfgcache.enable(model, strict=True, **options)
    for turn in range(3):
        output, report = generate(model, **given, **{CACHE: cache}), handle.report()
        assert ONE_FORWARD in report.applied and (KEPT in report.applied) == bool(turn)
        if turn:  # the reply's last token, the new turn, and the negative's last token
            assert report.condition_tokens == (1 + 3 + 1) * len(prompts)
        assert_same(output, cache_free(model, given))
        assert cache.get_seq_length() == output.sequences.shape[1] - 1
        given = next_turn(given, output)


@torch.no_grad()
def test_a_negative_that_grows_with_the_chat_and_only_the_new_tokens_given():
    model, given = build(), arguments(negatives=(9,), max_new_tokens=4)
    del given["negative_prompt_attention_mask"]
    handle = cfgcache.enable(model, strict=True)
    first = generate(model, **given)
    whole = next_turn(given, first)
    whole["negative_prompt_ids"] = torch.cat([given["negative_prompt_ids"], whole["input_ids"][:, 7:]], 1)
    second = generate(model, **whole | {"input_ids": whole["input_ids"][:, -4:], CACHE: first[CACHE]})
    assert handle.report().condition_tokens == 2 * 4
    torch.testing.assert_close(second.scores, cache_free(model, whole).scores, atol=1e-4, rtol=0)


def test_drafts_from_a_filled_cache_are_left_to_stock():
    model, given = build(), arguments()
    first = generate(model, **given)
    with cfgcache.enable(model, strict=True), pytest.raises(cfgcache.FallbackError, match="feeds its tokens in again"):
        generate(model, **next_turn(given, first), **{CACHE: first[CACHE]}, prompt_lookup_num_tokens=2)


def edit_a_weight(model, given):
    model.model.layers[0].self_attn.v_proj.weight.data[0, 0] += 1


def edit_the_negative(model, given):
    given["negative_prompt_ids"][0, 4] += 1


def add_an_editing_hook(model, given):
    model.model.layers[0].register_forward_hook(lambda module, args, output: output * 2)


@pytest.mark.filterwarnings("ignore:cfgcache is running a forward for each branch")
@pytest.mark.parametrize("change", [edit_a_weight, edit_the_negative, add_an_editing_hook])
@torch.no_grad()
def test_a_change_between_turns_gives_stocks_result(change):
    model, given = build(), arguments(negatives=(9,))
    with cfgcache.enable(model):
        first = generate(model, **given)
        given, cache = next_turn(given, first), copy.deepcopy(first[CACHE])
        change(model, given)
        ours = generate(model, **given, **{CACHE: first[CACHE]})
    assert_same(ours, generate(model, **given, **{CACHE: cache}))
    assert first[CACHE].get_seq_length() == cache.get_seq_length()


def test_a_call_in_a_streamers_thread_is_reported():
    model, reports = build(), []
    streamer = transformers.TextIteratorStreamer(tokenizer(), timeout=60)
    with cfgcache.enable(model, on_report=reports.append) as handle:
        thread = threading.Thread(target=model.generate, kwargs=arguments(streamer=streamer))
        thread.start()
        assert "".join(streamer)
        thread.join()
    assert reports == [handle.report()] and reports[0].forwards == 8


def test_run_is_not_for_a_language_model():
    with cfgcache.enable(model := build()) as handle, pytest.raises(TypeError, match="call generate"), handle.run():
        model(torch.tensor([[3]]))
