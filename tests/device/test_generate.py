"""Guided `generate` on the device."""

import pytest
import torch

import cfgcache
from cfgcache.attention.memory import upload
from tests.fixtures.language import arguments, assert_same, build, enabled, generate

from .backend import NAME, counted_waits, without_float64
from .comparing import assert_no_wait_added

pytestmark = pytest.mark.slow


def with_waits_of_a_token(model, given):
    """Returns the output of a call, and the waits that a call with one token fewer does not have."""
    generate(model, **given | {"max_new_tokens": 1})  # fills whatever the libraries keep between calls
    with counted_waits() as fewer:
        generate(model, **given | {"max_new_tokens": given["max_new_tokens"] - 1})
    with counted_waits() as more:
        output = generate(model, **given)
    return output, more - fewer


@pytest.mark.parametrize(
    ("name", "page_size", "changes"),
    [
        ("LlamaForCausalLM", None, {}),
        ("LlamaForCausalLM", 3, {"do_sample": True}),
        ("Gemma3ForCausalLM", None, {}),
    ],
    ids=["static", "paged and sampled", "sliding window"],
)
def test_stocks_scores_with_no_read_added(name, page_size, changes):
    with without_float64():
        model, given = build(name).to(NAME), arguments([9, 2, 6], [5, 5, 5], NAME, **changes)
        expected, stocks_waits = with_waits_of_a_token(model, given)
        with cfgcache.enable(model, strict=True, page_size=page_size) as handle:
            got, waits = with_waits_of_a_token(model, given)
    assert_same(got, expected)
    report = handle.report()
    assert "both branches in one forward" in report.applied and not report.fallbacks, str(report)
    # Each token's places go up through `upload`, which blocks here as on MPS, and does not on CUDA.
    assert_no_wait_added(waits, stocks_waits, allowed={upload.__module__: 3 if page_size else 2})


def test_bf16_is_as_near_to_float32_as_stock_is():
    model = build(initializer_range=0.1).to(NAME)
    given = arguments([9, 2, 6], [5, 5, 5], NAME, prefix_allowed_tokens_fn=lambda _, ids: [len(ids)])
    truth = torch.stack(generate(model, **given).logits)
    stock = generate(model.bfloat16(), **given)
    ours, _ = enabled(model, given)
    errors = [(torch.stack(output.logits) - truth).square().mean().sqrt().item() for output in (ours, stock)]
    assert errors[0] < 1.5 * errors[1], errors
