"""Caches sharded by head and by layer."""

from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

from cfgcache import NaiveCache, PagedCache, StaticCache
from cfgcache.attention import Layout
from tests.fixtures import language
from tests.fixtures.ranks import Ranks


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def two(request):
    with Ranks(2, request.param) as ranks:
        yield ranks


def own_device():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def tensor_parallel(folder, more, options):
    torch.manual_seed(0)
    given, load = (
        language.arguments([7, 4], [3, 3], own_device(), **more),
        transformers.AutoModelForCausalLM.from_pretrained,
    )
    expected, whole = language.enabled(load(folder).to(own_device()), given, **options)
    ours, report = language.enabled(load(folder, distributed_config=DistributedConfig(tp_size=2)), given, **options)
    language.assert_same(ours, expected)
    return report.rank, report.cache_bytes / whole.cache_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more", "options", "share"),
    [
        ("LlamaForCausalLM", {}, {}, 0.5),
        ("Gemma3ForCausalLM", {"num_beams": 2}, {"page_size": 4}, 0.5),
        ("Qwen3ForCausalLM", {"do_sample": True, "cache_implementation": "static", "disable_compile": True}, {}, 0.5),
        ("Phi3ForCausalLM", {}, {}, 1),  # transformers gives each rank all of its heads
    ],
)
def test_each_rank_keeps_its_own_heads(name, more, options, share, two, tmp_path):
    language.build(name).save_pretrained(tmp_path)
    assert two.run(tensor_parallel, tmp_path, more, options) == [(0, share), (1, share)]


def stage(kind):
    """Four layers of bare attention, two on each rank, against all four in one process."""
    torch.manual_seed(0)
    weights, rank, device = torch.randn(4, 3, 16, 16) / 4, dist.get_rank(), own_device()
    inputs = [(counts, torch.randn(sum(counts), 2, 16, device=device)) for counts in ([5, 0, 2], [1, 1, 1])]

    def run(layers, before=lambda x: x):
        cache = StaticCache(layers, 2, 16, [8] * 3) if kind == "static" else PagedCache(layers, 2, 16, 6, 4)
        sequences = [cache.allocate() for _ in range(3)]
        for counts, x in inputs:
            x, step = before(x), cache.extend(dict(zip(sequences, counts, strict=True)))
            for layer in layers:
                x = x + step.attend(layer, *(x @ weight.to(device) for weight in weights[layer]))
            yield x, cache.nbytes

    def received(like):
        dist.recv(x := torch.empty_like(like), 0)
        return x

    own = run(range(2, 4), received) if rank else run(range(2))
    for (x, nbytes), (expected, whole) in zip(own, run(range(4)), strict=True):
        if rank:
            assert torch.equal(x, expected)
        else:
            dist.send(x, 1)
        assert 2 * nbytes == whole
    return rank


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["static", "paged"])
def test_a_pipeline_of_two_stages(kind, two):
    assert two.run(stage, kind) == [0, 1]


def test_a_range_of_layers_goes_by_their_global_numbers():
    naive, pair = NaiveCache(range(4, 6)), torch.randn(2, 3, 2, 8)
    for layer in naive.layers:
        naive.append(layer, *pair)
    first, empty = NaiveCache.merge([naive, NaiveCache(range(4, 6))]).to(torch.float64).split()
    assert first.layers == empty.layers == range(4, 6) and torch.equal(first.read(5)[1], pair[1].double())
    with pytest.raises(ValueError, match=r"branch 1 has the layers range\(0, 2\)"):
        NaiveCache.merge([naive, NaiveCache(2)])
    static = StaticCache(range(4, 6), 2, 8, [3], dtype=torch.float32, device="cpu")
    assert static.nbytes == naive.nbytes == StaticCache.bytes_needed(range(4, 6), 2, 8, [3], dtype=torch.float32)
    for read in (naive.read, lambda layer: static.read(layer, static.allocate())):
        with pytest.raises(IndexError, match="no layer 0 in a cache of layers 4 to 5"):
            read(0)
    with pytest.raises(ValueError, match="count up by 1"):
        NaiveCache(range(0, 6, 2))


def test_each_layer_stays_on_its_device_and_each_device_is_planned_once():
    devices, pair = ["cpu", "meta", "cpu", "meta"], torch.randn(2, 3, 2, 8)
    paged, naive = PagedCache(4, 2, 8, 2), NaiveCache(4)
    step = paged.extend({paged.allocate(): 3})
    with mock.patch.object(Layout, "__init__", autospec=True, side_effect=Layout.__init__) as planned:
        for layer, device in enumerate(devices):
            k, v = pair.to(device)
            naive.append(layer, k, v)
            assert step.attend(layer, k, k, v).device.type == naive.attend(layer, k, k, v, [3]).device.type == device
    assert planned.call_count == 2 + 2
    assert [paged.read(layer, 0)[0].device.type for layer in range(4)] == devices


@pytest.mark.parametrize(
    "places",
    [("cpu", "disk"), pytest.param((0, "cpu"), marks=pytest.mark.gpu), pytest.param((0, 1), marks=pytest.mark.gpu)],
)
def test_generate_under_a_device_map(places, tmp_path):
    if places == (0, 1) and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    model, given = language.build(), language.arguments([7, 4], [3, 3], "cpu" if "disk" in places else "cuda")
    names = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"]
    accelerate.dispatch_model(
        model, dict.fromkeys(names, places[0]) | {"model.layers.1": places[1]}, offload_dir=tmp_path
    )
    ours, report = language.enabled(model, given)
    language.assert_same(ours, language.generate(model, **given))
    assert sum(report.kv_bytes_by_device.values()) == report.cache_bytes
    assert len(report.kv_bytes_by_device) == 1 + (places == (0, 1))
