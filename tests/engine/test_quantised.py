"""`kv_bits`: the format, the caches, and whole calls."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cfgcache
from cfgcache import NaiveCache, PagedCache, StaticCache
from cfgcache.attention.quantised import quantise
from tests.fixtures import language
from tests.fixtures.harness import build, predictions, worst_error
from tests.fixtures.reference import reference_attention

each_width = pytest.mark.parametrize("bits", [8, 4])


@given(
    bits=st.sampled_from([8, 4]),
    head_dim=st.sampled_from([1, 6, 32, 40, 72, 112, 128]),
    spread=st.sampled_from([0, 1e-20, 1, 1e20]),
    centre=st.sampled_from([0, -3, 100]),
)
def test_no_value_moves_by_more_than_half_a_step(bits, head_dim, spread, centre):
    torch.manual_seed(0)
    values = (torch.randn(3, 2, head_dim) * torch.logspace(0, 3, head_dim) + centre) * (spread or torch.ones(1))
    values = values if spread else values[..., :1].expand_as(values)
    cuts = list(range(32, head_dim - 31, 32))
    for old, new in zip(
        *(x.tensor_split(cuts, -1) for x in (values, quantise(values, bits).dequantise())), strict=True
    ):
        low, high = old.aminmax(dim=-1, keepdim=True)
        step = (high - low + low.abs() / 128) / (2**bits - 1) * (1 + 1 / 128)  # both are rounded outwards to bfloat16
        assert ((new - old).abs() <= step / 2 + 1e-6 * old.abs().amax(-1, keepdim=True)).all()


@each_width
def test_float16s_largest_values_stay_finite(bits):
    assert quantise(torch.tensor([[[-65504, 65504, 0, 1]]]).half(), bits).dequantise().isfinite().all()


def test_a_nan_is_not_hidden():
    values = torch.randn(2, 1, 64)
    values[0, 0, 3] = torch.nan
    assert quantise(values, 8).dequantise().isnan().sum((1, 2)).tolist() == [32, 0]


@pytest.mark.parametrize("head_dim", [32, 40, 64, 72, 96, 112, 128, 256])
def test_bytes(head_dim):
    for bits, share in ((8, 0.57), (4, 0.32)):
        like = {"dtype": torch.bfloat16, "kv_bits": bits}
        naive = NaiveCache(1, kv_bits=bits)
        naive.append(0, *torch.randn(2, 16, 2, head_dim).bfloat16())
        assert naive.nbytes <= share * 2 * 16 * 2 * head_dim * 2
        for kind, size in ((StaticCache, [16]), (PagedCache, 1)):
            made = kind(1, 2, head_dim, size, device="cpu", **like)
            assert made.nbytes == kind.bytes_needed(1, 2, head_dim, size, **like) == naive.nbytes


def branch(tokens, bits, **like):
    cache = NaiveCache(2, kv_bits=bits)
    for count in (tokens // 2, tokens - tokens // 2):
        for layer in range(2 if count else 0):
            cache.append(layer, *torch.randn(2, count, 2, 40, **like))
    return cache


@each_width
def test_merge_split_and_copies_keep_every_bit(bits):
    branches = [NaiveCache(2), branch(5, bits), branch(0, bits), branch(3, bits)]
    merged = NaiveCache.merge(branches)
    assert (merged.kv_bits, merged.key_values_lens) == (bits, [0, 5, 0, 3])
    assert merged.nbytes == sum(part.nbytes for part in branches)
    for whole in (merged, copy.deepcopy(merged), pickle.loads(pickle.dumps(merged)), merged.to("cpu")):
        for new, old in zip(whole.split(), branches, strict=True):
            assert new.kv_bits == bits and new.nbytes == old.nbytes
            assert all(map(torch.equal, new.read(1) or (), old.read(1) or ()))
    plain = merged.to(torch.float64, kv_bits=None)
    assert plain.kv_bits is None and torch.equal(plain.key_cache[0], merged.read(0)[0].double())
    assert plain.to(kv_bits=bits).nbytes == merged.nbytes
    with pytest.raises(ValueError, match=f"branch 1 has .* but branch 0 has .*kv_bits {bits}"):
        NaiveCache.merge([branch(2, bits), branch(2, None)])


@each_width
@pytest.mark.parametrize("backend", ["sdpa", "fused"])
def test_attention_is_over_the_dequantised_values(backend, bits, fused_device):
    like = {"dtype": torch.float16, "device": fused_device}
    merged = NaiveCache.merge([branch(tokens, bits, **like) for tokens in (9, 0, 4)])
    q, k, v = torch.randn(3, 6, 2, 40, **like)
    ours, plain = (cache.attend(1, q, k, v, [2] * 3, backend=backend) for cache in (merged, merged.to(kv_bits=None)))
    assert torch.equal(ours, plain)


@each_width
def test_pages_are_shared_grown_and_decoded(bits, device):
    for cache in (PagedCache(1, 2, 40, 4, 4, kv_bits=bits), StaticCache(1, 2, 40, [7, 7], kv_bits=bits)):
        first, second = cache.allocate(), cache.allocate()
        k, v = torch.randn(2, 8, 2, 40, device=device)
        cache.extend({first: 6}).write(0, k[:6], v[:6])
        cache.copy({second: first})
        cache.grow(3)
        q = torch.randn(2, 4, 40, device=device)
        step = cache.decode() if isinstance(cache, StaticCache) else cache.extend({first: 1, second: 1})
        rows = [*range(7), *range(6), 7]
        stored = (quantise(tensor, bits).dequantise()[rows] for tensor in (k, v))
        expected, _ = reference_attention(q, *stored, [1, 1], [7, 7])
        torch.testing.assert_close(step.attend(0, q, k[6:], v[6:]).cpu(), expected.float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["omnigen-edit", "cosmos3", "sana", "wan-image"])
def test_a_pipeline_loses_a_little_and_says_so(name):
    case, errors, reports = build(name), [], []
    expected = predictions(case)
    for bits in (None, 8, 4):
        with cfgcache.enable(case.pipe, strict=True, kv_bits=bits) as handle:
            errors.append(worst_error(predictions(case), expected))
        reports.append(handle.report())
    assert errors[0] < errors[1] < errors[2] / 4 and errors[1] < 0.01
    assert [report.exact for report in reports] == [True, False, False]
    assert reports[0].cache_bytes > reports[1].cache_bytes > reports[2].cache_bytes
    assert "not the same" in str(reports[1]) and "K/V stored in 4 bits" in reports[2].applied


def test_a_family_that_keeps_no_keys_stays_exact_and_a_budget_does_not():
    case = build("flux")
    with cfgcache.enable(case.pipe, kv_bits=4) as handle:
        case()
        assert handle.report().exact
        with handle.options(budget=0.5):
            case(num_inference_steps=20)
        assert not handle.report().exact


@pytest.mark.parametrize("page_size", [None, 4])
def test_generate_loses_a_little_and_says_so(page_size):
    model = language.build(head_dim=32)
    given = language.arguments([9, 2], [5, 5], prefix_allowed_tokens_fn=lambda _, ids: [len(ids)])
    runs = [language.enabled(model, given, page_size=page_size, kv_bits=bits) for bits in (None, 8, 4)]
    exact, *others = (torch.stack(output.logits) for output, _ in runs)
    errors = [(logits - exact).norm() / exact.norm() for logits in others]
    assert 0 < errors[0] < min(0.03, errors[1] / 4)
    assert [(report.exact, report.cache_bytes / runs[0][1].cache_bytes) for _, report in runs] == [
        (True, 1),
        (False, 9 / 32),
        (False, 5 / 32),
    ]


@pytest.mark.parametrize("bits", [0, 2, 8.0, True, "8"])
def test_other_widths_are_rejected(bits):
    for make in (lambda: NaiveCache(1, kv_bits=bits), lambda: cfgcache.enable(None, kv_bits=bits)):
        with pytest.raises(ValueError, match="kv_bits must be 8, 4 or None"):
            make()
