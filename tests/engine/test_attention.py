from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cfgcache import FallbackWarning, NaiveCache, StaticCache, varlen_attention
from cfgcache.attention import KVSource, Layout, attend, triton
from tests.fixtures.reference import reference_attention

TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def packed(q_lens, k_lens, heads=(4, 2), head_dim=16, dtype=torch.float32, device="cpu"):
    shapes = [(sum(q_lens), heads[0]), (sum(k_lens), heads[1]), (sum(k_lens), heads[1])]
    return [torch.randn(*shape, head_dim).to(device, dtype) for shape in shapes]


@st.composite
def problems(draw):
    lengths = st.sampled_from([0, 0, 1, 2, 7, 8, 33, 130])
    shapes = draw(st.lists(st.tuples(lengths, lengths, st.integers(1, 2)), max_size=4))
    return {
        "q_lens": [q for q, _, repeats in shapes for _ in range(repeats)],
        "k_lens": [k for _, k, repeats in shapes for _ in range(repeats)],
        "causal": draw(st.booleans()),
        "window": draw(st.sampled_from([None, None, 1, 3, 40])),
        "scale": draw(st.sampled_from([None, 0.1])),
        "heads": draw(st.sampled_from([(4, 4), (4, 2), (4, 1)])),
        "strided": draw(st.sampled_from([None, "fused", "offset", "transposed"])),
    }


def check(problem, backend, dtype, device, biased=False):
    torch.manual_seed(0)
    problem = dict(problem)
    q, k, v = packed(problem["q_lens"], problem["k_lens"], problem.pop("heads"), dtype=dtype, device=device)
    match problem.pop("strided"):
        case "fused":
            k, v = torch.cat([k, v], -1).chunk(2, -1)
        case "offset":
            q, k = (F.pad(tensor, (1, 2), value=torch.nan)[..., 1:-2] for tensor in (q, k))
        case "transposed":
            q, v = (tensor.transpose(0, 2).contiguous().transpose(0, 2) for tensor in (q, v))
    if biased:
        problem["key_bias"] = 3 * torch.randn(len(k)).to(device)
    out = varlen_attention(q, k, v, **problem, backend=backend)
    assert out.dtype == dtype
    expected, _ = reference_attention(q, k, v, **problem)
    torch.testing.assert_close(out.cpu().double(), expected, atol=TOLERANCE[dtype], rtol=0)


@with_fixtures
@given(problem=problems(), dtype=st.sampled_from(list(TOLERANCE)), biased=st.booleans())
def test_sdpa_matches_float64(device, problem, dtype, biased):
    check(problem, "sdpa", dtype, device, biased)


@pytest.mark.parametrize("backend", ["fused", "auto"])
@with_fixtures
@given(problem=problems(), dtype=st.sampled_from([torch.float16, torch.bfloat16]))
def test_fused_matches_float64(fused_device, backend, problem, dtype):
    check(problem, backend, dtype, fused_device)


@pytest.mark.slow
@settings(with_fixtures, max_examples=40)
@given(problem=problems(), dtype=st.sampled_from(list(TOLERANCE)), biased=st.booleans())
def test_triton_matches_float64(triton_device, problem, dtype, biased):
    check(problem, "triton", dtype, triton_device, biased)


@with_fixtures
@given(problem=problems(), dtype=st.sampled_from(list(TOLERANCE)), biased=st.booleans(), data=st.data())
def test_masks_match_float64(fused_device, problem, dtype, biased, data):
    torch.manual_seed(0)
    masks = []
    for q_len, k_len in zip(problem["q_lens"], problem["k_lens"], strict=True):
        shape = data.draw(st.sampled_from([(q_len, k_len), (k_len,), (1, 1, q_len, k_len), (q_len, 1)]))
        visible = torch.rand(shape).to(fused_device) < 0.6
        additive = torch.randn(shape).to(fused_device).masked_fill(~visible, -torch.inf)
        masks.append([None, visible, additive, additive.to(dtype)][data.draw(st.integers(0, 3))])
    check(problem | {"masks": masks}, "auto", dtype, fused_device, biased)


