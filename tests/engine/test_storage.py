"""The static and the paged cache."""

import sys
from collections import Counter

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from cfgcache import CacheFullError, PagedCache, StaticCache
from tests.fixtures.reference import reference_attention

SHAPE = LAYERS, KV_HEADS, HEAD_DIM = 2, 2, 8
MAKERS = {
    "static": lambda **keywords: StaticCache(*SHAPE, [9, 9, 4, 9], **keywords),
    "paged": lambda **keywords: PagedCache(*SHAPE, num_pages=7, page_size=3, **keywords),
}
each_cache = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def tokens(count, heads=KV_HEADS, **keywords):
    return torch.randn(count, heads, HEAD_DIM, **keywords)


def fill(cache, counts, **keywords):
    step = cache.extend(counts)
    for layer in range(LAYERS):
        step.write(layer, *(tokens(sum(counts.values()), **keywords) for _ in "kv"))


def addresses(cache):
    return [tensor.data_ptr() for pair in cache.pool.layers for tensor in pair]


class AgainstAList(RuleBasedStateMachine):
    """`lists[sequence]` has a [layers, 2, kv_heads, head_dim] tensor for each token."""

    def __init__(self):
        super().__init__()
        self.cache, self.lists = MAKERS[self.kind](dtype=torch.float32, device="cpu"), {}

    def pick(self, data):
        return data.draw(st.sampled_from(sorted(self.lists)))

    def attempt(self, change):
        before = [tensor.clone() for pair in self.cache.pool.layers for tensor in pair]
        try:
            return change(), True
        except CacheFullError:
            assert all(map(torch.equal, before, (tensor for pair in self.cache.pool.layers for tensor in pair)))
            return None, False

    @rule()
    def allocate(self):
        sequence, done = self.attempt(self.cache.allocate)
        assert done == (self.kind == "paged" or len(self.lists) < 4)
        if done:
            assert sequence not in self.lists
            self.lists[sequence] = []

    @precondition(lambda self: self.lists)
    @rule(data=st.data(), window=st.none() | st.integers(1, 5))
    def extend(self, data, window):
        counts = data.draw(st.dictionaries(st.sampled_from(sorted(self.lists)), st.integers(0, 5), min_size=1))
        step, done = self.attempt(lambda: self.cache.extend(counts))
        if not done:
            return
        places = [len(self.lists[sequence]) + index for sequence, count in counts.items() for index in range(count)]
        assert step.positions.tolist() == places
        fresh = torch.randn(len(places), LAYERS, 2, KV_HEADS, HEAD_DIM)
        for sequence, part in zip(counts, fresh.split(list(counts.values())), strict=True):
            self.lists[sequence] += list(part)
        whole = torch.cat([fresh[:0], *(token[None] for sequence in counts for token in self.lists[sequence])])
        lengths, q = [len(self.lists[sequence]) for sequence in counts], tokens(len(places), heads=4)
        for layer in range(LAYERS):
            out = step.attend(layer, q, *fresh[:, layer].unbind(1), window=window)
            expected, _ = reference_attention(q, *whole[:, layer].unbind(1), counts.values(), lengths, True, window)
            torch.testing.assert_close(out, expected.float(), atol=1e-5, rtol=0)

    @precondition(lambda self: self.lists)
    @rule(data=st.data())
    def crop(self, data):
        sequence = self.pick(data)
        length = data.draw(st.integers(0, len(self.lists[sequence])))
        self.cache.crop(sequence, length)
        del self.lists[sequence][length:]

    @precondition(lambda self: self.lists)
    @rule(data=st.data())
    def copy(self, data):
        sources = {sequence: self.pick(data) for sequence in self.lists}
        if self.attempt(lambda: self.cache.copy(sources))[1]:
            self.lists = {target: list(self.lists[source]) for target, source in sources.items()}

    @precondition(lambda self: len(self.lists) > 2)
    @rule(data=st.data(), everything=st.integers(0, 4))
    def free(self, data, everything):
        if everything == 4:
            self.cache.reset()
            self.lists.clear()
        else:
            self.cache.free(sequence := self.pick(data))
            del self.lists[sequence]

    @precondition(lambda self: self.cache.usage > 0.4)
    @rule(more=st.integers(0, 3))
    def grow(self, more):
        self.cache.grow(more)

    @invariant()
    def holds_the_lists(self):
        assert self.cache.lengths == {sequence: len(kept) for sequence, kept in self.lists.items()}
        for sequence, kept in self.lists.items():
            held = [self.cache.read(layer, sequence) for layer in range(LAYERS)]
            if kept:
                assert torch.equal(torch.stack([torch.stack(pair, 1) for pair in held], 1), torch.stack(kept))
            else:
                assert held == [None] * LAYERS

    @invariant()
    def leaks_nothing(self):
        if self.kind == "static":
            written = self.cache.pool.layers[0][0].flatten(1).any(1).sum()
            assert written == sum(map(len, self.lists.values()))
            return
        tables = self.cache.block_tables
        assert [len(tables[sequence]) for sequence in self.lists] == [
            -(-len(kept) // 3) for kept in self.lists.values()
        ]
        used = Counter(page for table in tables.values() for page in table)
        assert len(used) + self.cache.free_pages == self.cache.num_pages
        assert self.cache.usage == len(used) / self.cache.num_pages


TestStatic, TestPaged = (type(kind, (AgainstAList,), {"kind": kind}).TestCase for kind in MAKERS)
TestStatic.settings = TestPaged.settings = settings(max_examples=30, stateful_step_count=40)


@each_cache
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float8_e4m3fn])
def test_bytes_can_be_asked_first_and_any_dtype_is_kept(make, dtype, device):
    cache = make(dtype=dtype, device=device)
    size = (cache.capacities,) if isinstance(cache, StaticCache) else (7, 3)
    assert type(cache).bytes_needed(*SHAPE, *size, dtype=dtype) == cache.nbytes
    assert cache.bytes_per_token(*SHAPE, dtype) == 2 * LAYERS * KV_HEADS * HEAD_DIM * dtype.itemsize
    q, k, v = (tokens(4, device=device) for _ in "qkv")
    out = cache.extend({cache.allocate(): 4}).attend(0, q, k, v)
    expected, _ = reference_attention(q, k.to(dtype), v.to(dtype), [4], [4], causal=True)
    torch.testing.assert_close(out.cpu(), expected.float(), atol=1e-5, rtol=0)


