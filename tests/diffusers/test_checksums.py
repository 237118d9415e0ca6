"""A weight's checksum, on the host and in the form that other devices compute."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cfgcache.integrations.common.digests import checksum, keyed_sums

FORMS = {"host": lambda weight: checksum([weight]), "device": lambda weight: torch.cat(keyed_sums(weight)).tolist()}


def flip(weight, row, column):
    """Four signs in a rectangle, which sums by row and by column both miss."""
    weight[row : row + 2, column : column + 3 : 2] *= -1


EDITS = {
    "signs": flip,
    "a rolled row": lambda weight, row, column: weight[row].copy_(weight[row].roll(2)),
    "two rows swapped": lambda weight, row, column: weight[row : row + 2].copy_(weight[row : row + 2].flip(0)),
    "the last value": lambda weight, row, column: weight[-1, -1].neg_(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("edit", EDITS)
@settings(max_examples=20)
@given(st.sampled_from([torch.float32, torch.bfloat16]), st.integers(2, 70), st.integers(5, 300), st.data())
def test_any_edit_shows_and_a_copy_does_not(form, edit, dtype, rows, columns, data):
    weight = torch.randn(rows * columns + 1).to(dtype)[data.draw(st.integers(0, 1)) :][: rows * columns]
    weight = weight.view(rows, columns)
    before = FORMS[form](weight)
    assert FORMS[form](weight.clone()) == before
    EDITS[edit](weight, data.draw(st.integers(0, rows - 2)), data.draw(st.integers(0, columns - 3)))
    assert FORMS[form](weight) != before


@pytest.mark.gpu
def test_on_a_gpu():
    weight = torch.randn(3000, 1001, device="cuda")
    before = checksum([weight])
    assert torch.cat(keyed_sums(weight)).tolist() == FORMS["device"](weight.cpu())
    flip(weight, 2000, 1)
    assert checksum([weight]) != before