@pytest.mark.parametrize("head_dim", [8, 40, 72, 112, 256])
def test_fused_head_dims(fused_device, head_dim):
    lens = [140, 0, 9], [30, 4, 77]
    q, k, v = packed(*lens, heads=(2, 2), head_dim=head_dim, dtype=torch.float16, device=fused_device)
    out = varlen_attention(q, k, v, *lens, backend="fused")
    torch.testing.assert_close(out.cpu().double(), reference_attention(q, k, v, *lens)[0], atol=4e-3, rtol=0)


@pytest.mark.parametrize("scale", [0, -0.3, 1e-60, -1e-60, torch.tensor(0.3)])
@pytest.mark.parametrize("backend", ["sdpa", "fused", "triton"])
def test_any_finite_scale(backend, scale, fused_device):
    if backend == "triton" and (reason := triton.absence(torch.device(fused_device))):
        pytest.skip(reason)
    problem = {"q_lens": [7, 2], "k_lens": [7, 5], "causal": True, "scale": scale, "heads": (2, 2), "strided": None}
    check(problem, backend, torch.float16, fused_device)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_sdpa_has_gradients_and_compiles_as_one_graph():
    lens, options = ([3, 3, 4, 1], [2, 2, 6, 5]), {"causal": True, "scale": 0.3}
    # Slices, so that an offset which is dropped shows.
    tensors = [tensor.double().requires_grad_() for tensor in packed([12], [16], head_dim=4)]
    expected, _ = reference_attention(*(tensor[1:] for tensor in tensors), *lens, **options)
    weights = torch.randn_like(expected)
    gradients = torch.autograd.grad(expected, tensors, weights)
    torch.compiler.reset()
    for function in (varlen_attention, torch.compile(varlen_attention, fullgraph=True, backend="eager")):
        out = function(*(tensor[1:] for tensor in tensors), *lens, **options)
        torch.testing.assert_close([out, *torch.autograd.grad(out, tensors, weights)], [expected, *gradients])


@pytest.mark.parametrize("autocast", [False, True])
def test_a_log_count_bias_is_not_rounded(device, autocast):
    """bf16 holds log(481) as 6.1875, which would move this weight from 0.5 to 0.503."""
    q, k = torch.zeros(1, 1, 8, dtype=torch.bfloat16, device=device), torch.zeros(482, 1, 8, device=device).bfloat16()
    v = torch.ones_like(k)
    v[0] = -1
    bias = torch.zeros(482, device=device)
    bias[0] = torch.tensor(481.0).log()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert varlen_attention(q, k, v, [1], [482], key_bias=bias).abs().max() < 1e-3


def test_a_query_whose_keys_are_all_biased_away_gives_zeros(device):
    q, k, v = packed([2, 2], [3, 3], device=device)
    bias = torch.tensor([-torch.inf] * 3 + [0.0] * 3, device=device)
    out = varlen_attention(q, k, v, [2, 2], [3, 3], key_bias=bias)
    assert not out[:2].any() and out[2:].all() and out.isfinite().all()


def test_equal_lengths_take_one_sdpa_call_on_views(monkeypatch):
    calls, stock = [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **kw: calls.append(a) or stock(*a, **kw))
    q, k, v = packed([5, 0, 5, 5], [9, 0, 9, 9])
    varlen_attention(q, k, v, [5, 0, 5, 5], [9, 0, 9, 9])
    assert [[tensor.data_ptr() for tensor in call[:3]] for call in calls] == [[t.data_ptr() for t in (q, k, v)]]


