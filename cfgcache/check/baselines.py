"""What the back ends are held against: float64 for their results, and padded masked SDPA for their time."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .cases import Inputs


def in_float64(inputs: Inputs) -> Tensor:
    """On the host, one sequence at a time."""
    case, outputs, start = inputs.case, [], 0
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
    """A call on a batch that is already padded to its longest sequence, and what packs its output again.

    It serves workloads in which every query sees all of its sequence's keys.
    """
    case, device = inputs.case, inputs.q.device
    sequences = list(inputs.q.split_with_sizes(case.q_lens)), inputs.keys, inputs.values
    q, k, v = (pad_sequence(tensors, batch_first=True).transpose(1, 2) for tensors in sequences)
    real_queries, real_keys = (
        torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
        for lengths in (case.q_lens, case.key_counts)
    )
    mask, grouped = real_keys[:, None, None], case.heads != case.kv_heads
    return (
        lambda: F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=grouped),
        lambda out: out.transpose(1, 2)[real_queries],
    )
