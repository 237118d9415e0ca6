"""The Triton backend, beyond the cases that test_attention.py gives every backend."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cfgcache
from cfgcache import NaiveCache, PagedCache, StaticCache, varlen_attention
from cfgcache.attention import Layout, triton
from cfgcache.attention.quantised import Quantised
from cfgcache.attention.triton import first_use
from tests.fixtures import language
from tests.fixtures.harness import build, predictions, worst_error
from tests.fixtures.reference import reference_attention

from .test_attention import TOLERANCE, packed

launch = pytest.importorskip("cfgcache.attention.triton.launch")
K_LENS = [0, 1, 7, 63, 129, 2000]


def assert_right(out, *arguments, **options):
    expected, _ = reference_attention(*arguments, **options)
    torch.testing.assert_close(out.cpu().double(), expected, atol=TOLERANCE[out.dtype], rtol=0)


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each launch of the main kernel."""
    seen, stock = [], launch.arguments
    monkeypatch.setattr(launch, "arguments", lambda *args: seen.append(stock(*args)[1]) or stock(*args))
    return seen


@pytest.mark.parametrize(
    ("q_lens", "dtype", "options", "split"),
    [
        ([3, 70, 0, 9, 131, 5], torch.float16, {}, False),
        ([3, 70, 0, 9, 131, 5], torch.bfloat16, {"causal": True}, False),
        ([1, 1, 1, 1, 1, 1], torch.float32, {"causal": True}, True),
        ([2, 4, 0, 1, 3, 4], torch.float16, {"window": 700, "key_bias": True}, True),
    ],
)
def test_every_key_length_in_one_launch(q_lens, dtype, options, split, triton_device, launches):
    q, k, v = packed(q_lens, K_LENS, heads=(2, 1), dtype=dtype, device=triton_device)
    if "key_bias" in options:
        options = options | {"key_bias": 3 * torch.randn(len(k), device=triton_device)}
    assert_right(
        varlen_attention(q, k, v, q_lens, K_LENS, **options, backend="triton"), q, k, v, q_lens, K_LENS, **options
    )
    assert [named["splits"] > 1 for named in launches] == [split]


@pytest.mark.parametrize(
    ("head_dim", "v_dim"), [(3, 3), (40, 40), (72, 72), (96, 96), (112, 112), (256, 256), (24, 48)]
)
def test_head_dims(head_dim, v_dim, triton_device):
    lens = [20, 0, 9], [30, 4, 77]
    q, k, _ = packed(*lens, heads=(3, 1), head_dim=head_dim, dtype=torch.float16, device=triton_device)
    v = torch.randn(len(k), 1, v_dim).to(k)
    assert_right(varlen_attention(q, k, v, *lens, backend="triton"), q, k, v, *lens)


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("keys", [5, 600])
def test_a_bias_that_hides_every_key_acts_as_in_sdpa(hidden, keys, triton_device):
    q, k, v = packed([2, 2], [keys, 3], heads=(1, 1), device=triton_device)
    bias = torch.tensor([hidden] * (keys + 1) + [0, 0], device=triton_device)
    ours, sdpa = (
        varlen_attention(q, k, v, [2, 2], [keys, 3], key_bias=bias, backend=name) for name in ("triton", "sdpa")
    )
    torch.testing.assert_close(ours, sdpa)


def test_a_window_skips_the_keys_outside_it(triton_device):
    q, k, v = packed([40], [500], device=triton_device)
    spoilt = v.clone()
    spoilt[: 500 - 40 - 9 + 1] = torch.nan
    assert_right(
        varlen_attention(q, k, spoilt, [40], [500], window=9, backend="triton"), q, k, v, [40], [500], window=9
    )