@pytest.mark.parametrize(
    ("k_lens", "dtype", "biased", "expected"),
    [
        ([3, 9], torch.bfloat16, False, "fused"),
        ([6, 6], torch.bfloat16, False, "sdpa"),
        ([3, 9], torch.float32, False, "sdpa"),
        ([3, 9], torch.bfloat16, True, "sdpa"),
    ],
)
def test_auto_takes_fused_for_the_ragged_batches_that_it_can_serve(fused_device, k_lens, dtype, biased, expected):
    q, k, v = packed([4, 4], k_lens, dtype=dtype, device=fused_device)
    tally, bias = {}, torch.zeros(12, device=fused_device) if biased else None
    attend(q, KVSource((k, v)), Layout([4, 4], k_lens, q.device), key_bias=bias, tally=tally)
    assert tally == {expected: 1}


def test_auto_gives_long_branches_a_call_each(fused_device):
    lens, tally = [2048, 2049], {}
    q, k, v = packed(lens, lens, heads=(1, 1), dtype=torch.bfloat16, device=fused_device)
    attend(q, KVSource((k, v)), Layout(lens, lens, q.device), tally=tally)
    assert tally == {"sdpa": 1}


def test_fused_is_one_kernel_call_after_a_self_check_that_spares_the_global_seed(stand_in):
    lens = [4, 0, 2, 6], [3, 5, 0, 9]
    q, k, v = packed(*lens, dtype=torch.bfloat16)
    state = torch.get_rng_state()
    varlen_attention(q, k, v, *lens)
    assert stand_in.calls > 1 and torch.equal(state, torch.get_rng_state())
    stand_in.calls = 0
    varlen_attention(q, k, v, *lens)
    assert stand_in.calls == 1


@pytest.mark.gpu
def test_fused_never_waits_for_the_gpu():
    lens = [4, 0, 2, 6], [3, 5, 0, 9]
    q, k, v = packed(*lens, dtype=torch.bfloat16, device="cuda")
    expected = varlen_attention(q, k, v, *lens, backend="fused")
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = varlen_attention(q, k, v, *lens, backend="fused")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("keys", "by_name"), [(30, True), (512, False)])
def test_few_keys_avoid_a_kernel_that_plans_for_each_length(keys, by_name):
    q, k, v = packed([64], [keys], dtype=torch.float16, device="cuda")
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as chooser:
        out = varlen_attention(q, k, v, [64], [keys])
    assert chooser.called != by_name
    torch.testing.assert_close(out.cpu().double(), reference_attention(q, k, v, [64], [keys])[0], atol=4e-3, rtol=0)


