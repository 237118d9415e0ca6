"""What the backends are held against: float64 for their results, and padded masked SDPA for their time."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .cases import Inputs


def in_float64(inputs: Inputs) -> Tensor:
    """Returns the attention computed in float64 on the host, one sequence at a time."""
    case = inputs.case
    outputs = []
    start = 0
    sequences = zip(inputs.q.split_with_sizes(case.q_lens), inputs.keys, inputs.values, strict=True)
    for index, tensors in enumerate(sequences):
        q, k, v = (x.cpu().double().repeat_interleave(case.heads // x.shape[1], 1).transpose(0, 1) for x in tensors)
        q_len, k_len = q.shape[1], k.shape[1]
        scores = q @ k.mT * case.head_dim**-0.5
        if inputs.key_bias is not None:
            scores += inputs.key_bias[start : start + k_len].cpu()
        if inputs.masks is not None:
            scores.masked_fill_(~inputs.masks[index].cpu(), -torch.inf)
        if case.causal or case.window:
            age = torch.arange(k_len - q_len, k_len)[:, None] - torch.arange(k_len)
            scores.masked_fill_((age < 0) | (age >= (case.window or k_len)), -torch.inf)
        outputs.append((scores.softmax(-1).nan_to_num(0) @ v).transpose(0, 1))
        start += k_len
    return torch.cat(outputs)


def padded_sdpa(inputs: Inputs) -> tuple[Callable[[], Tensor], Callable[[Tensor], Tensor]]:
    """Returns an SDPA call on an already padded batch, and a function that packs its output again.

    Each query sees all its sequence's keys.
    """
    case = inputs.case
    device = inputs.q.device
    sequences = list(inputs.q.split_with_sizes(case.q_lens)), inputs.keys, inputs.values
    q, k, v = (pad_sequence(tensors, batch_first=True).transpose(1, 2) for tensors in sequences)
    real_queries, real_keys = (
        torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
        for lengths in (case.q_lens, case.key_counts)
    )
    # The heads that share keys go in as queries, since a mask with `enable_gqa` would time SDPA's math kernel.
    shape = q.shape
    q = q.reshape(len(q), case.kv_heads, -1, case.head_dim)
    mask = real_keys[:, None, None]
    call = partial(F.scaled_dot_product_attention, q, k, v, mask)
    return call, lambda out: out.reshape(shape).transpose(1, 2)[real_queries]