@pytest.mark.parametrize(
    ("bits", "head_dim", "causal"), [(None, 96, True), (8, 72, False), (4, 112, True), (4, 6, False)]
)
def test_a_prefix_and_fresh_keys_are_read_in_place(bits, head_dim, causal, triton_device, launches, monkeypatch):
    prefix_lens, q_lens = [129, 0, 7, 63], [70, 9, 0, 1]
    like = {"heads": (2, 1), "head_dim": head_dim, "dtype": torch.float16, "device": triton_device}
    cache = NaiveCache(1, kv_bits=bits)
    _, cache.key_cache[0], cache.value_cache[0] = packed([0], prefix_lens, **like)
    cache.key_values_lens = prefix_lens
    q, *fresh = packed(q_lens, q_lens, **like)
    k, v = torch.cat(fresh, -1).chunk(2, -1)
    whole = [
        torch.cat([part for pair in zip(old.split(prefix_lens), new.split(q_lens), strict=True) for part in pair])
        for old, new in zip(cache.read(0), fresh, strict=True)
    ]
    if triton_device == "cpu":  # a GPU's first call is compared with sdpa
        monkeypatch.delattr(Quantised, "dequantise")
    out = cache.attend(0, q, k, v, q_lens, causal=causal, backend="triton")
    assert_right(out, q, *whole, q_lens, [199, 9, 7, 64], causal=causal)
    (named,) = launches
    assert named["v"].data_ptr() == v.data_ptr()
    assert named["k_cache"] is getattr(cache.key_cache[0], "words", cache.key_cache[0])


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("page_size", [None, 16, 5])
def test_static_and_paged_caches_with_nan_in_spare_slots(page_size, bits, triton_device):
    like = {"dtype": torch.float32, "device": triton_device, "kv_bits": bits}
    cache = PagedCache(1, 1, 40, 160, page_size, **like) if page_size else StaticCache(1, 1, 40, [600, 9, 70], **like)
    for tensor in cache.pool.layers[0]:
        tensor.view(torch.int32).fill_(-1)  # NaN, as a float32 and as a scale
    sequences = [cache.allocate() for _ in range(3)]
    for counts, window in (([20, 0, 30], None), ([510, 0, 33], 0), ([1, 1, 1], None), ([3, 0, 2], 18)):
        step = cache.extend(dict(zip(sequences, counts, strict=True)))
        q, k, v = packed(counts, counts, heads=(2, 1), head_dim=40, device=triton_device)
        if window == 0:
            step.write(0, k, v)
            continue
        out = step.attend(0, q, k, v, window=window, backend="triton")
        k, v = map(torch.cat, zip(*filter(None, (cache.read(0, sequence) for sequence in sequences)), strict=True))
        assert_right(out, q, k, v, counts, list(cache.lengths.values()), causal=True, window=window)


@pytest.mark.parametrize("strides", [(2**30, 8), (8, 2**31)])
def test_addresses_past_32_bits(strides, triton_device):
    memory = torch.empty(2**31 + 128, dtype=torch.float16, device=triton_device)  # a CPU never touches most of it
    q, k, v = packed([2], [3], heads=(2, 2), head_dim=8, dtype=torch.float16, device=triton_device)
    far = [memory.as_strided(x.shape, (*strides, 1), 32 * i).copy_(x) for i, x in enumerate((q, k, v))]
    assert_right(varlen_attention(*far, [2], [3], backend="triton"), q, k, v, [2], [3])


def test_the_operator_compiles_and_its_fake_is_right(triton_device):
    lens = [4, 0, 2], [3, 5, 9]
    q, k, v = packed(*lens, device=triton_device)
    torch.compiler.reset()
    compiled = torch.compile(varlen_attention, fullgraph=True, backend="aot_eager")
    assert_right(compiled(q, k, v, *lens, causal=True, backend="triton"), q, k, v, *lens, causal=True)
    arguments = q, k, v[..., :8], None, None, None, Layout(*lens, q.device).spans, None, 8, 4, 9, 0, 0, False, 0, 0.3
    torch.library.opcheck(torch.ops.cfgcache.varlen_attention, arguments, test_utils=("test_schema", "test_faketensor"))