@each_cache
def test_memory_stays_where_it_is_through_appends_and_a_reset(make):
    cache = make(dtype=torch.float32, device="cpu")
    before = addresses(cache)
    for _ in range(2):
        first, second = cache.allocate(), cache.allocate()
        for _ in range(9):
            fill(cache, {first: 1, second: 1})
        cache.reset()
        assert cache.usage == 0
    assert addresses(cache) == before


def test_copies_share_pages_until_they_write():
    cache = MAKERS["paged"]()
    first, second = cache.allocate(), cache.allocate()
    fill(cache, {first: 7})
    cache.copy({second: first})
    assert cache.block_tables == {first: [0, 1, 2], second: [0, 1, 2]}
    fill(cache, {first: 1, second: 1})
    assert cache.block_tables == {first: [0, 1, 3], second: [0, 1, 2]}


@each_cache
def test_a_full_cache_names_the_numbers(make):
    cache = make()
    with pytest.raises(CacheFullError, match=r"22 tokens, but its capacity is 9|8 more pages are needed, but 7 of 7"):
        cache.extend({cache.allocate(): 22})
    assert cache.lengths == {0: 0}


@each_cache
def test_misuse_is_named(make):
    cache = make()
    step = cache.extend({cache.allocate(): 2})
    for error, message, misuse in (
        (ValueError, "sequence 3 is not allocated", lambda: cache.extend({3: 1})),
        (ValueError, "at least 0, got -1", lambda: cache.extend({0: -1})),
        (ValueError, "to 5 tokens: it has 2", lambda: cache.crop(0, 5)),
        (ValueError, r"must be \[2, 2, 8\], got \[3, 2, 8\]", lambda: step.write(0, tokens(3), tokens(3))),
        (ValueError, "a multiple of 2", lambda: step.attend(0, tokens(2, heads=3), tokens(2), tokens(2))),
        (IndexError, "no layer 2", lambda: step.write(2, tokens(2), tokens(2))),
        (TypeError, "floating-point", lambda: make(dtype=torch.int8)),
    ):
        with pytest.raises(error, match=message):
            misuse()
    assert cache.lengths == {0: 2}
    cache.crop(0, 1)
    with pytest.raises(RuntimeError, match="has changed since"):
        step.write(0, tokens(2), tokens(2))


@pytest.mark.parametrize("window", [None, 3])
def test_a_decode_step_compiles_once(window, device):
    graphs = []
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def attend(step, q, k, v):
        return step.attend(1, q, k, v, window=window)

    cache = MAKERS["static"]()
    for lengths in ([5, 2, 0, 1], [1, 1, 0, 5]):
        cache.reset()
        fill(cache, {cache.allocate(): length for length in lengths}, device=device)
        for _ in range(3):
            q = tokens(4, heads=4, device=device)
            out = attend(cache.decode(), q, tokens(4, device=device), tokens(4, device=device))
            k, v = map(torch.cat, zip(*(cache.read(1, sequence) for sequence in range(4)), strict=True))
            expected, _ = reference_attention(q, k, v, [1] * 4, cache.lengths.values(), True, window)
            torch.testing.assert_close(out.cpu(), expected.float(), atol=1e-5, rtol=0)
    assert len(graphs) == 1
    stale, _ = cache.decode(), cache.reset()
    with pytest.raises(RuntimeError, match="has changed since"):
        stale.attend(1, q, k[:4], v[:4])


def lines_run(work):
    """The lines of Python that it runs, which no other load on the machine changes."""
    count, earlier = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize("make", [lambda n: StaticCache(*SHAPE, [4] * n), lambda n: PagedCache(*SHAPE, 2 * n, 2)])
def test_the_work_is_linear_in_the_sequences(make):
    def serve(count):
        cache = make(count)
        sequences = [cache.allocate() for _ in range(count)]
        cache.extend(dict.fromkeys(sequences, 1))
        for sequence in sequences[1:]:
            cache.copy({sequence: 0})
            cache.extend({sequence: 2})
            cache.crop(sequence, 1)
            cache.free(sequence)
            assert cache.allocate() == sequence
        cache.grow(1)
        cache.reset()

    serve(2)  # for what is imported at first use
    assert lines_run(lambda: serve(200)) < 4.1 * lines_run(lambda: serve(50))


@each_cache
def test_the_lowest_free_number_is_given_first(make):
    cache = make()
    for sequence in [cache.allocate() for _ in range(3)][::-2]:
        cache.free(sequence)
    assert [cache.allocate() for _ in range(3)] == [0, 2, 3]


def test_an_error_does_not_list_every_sequence():
    cache = PagedCache(*SHAPE, 1)
    for _ in range(1000):
        cache.allocate()
    with pytest.raises(ValueError, match="sequence 1000 is not allocated") as caught:
        cache.free(1000)
    assert len(str(caught.value)) < 100