@pytest.mark.parametrize("error", [0.1, torch.nan])
def test_a_wrong_kernel_is_caught_on_first_use(stand_in, error):
    stand_in.error = error
    lens = [4, 4], [3, 9]
    q, k, v = packed(*lens, dtype=torch.float16)
    with pytest.warns(FallbackWarning, match="differed from sdpa") as caught:
        outputs = [varlen_attention(q, k, v, *lens) for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(outputs[1], varlen_attention(q, k, v, *lens, backend="sdpa"))
    with pytest.raises(ValueError, match="differed from sdpa"):
        varlen_attention(q, k, v, *lens, backend="fused")


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ({}, {}, "float16 or bfloat16"),
        ({"dtype": torch.float16}, {"key_bias": torch.zeros(3)}, "no key_bias"),
        ({"dtype": torch.float16, "head_dim": 12}, {}, "multiple of 8"),
        ({"dtype": torch.float16, "head_dim": 264}, {}, "up to 256"),
        ({"dtype": torch.float16}, {"masks": [torch.ones(2, 3)]}, "no masks"),
        ({"dtype": torch.float16}, {}, "no varlen kernel for cpu"),
    ],
)
def test_a_named_backend_that_cannot_serve_says_why(shape, options, reason):
    with pytest.raises(ValueError, match=reason):
        varlen_attention(*packed([2], [3], **shape), [2], [3], backend="fused", **options)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"q_lens": [1, 2]}, ValueError, "q has 2 tokens in dim 0"),
        ({"k_lens": [3]}, ValueError, "2 sequences but k_lens has 1"),
        ({"k_lens": [4, -1]}, ValueError, "greater than or equal to zero"),
        ({"k_lens": [1.5, 1.5]}, TypeError, "ints"),
        ({"q": torch.zeros(2, 64)}, ValueError, "tokens, heads, head_dim"),
        ({"q": torch.zeros(2, 3, 16)}, ValueError, "heads"),
        ({"q": torch.zeros(2, 4, 8)}, ValueError, "head dim 8"),
        ({"v": torch.zeros(3, 2, 16).half()}, ValueError, "v is torch.float16"),
        ({"key_bias": torch.zeros(2)}, ValueError, "key_bias"),
        ({"key_bias": torch.ones(3, dtype=torch.bool)}, ValueError, "floating-point"),
        ({"masks": [None]}, ValueError, "1 entries but q_lens has 2"),
        ({"masks": [None, torch.ones(2, 2)]}, ValueError, r"masks\[1\] must broadcast to \[1, 2\]"),
        ({"masks": [None, torch.ones(1, 2).long()]}, TypeError, "boolean or floating-point"),
        ({"masks": torch.ones(2, 2)}, TypeError, "an entry for each sequence"),
        ({"masks": iter([None, None])}, TypeError, "an entry for each sequence"),
        ({"k": None}, TypeError, "k must be a .* tensor, got NoneType"),
        ({"q": torch.zeros(2, 4, 16).numpy()}, TypeError, "q must be a .* tensor, got ndarray"),
        ({"key_bias": [0.0] * 3}, TypeError, "key_bias must be a tensor or None, got list"),
        ({"k_lens": {1, 2}}, TypeError, "k_lens must be a sequence of ints"),
        ({"k_lens": {1: 0, 2: 0}}, TypeError, "k_lens must be a sequence of ints"),
        ({"q_lens": [True, True]}, TypeError, "q_lens must be a sequence of ints"),
        ({"q_lens": 2}, TypeError, "q_lens must be a sequence of ints"),
        ({"causal": "no"}, TypeError, "causal must be True or False"),
        ({"window": True}, TypeError, "window must be an int"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"scale": True}, TypeError, "scale must be a number"),
        ({"scale": torch.nan}, ValueError, "scale must be finite"),
        ({"scale": -torch.inf}, ValueError, "scale must be finite"),
        ({"backend": "flash"}, ValueError, "'auto', 'sdpa', 'fused'"),
    ],
)
def test_bad_input_names_the_cause(change, error, text):
    good = dict(zip("qkv", packed([1, 1], [1, 2]), strict=True), q_lens=[1, 1], k_lens=[1, 2])
    with pytest.raises(error, match=text):
        varlen_attention(**good | change)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"q": None}, TypeError),
        ({"k": [1.0]}, TypeError),
        ({"v": None}, TypeError),
        ({"window": True}, TypeError),
        ({"window": "3"}, TypeError),
        ({"scale": torch.inf}, ValueError),
    ],
)
@pytest.mark.parametrize("kind", ["naive", "step", "fixed step"])
def test_the_caches_check_their_input_likewise(kind, change, error):
    good, cache = dict(zip("qkv", packed([1], [1]), strict=True), window=1), NaiveCache(1)
    if kind == "naive":
        good["q_lens"] = [1]
    else:
        static = StaticCache(1, 2, 16, [4], dtype=torch.float32, device="cpu")
        sequence = static.allocate()
        cache = static.extend({sequence: 1}) if kind == "step" else static.decode()
    cache.attend(0, **good)  # a layout planned for a window of 1 must not pass for True
    with pytest.raises(error, match=f"{next(iter(change))} must be"):
        cache.attend(0, **good | change)


@pytest.mark.parametrize("causal", [0, 1, None, np.True_])
def test_causal_may_be_any_plain_truth_value(causal):
    q = torch.randn(4, 1, 8)
    expected = varlen_attention(q, q, q, [4], [4], causal=bool(causal))
    assert torch.equal(varlen_attention(q, q, q, [4], [4], causal=causal), expected)
