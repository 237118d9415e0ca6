"""What a call of `attend` asks of the host and of the device, once its layout is planned."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from cfgcache import NaiveCache, varlen_attention
from cfgcache.attention import KVSource, Layout, attend
from cfgcache.attention.memory import upload
from tests.fixtures.internals import TorchDispatchMode
from tests.fixtures.reference import reference_attention

from .test_attention import packed


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("keys", ["cached", "fresh", "both"])
@pytest.mark.parametrize(("k_lens", "count"), [([5, 5], 5), ([5, 3], 11), ([5, 3, 2], 16)])
def test_a_steady_call_is_a_kernel_and_four_views_for_each_group(k_lens, count, keys, biased):
    q, k, v = packed(q_lens := [4] * len(k_lens), k_lens, heads=(2, 2))
    cache = NaiveCache(1)
    cache.append(0, k, v)
    source = KVSource(None if keys == "cached" else (k, v), None if keys == "fresh" else cache)
    fresh_lens = k_lens if source.fresh else [0] * len(k_lens)
    layout = Layout(q_lens, fresh_lens, q.device, prefix_lens=None if keys == "fresh" else k_lens)
    bias = torch.randn(sum(layout.totals)) if biased else None
    first = attend(q, source, layout, key_bias=bias)
    with Operations() as operations:
        out = attend(q, source, layout, key_bias=bias)
    assert len(operations.names) == count + 6 * (keys == "both")
    assert set(operations.names) <= {
        "as_strided",
        "split_with_sizes",
        "cat",
        operations.names[3 + 6 * (keys == "both")],
    }
    assert torch.equal(out, first) and out.is_contiguous()


def test_a_layout_follows_a_new_bias():
    q, k, v = packed(*(lens := ([2, 2], [5, 3])))
    layout = Layout(*lens, q.device)
    for bias in torch.randn(2, 8):
        expected, _ = reference_attention(q, k, v, *lens, key_bias=bias)
        torch.testing.assert_close(attend(q, KVSource((k, v)), layout, key_bias=bias), expected.float())


@pytest.mark.parametrize(
    ("q_len", "options", "key_heads"),
    [(40, {"window": 9}, 4), (3, {"causal": True}, 2), (1, {"window": 9}, 2), (3, {"masks": [torch.ones(40) > 0]}, 2)],
    ids=["windowed prefill", "drafts", "windowed decode", "mask"],
)
def test_a_mask_never_comes_with_enable_gqa(q_len, options, key_heads):
    """On a GPU only the math kernel takes both. Few queries do not pay for a copy of the keys either."""
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as kernel:
        varlen_attention(*packed([q_len], [40]), [q_len], [40], **options)
    (_, k, _, mask), keywords = kernel.call_args
    assert mask is not None and not keywords.get("enable_gqa") and k.shape[1] == key_heads


@pytest.mark.skipif(not torch.version.cuda or torch.__version__ < "2.14", reason="this torch keeps to flash unasked")
@pytest.mark.parametrize(("q_len", "num_splits"), [(129, 1), (1, None)])
def test_fused_keeps_many_queries_from_cudnn_and_lets_few_split_their_keys(stand_in, q_len, num_splits):
    lens = [q_len, 1], [9, 3]
    varlen_attention(*packed(*lens, heads=(2, 2), dtype=torch.float16), *lens, backend="fused")
    assert stand_in.options.get("num_splits") == num_splits


@pytest.mark.parametrize(("kind", "non_blocking"), [("cuda", True), ("mps", False)])
def test_an_upload_goes_unawaited_only_where_its_source_may_be_freed(kind, non_blocking):
    with mock.patch.object(torch.Tensor, "to") as to:
        upload([1, 2], torch.device(kind))
    to.assert_called_once_with(torch.device(kind), non_blocking=non_blocking)
