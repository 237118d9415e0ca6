import pytest
import torch
from transformers import UnbatchedClassifierFreeGuidanceLogitsProcessor

from cfgcache.sampling import greedy, guide, row_indices, select_rows


@pytest.mark.parametrize(
    ("keywords", "rows"),
    [
        ({"offsets": [0, 5, 7]}, [4, 6]),
        ({"offsets": torch.tensor([0, 5, 7]), "draft_lens": [2, 0]}, [2, 3, 4, 6]),
        ({"offsets": [0, 5, 7], "draft_lens": [2, 1], "last_only": True}, [4, 6]),
        ({"draft_lens": [3, 0, 1]}, [0, 1, 2, 3, 4, 5, 6]),
        ({"draft_lens": [3, 0, 1], "last_only": True}, [3, 4, 6]),
        ({"indices": [6, 0, 0]}, [6, 0, 0]),
    ],
)
def test_rows_are_selected(keywords, rows, device):
    packed = torch.randn(7, 3, device=device)
    assert torch.equal(select_rows(packed, **keywords), packed[rows])


def test_greedy_tells_targets_from_bonus_tokens():
    scores = torch.eye(9)[[4, 2, 7, 1, 8, 3]]
    target, bonus = greedy(scores, draft_lens=[2, 0, 1])
    assert (target.tolist(), bonus.tolist()) == ([4, 2, 8], [7, 1, 3])
    target, bonus = greedy(scores)
    assert (target.tolist(), bonus.tolist()) == ([], [4, 2, 7, 1, 8, 3])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_mix_is_stocks(dtype):
    conditional, negative = torch.randn(2, 11), torch.randn(2, 11).to(dtype)
    stock = UnbatchedClassifierFreeGuidanceLogitsProcessor(2.5, model=None)
    stock.get_unconditional_logits = lambda _: negative[:, None]
    assert torch.equal(guide(conditional, negative, 2.5), stock(None, conditional))


def test_a_token_that_both_rule_out_is_never_picked():
    logits = torch.tensor([[0, 1, -torch.inf]])
    assert greedy(guide(logits, logits, 2.0)).bonus.tolist() == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: select_rows(torch.zeros(6), [0, 5, 7]), "7 rows but the tensor has 6"),
        (lambda: select_rows(torch.zeros(6), indices=[9]), "row 9 but the tensor has 6"),
        (lambda: select_rows(torch.zeros(6), [0, 6], indices=[1]), "leave out offsets"),
        (lambda: row_indices([0, 5, 7], draft_lens=[1]), "2 sequences but draft_lens has 1"),
        (lambda: row_indices([0, 5, 7], draft_lens=[0, 2]), "has 2 rows but its window needs 3"),
        (lambda: row_indices([0, 0, 7]), "has 0 rows but its window needs 1"),
        (lambda: row_indices([1, 7]), "must start at 0"),
        (lambda: row_indices(), "give offsets"),
        (lambda: greedy(torch.zeros(4, 3), [2, 1]), "5 rows but the tensor has 4"),
        (lambda: guide(torch.zeros(2, 3), torch.zeros(1, 3), 2), r"\[2, 3\] but the negative \[1, 3\]"),
    ],
)
def test_inconsistent_counts_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
