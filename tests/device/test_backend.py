"""The device itself. If it were lenient, or blind to a wait, the other tests here would prove nothing."""

import copy

import pytest
import torch

from .backend import NAME, Place, counted_waits, without_float64

pytestmark = pytest.mark.slow


def test_it_computes_the_hosts_values_and_views_share_them():
    layer, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    expected, weight = layer(x), layer.weight
    with torch.no_grad():
        got = layer.to(NAME)(x.to(NAME))
    assert got.device.type == NAME and layer.weight is weight
    assert torch.equal(got.cpu(), expected)

    kept = copy.deepcopy(got)
    got[0].zero_()
    assert not got[0].any() and torch.equal(kept.cpu(), expected)


def test_it_refuses_what_an_accelerator_refuses():
    here, there = torch.ones(2, 2), torch.ones(2, 2, device=NAME)
    for mix in (torch.add, torch.matmul, torch.Tensor.add_, lambda *pair: torch.cat(pair)):
        for pair in ((here, there), (there, here)):
            with pytest.raises(RuntimeError, match="same device"):
                mix(*pair)
    with pytest.raises(RuntimeError, match="device"):
        here[there.long()]
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(2, device=NAME, generator=torch.Generator())
    with without_float64(), pytest.raises(TypeError, match="float64"):
        there.double()


def test_it_allows_what_an_accelerator_allows():
    there = torch.ones(2, 2, device=NAME)
    assert (there * torch.tensor(3.0))[torch.tensor([1])].double().tolist() == [[3, 3]]
    draws = [torch.randn(2, device=NAME, generator=torch.Generator(NAME).manual_seed(1)) for _ in range(2)]
    assert torch.equal(*draws)


def test_it_counts_each_wait_at_its_line():
    here, there = torch.ones(3), torch.ones(3, device=NAME)
    waiting = [
        lambda: there[0].item(),
        lambda: bool(there.any()),
        lambda: there.tolist(),
        lambda: there.cpu(),
        lambda: here.copy_(there),
        lambda: torch.equal(there, there),
        lambda: there.nonzero(),
        lambda: there.unique(),
        lambda: there[there > 0],
        lambda: there[[0, 1]],
        lambda: there[here.long()],
        lambda: here.to(NAME),
        lambda: there.new_tensor([1, 2]),
        lambda: torch.tensor([1, 2], device=NAME),
    ]
    for call in waiting:
        with counted_waits() as waits:
            call()
        place = Place(__name__, call.__code__.co_firstlineno)
        assert waits == {place: 1}, (place, waits)


def test_it_counts_no_wait_where_there_is_none():
    here, there = torch.ones(3), torch.ones(3, device=NAME)
    with counted_waits() as waits:
        here.tolist()
        here.to(NAME, non_blocking=True)
        (2 * there)[there.long()].bfloat16().sum()
    assert not waits, waits