def test_a_gpus_first_result_is_compared_with_sdpa(triton_device, monkeypatch):
    monkeypatch.setattr(first_use, "is_verifiable", lambda _: True)
    monkeypatch.setattr(first_use, "verified", set())
    q, k, v = packed([2], [3], device=triton_device)
    varlen_attention(q, k, v, [2], [3], backend="triton")
    monkeypatch.setattr(launch, "run", lambda _, out: out.fill_(1))
    varlen_attention(q, k, v, [2], [3], backend="triton")  # once is enough
    with pytest.raises(RuntimeError, match="disagrees with sdpa"):
        varlen_attention(q, k, v, [2], [3], causal=True, backend="triton")
    cache = StaticCache(1, 2, 16, [4], dtype=q.dtype, device=q.device)
    cache.allocate()
    with pytest.raises(RuntimeError, match="disagrees with sdpa"):
        cache.decode().attend(0, q[:1], k[:1], v[:1], backend="triton")


def test_public_calls_under_graph_capture(triton_device, monkeypatch):
    """A CPU takes the same route, but runs what a GPU would record."""
    q, k, v = packed([1, 1], [3, 5], device=triton_device)
    cache = StaticCache(1, 2, 16, [4, 4], dtype=q.dtype, device=q.device)
    cache.allocate(), cache.allocate()

    def both(step):
        decoded = step.attend(0, q, k[:2], v[:2], backend="triton")
        return varlen_attention(q, k, v, [1, 1], [3, 5], backend="triton"), decoded

    both(step := cache.decode())
    if triton_device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = both(step)
    k.normal_(), v.normal_()
    later = cache.decode()
    assert later.spans is step.spans and later.slots is step.slots
    if triton_device == "cuda":
        graph.replay()
    else:
        monkeypatch.setattr("cfgcache.attention.layout.is_capturing", lambda _: True)
        outputs = both(later)
    assert_right(outputs[0], q, k, v, [1, 1], [3, 5])
    assert_right(outputs[1], q, *map(torch.cat, zip(cache.read(0, 0), cache.read(0, 1), strict=True)), [1, 1], [2, 2])


@pytest.mark.parametrize(
    ("shape", "change", "reason"),
    [
        ({"dtype": torch.float64}, lambda q: {}, "got torch.float64"),
        ({"head_dim": 264}, lambda q: {}, "at most 256"),
        ({}, lambda q: {"masks": [torch.ones(3)]}, "no masks"),
        ({}, lambda q: {"key_bias": torch.zeros(3, requires_grad=True)}, "no backward"),
    ],
)
def test_what_it_cannot_serve(shape, change, reason):
    q, k, v = packed([2], [3], **shape)
    with pytest.raises(ValueError, match=reason):
        varlen_attention(q, k, v, [2], [3], backend="triton", **change(q))


def test_without_triton_or_its_interpreter_the_error_says_so(monkeypatch):
    q, k, v = packed([2], [3])
    monkeypatch.setattr(triton, "is_interpreted", lambda: False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        varlen_attention(q, k, v, [2], [3], backend="triton")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ValueError, match="not installed"):
        varlen_attention(q, k, v, [2], [3], backend="triton")
    with pytest.raises(ValueError, match="not installed"):
        cfgcache.enable(language.build(), backend="triton")


@pytest.mark.parametrize("name", ["omnigen-edit", "wan"])  # a prefix; cross-attention with a bias
def test_a_whole_pipeline(name, triton_device):
    case = build(name).to(triton_device, torch.float32)
    expected = predictions(case, num_inference_steps=2)
    with cfgcache.enable(case.pipe, backend="triton", strict=True) as handle:
        assert worst_error(predictions(case, num_inference_steps=2), expected) < 1e-4
    assert list(handle.report().attention_calls) == ["triton"]


@pytest.mark.parametrize("storage", ["paged", "compiled"])
def test_a_whole_generate(storage, triton_device):
    model = language.build("Gemma3ForCausalLM").to(triton_device)
    given = language.arguments([9, 2], [5, 5], triton_device, max_new_tokens=3)
    stock = language.generate(model, **given)
    if storage == "compiled":
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="eager")
        given["cache_implementation"] = "static"
    ours, report = language.enabled(model, given, backend="triton", page_size=4)
    language.assert_same(ours, stock)
    assert report.attention_calls == {"triton": 6}


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_kernel_builds_for_real_gpus():
    """In a process of its own, since this one has Triton's interpreter."""
    command = [sys.executable, "-m", "tests.engine.builds"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"| {gpu} |" in done.stdout for gpu in ("sm_80", "sm_89", "sm_90", "gfx942"))
