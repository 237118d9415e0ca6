"""A CPU kernel for `aten::_flash_attention_forward`, at least as strict as the GPU's.

torch's real `varlen_attn` wrapper runs on top of it. What makes a vendor kernel fail or return NaN does so here.
"""

from contextlib import contextmanager

import torch

from .reference import reference_attention


class StandIn:
    def __init__(self):
        self.calls = 0
        self.error = 0.0  # added to the output, to play a broken kernel

    def __call__(self, q, k, v, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug, *, scale=None, **options):
        self.calls += 1
        assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
        assert q.ndim == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] and q.shape[1] % k.shape[1] == 0
        assert q.shape[2] % 8 == 0 and q.shape[2] <= 256
        for tensor in (q, k, v):
            assert tensor.stride(2) == 1 and tensor.data_ptr() % 16 == 0
            assert tensor.stride(0) % 8 == 0 and tensor.stride(1) % 8 == 0
        assert cu_q.dtype == cu_k.dtype == torch.int32 and cu_q.shape == cu_k.shape and len(cu_q) > 1
        assert (cu_q[0], cu_k[0], cu_q[-1], cu_k[-1]) == (0, 0, len(q), len(k))
        q_lens, k_lens = cu_q.diff().tolist(), cu_k.diff().tolist()
        assert min(q_lens) > 0 and min(k_lens) >= 0 and max_q >= max(q_lens) and max_k >= max(k_lens)
        left, right = options.get("window_size_left", -1), options.get("window_size_right", -1)
        assert right in (-1, 0) and (left == -1 or right == 0)

        window = left + 1 if left >= 0 else None
        out, lse = reference_attention(q, k, v, q_lens, k_lens, is_causal or right == 0, window, scale)
        out = out.masked_fill(lse.T.isneginf()[..., None], torch.nan) + self.error
        return out.to(q.dtype).contiguous(), lse.float(), torch.empty(0), torch.empty(0), torch.empty(0)


@contextmanager
def installed():
    kernel = StandIn()
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", kernel, "CPU")
    try:
        yield kernel
    finally:
        library._destroy()
