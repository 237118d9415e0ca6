"""Attention in float64, written for clarity, sharing no code with the package."""

import torch


def reference_attention(q, k, v, q_lens, k_lens, causal=False, window=None, scale=None, key_bias=None, masks=None):
    """Returns the output and the log-sum-exp [heads, tokens]."""
    q, k, v = (tensor.cpu().double() for tensor in (q, k, v))
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], dim=1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    if key_bias is not None:
        scores = scores + key_bias.cpu().double()

    def places(lengths):
        """Each token's sequence, and its distance from that sequence's end."""
        pairs = [(index, length - place) for index, length in enumerate(lengths) for place in range(length)]
        return torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T

    (q_sequence, q_back), (k_sequence, k_back) = places(q_lens), places(k_lens)
    visible = q_sequence[:, None] == k_sequence
    age = k_back - q_back[:, None]
    if causal or window:
        visible &= age >= 0
    if window:
        visible &= age < window
    for index, mask in enumerate(masks or ()):
        if mask is not None:
            block = (q_sequence == index)[:, None] & (k_sequence == index)
            mask = mask.cpu().double().log() if mask.dtype == torch.bool else mask.cpu().double()
            scores[:, block] += mask.expand(1, 1, q_lens[index], k_lens[index]).flatten()
    scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    return torch.einsum("hqk,khd->qhd", weights, v), scores.logsumexp(-1)
