from types import SimpleNamespace

import accelerate
import pytest
import torch
from accelerate.utils import send_to_device
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache, LlamaConfig, MistralConfig, StaticCache

from cfgcache import NaiveCache, varlen_attention
from tests.fixtures.reference import reference_attention


def filled(tokens, layers=2, heads=2, **like):
    cache = NaiveCache(layers)
    for layer in range(layers if tokens else 0):
        cache.key_cache[layer], cache.value_cache[layer] = torch.randn(2, tokens, heads, 8, **like)
    return cache


def entries(cache):
    return [*cache.key_cache.values(), *cache.value_cache.values()]


def held_bytes(cache):
    return sum(tensor.untyped_storage().nbytes() for tensor in entries(cache) if tensor is not None)


def test_a_new_cache_is_empty():
    cache = NaiveCache(2)
    assert cache.key_cache == cache.value_cache == {0: None, 1: None}
    assert (cache.num_layers, cache.seq_lens, cache.nbytes, cache.key_values_lens) == (2, 0, 0, None)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=5))
def test_split_undoes_merge(lengths):
    branches = [filled(length, dtype=torch.bfloat16) for length in lengths]
    merged = NaiveCache.merge(branches)
    assert merged.key_values_lens == lengths and merged.seq_lens == sum(lengths)
    assert merged.nbytes == held_bytes(merged) == sum(lengths) * 2 * 2 * 2 * 8 * 2
    for before, after in zip(branches, merged.split(), strict=True):
        torch.testing.assert_close(entries(after), entries(before), atol=0, rtol=0)
        assert held_bytes(after) == after.nbytes


def test_merging_empty_caches_leaves_the_layers_none():
    merged = NaiveCache.merge([NaiveCache(2), NaiveCache(2)])
    assert entries(merged) == [None] * 4 and merged.key_values_lens == [0, 0]


def test_merging_a_merged_cache_flattens_its_lengths():
    merged = NaiveCache.merge([NaiveCache.merge([filled(10), filled(0)]), filled(7)])
    assert merged.key_values_lens == [10, 0, 7]


@pytest.mark.parametrize(
    ("odd", "text"),
    [
        ({"layers": 3}, "3 layers"),
        ({"heads": 4}, "4 heads"),
        ({"dtype": torch.float16}, ".*float16"),
        ({"device": "meta"}, ".*meta"),
    ],
)
def test_merge_names_the_branch_that_does_not_fit(odd, text):
    with pytest.raises(ValueError, match=f"branch 2 has {text}"):
        NaiveCache.merge([filled(0), filled(3), filled(2, **odd)])


def test_merge_rejects_half_filled_caches_and_nothing():
    half = filled(3)
    half.value_cache[1] = None
    with pytest.raises(ValueError, match=r"branch 1 .* layer 1 has 3 keys and 0 values"):
        NaiveCache.merge([filled(2), half])
    with pytest.raises(ValueError, match="at least one"):
        NaiveCache.merge([])


def test_split_with_zeros_gives_views():
    tensor = torch.randn(5, 2)
    first, empty, last = NaiveCache.split_with_zeros(tensor, [2, 0, 3])
    assert empty is None and first.data_ptr() == tensor.data_ptr() and last.data_ptr() == tensor[2:].data_ptr()
    with pytest.raises(ValueError, match="dim 0"):
        NaiveCache.split_with_zeros(tensor, [2, 2])
    with pytest.raises(ValueError, match="greater than or equal to zero"):
        NaiveCache.split_with_zeros(tensor, [6, -1])


def test_a_slice_is_copied_on_entry_and_a_whole_tensor_is_not():
    big = torch.randn(100, 2, 8)
    cache = NaiveCache(1)
    cache.key_cache[0] = big[:3]
    cache.value_cache = {0: big[3:6]}
    assert held_bytes(cache) == cache.nbytes == big[:6].nbytes
    cache.key_cache[0] = big
    assert cache.key_cache[0] is big


def test_to_makes_a_new_cache():
    merged = NaiveCache.merge([filled(3), filled(0)])
    half = merged.to(torch.float16)
    assert half.key_values_lens == [3, 0] and half.nbytes * 2 == merged.nbytes
    assert torch.equal(half.value_cache[1], merged.value_cache[1].half())


@pytest.mark.parametrize("container", [list, lambda tensors: dict(enumerate(tensors))])
def test_from_object_takes_lists_and_dicts(container):
    keys, values = [torch.randn(4, 2, 8), None], [torch.randn(4, 2, 8), None]
    source = SimpleNamespace(key_cache=container(keys), value_cache=container(values), key_values_lens=(3, 0, 1))
    cache = NaiveCache.from_object(source)
    assert cache.key_cache[0] is keys[0] and cache.value_cache[0] is values[0] and cache.key_cache[1] is None
    assert cache.key_values_lens == [3, 0, 1] and NaiveCache.from_object(cache) is cache
    source.value_cache = container(values[:1])
    with pytest.raises(ValueError, match="2 layers but value_cache has 1"):
        NaiveCache.from_object(source)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_from_object_takes_a_transformers_cache(kind):
    config = LlamaConfig(num_hidden_layers=1, hidden_size=16, num_attention_heads=2)
    source = DynamicCache(config=config) if kind == "dynamic" else StaticCache(config, max_cache_len=9)
    assert NaiveCache.from_object(source).seq_lens == 0
    k, v = torch.randn(2, 1, 2, 5, 8)
    source.update(k, v, 0)
    cache = NaiveCache.from_object(source)
    source.reset()
    assert torch.equal(cache.key_cache[0], k[0].transpose(0, 1))
    assert torch.equal(cache.value_cache[0], v[0].transpose(0, 1))
    assert held_bytes(cache) == k.nbytes + v.nbytes


