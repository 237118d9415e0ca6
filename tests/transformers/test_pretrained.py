"""Guided `generate` on pretrained weights."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cfgcache.cli import main
from tests.fixtures.language import assert_same, cache_free, enabled, generate

pytestmark = pytest.mark.hub
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TOLERANCE = 2e-3  # GPT-2's logits are near -100, where float32 steps by 1e-5


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def loaded(request):
    tokenizer = AutoTokenizer.from_pretrained(request.param, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def arguments(prompts, negatives, **changes):
        prompt, negative = (tokenizer(texts, padding=True, return_tensors="pt") for texts in (prompts, negatives))
        guidance = {
            "negative_prompt_ids": negative.input_ids,
            "negative_prompt_attention_mask": negative.attention_mask,
        }
        return dict(prompt) | guidance | {"guidance_scale": 1.5, "max_new_tokens": 12} | changes

    return AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32), arguments


@pytest.mark.parametrize("do_sample", [False, True])
def test_a_ragged_batch_gives_stocks_scores(loaded, do_sample):
    model, arguments = loaded
    given = arguments(["The lighthouse keeper looked out and", "Paris is"], ["A sad story:"] * 2, do_sample=do_sample)
    assert_same(enabled(model, given)[0], generate(model, **given), TOLERANCE)


def test_beams_with_padded_negatives(loaded):
    model, arguments = loaded
    given = arguments(["The lighthouse keeper", "Paris is"], ["A very sad story:", "Rome"], num_beams=2)
    assert_same(enabled(model, given, page_size=16)[0], cache_free(model, given), TOLERANCE)


def test_drafts_are_accepted(loaded):
    model, arguments = loaded
    given = arguments(["red, green, blue, red, green, blue, red,"], ["Colours:"], prompt_lookup_num_tokens=4)
    ours, report = enabled(model, given)
    assert_same(ours, cache_free(model, given), TOLERANCE)
    assert report.forwards < 12


def test_compare_takes_a_hub_id(capsys):
    assert main(["compare", "Name a colour.", "--model", SMOL, "--tokens", "8", "--rounds", "1", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["stock_text"] == summary["cfgcache_text"] and summary["report"]["forwards"] == summary["tokens"]