def test_from_object_rejects_what_it_cannot_hold():
    batched = DynamicCache()
    batched.update(*torch.randn(2, 3, 2, 5, 8), 0)
    with pytest.raises(ValueError, match="batch size 1, got 3"):
        NaiveCache.from_object(batched)
    slid = DynamicCache(config=MistralConfig(num_hidden_layers=1, sliding_window=3))
    slid.update(*torch.randn(2, 1, 2, 5, 8), 0)
    with pytest.raises(ValueError, match="all of its 5 tokens"):
        NaiveCache.from_object(slid)
    with pytest.raises(TypeError, match="key_cache"):
        NaiveCache.from_object([1, 2])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("prefix_lens", [[10, 0, 7], [0, 0, 0]])
def test_attend_covers_each_prefix_and_its_fresh_tokens(fused_device, prefix_lens, causal):
    branches = [filled(length).to(fused_device, torch.float16) for length in prefix_lens]
    merged = NaiveCache.merge(branches)
    for lens in ([3, 4, 0], [1, 2, 4]):
        q, k, v = (torch.randn(7, heads, 8).to(fused_device, torch.float16) for heads in (4, 2, 2))
        out = merged.attend(1, q, k, v, lens, causal=causal)
        for branch, *fresh, got in zip(branches, *(tensor.split(lens) for tensor in (q, k, v, out)), strict=True):
            old = branch.read(1) or (k[:0], v[:0])
            keys, values = torch.cat([old[0], fresh[1]]), torch.cat([old[1], fresh[2]])
            expected, _ = reference_attention(fresh[0], keys, values, [len(got)], [len(keys)], causal)
            torch.testing.assert_close(got.cpu().double(), expected, atol=4e-3, rtol=0)
    assert merged.seq_lens == sum(prefix_lens)


def test_append_grows_one_layer():
    cache, (k, v) = NaiveCache(2), torch.randn(2, 5, 2, 8)
    cache.append(1, k[:2], v[:2])
    cache.append(1, k[2:], v[2:])
    assert cache.read(0) is None and torch.equal(cache.key_cache[1], k) and torch.equal(cache.value_cache[1], v)


def test_append_does_not_keep_the_callers_buffer():
    cache, buffer = NaiveCache(1), torch.ones(2, 2, 8)
    cache.append(0, buffer, buffer)
    buffer.zero_()
    assert cache.key_cache[0].all() and cache.value_cache[0].all()


def test_an_unused_transformers_cache_merges_as_an_empty_branch():
    merged = NaiveCache.merge([DynamicCache(), filled(3)])
    assert (merged.key_values_lens, merged.num_layers) == ([0, 3], 2)


def test_misuse_names_the_cause_and_changes_nothing():
    single, merged, fresh = filled(3), NaiveCache.merge([filled(3), filled(0)]), torch.randn(2, 2, 8)
    with pytest.raises(ValueError, match="merged"):
        merged.append(0, fresh, fresh)
    with pytest.raises(ValueError, match=r"v has .*float16"):
        single.append(0, fresh, fresh.half())
    with pytest.raises(ValueError, match="1 sequences but the cache has 2"):
        merged.attend(0, fresh, fresh, fresh, [2])
    with pytest.raises(ValueError, match="k has 1 heads"):
        single.attend(0, fresh, fresh[:, :1], fresh[:, :1], [2])
    with pytest.raises(IndexError, match="no layer 2"):
        single.attend(2, fresh, fresh, fresh, [2])
    with pytest.raises(ValueError, match="tokens, kv_heads, head_dim"):
        single.key_cache[0] = fresh[0]
    assert single.seq_lens == merged.seq_lens == 3


class Appending(torch.nn.Linear):
    def forward(self, x, past_key_values):
        past_key_values.append(0, *[super().forward(x)[:, None]] * 2)
        return x, past_key_values


def test_a_module_under_accelerates_hooks_fills_the_callers_cache():
    model = accelerate.dispatch_model(Appending(8, 8), {"": "cpu"}, force_hooks=True)
    cache = NaiveCache(2)
    cache.append(1, *torch.empty(2, 3, 1, 8, device="meta"))  # a layer on another device
    assert model(torch.randn(5, 8), past_key_values=cache)[1] is cache
    assert cache.seq_lens == 5 and cache.key_cache[1].is_meta
    for moved in (cache.to("meta"), cache.to("meta", non_blocking=False), send_to_device([cache], "meta")[0]):
        assert moved.key_cache[0].is_meta and not cache.key_cache[0].is_meta


@pytest.mark.parametrize("causal", [False, True])
def test_attend_takes_masks_over_the_prefix_and_the_fresh_keys(causal):
    prefix, fresh, q = torch.randn(2, 8, 2, 8), torch.randn(2, 9, 2, 8), torch.randn(9, 4, 8)
    branches = [NaiveCache(1) for _ in range(3)]
    branches[0].append(0, *prefix[:, :5])
    branches[2].append(0, *prefix[:, 5:])
    merged, masks = NaiveCache.merge(branches), [torch.rand(3, 8) > 0.4, None, torch.randn(3, 6)]
    k, v = torch.cat([prefix[:, :5], fresh[:, :6], prefix[:, 5:], fresh[:, 6:]], 1)
    got = merged.attend(0, q, *fresh, [3] * 3, causal=causal, masks=masks)
    torch.testing.assert_close(got, varlen_attention(q, k, v, [3] * 3, [8, 3, 6], causal=causal, masks=masks))
    assert not torch.allclose(got, merged.attend(0, q, *fresh, [3] * 3, causal=causal))
    with pytest.raises(ValueError, match=r"masks\[0\] must broadcast to \[3, 8\]"):
        merged.attend(0, q, *fresh, [3] * 3, masks=[masks[0][:, :3], None, None])
