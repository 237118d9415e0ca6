"""The training loop that every model here shares."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

MOMENTUM, DECAY = 0.9, 0.01
REPORT_EVERY = 200  # steps


def orthogonalised(matrix: Tensor) -> Tensor:
    """By Muon's Newton-Schulz iteration. torch's own works in bfloat16, which most CPUs do very slowly."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


def fit(
    model: nn.Module, loss_of_batch: Callable[[], Tensor], rate: float, seconds: float, checkpoint: Path | None = None
) -> None:
    """Muon on the matrices and AdamW on the rest, for a fixed time, with a warm-up and a linear decay.

    It resumes from the `checkpoint`, if that exists.
    """
    device = next(model.parameters()).device
    matrices = [weight for weight in model.parameters() if weight.ndim > 1 and min(weight.flatten(1).shape) >= 32]
    others = [weight for weight in model.parameters() if all(weight is not matrix for matrix in matrices)]
    adam, momenta = torch.optim.AdamW(others, rate, (0.9, 0.97), fused=True), list(map(torch.zeros_like, matrices))
    step, spent, losses = 0, 0.0, []
    if checkpoint and checkpoint.exists():
        weights, moments, momenta, step, spent = torch.load(checkpoint)
        model.load_state_dict(weights)
        adam.load_state_dict(moments)
        torch.manual_seed(step)
    start = time.monotonic() - spent
    while (spent := time.monotonic() - start) < seconds:
        step += 1
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = loss_of_batch()
        model.zero_grad()
        loss.backward()
        losses.append(loss.detach())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.param_groups[0]["lr"] = size = rate * min(step / 50, 1) * min(1.5 * (1 - spent / seconds), 1)
        adam.step()
        for weight, momentum in zip(matrices, momenta, strict=True):
            if weight.grad is not None:
                update = orthogonalised(
                    weight.grad.lerp(momentum.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM).flatten(1)
                )
                scale = 0.2 * max(update.shape) ** 0.5  # to the size of AdamW's update
                weight.data.mul_(1 - size * DECAY).sub_(update.reshape(weight.shape), alpha=size * scale)
        if step % REPORT_EVERY == 0:
            print(f"step {step}, {spent:.0f} s: loss {torch.stack(losses[-REPORT_EVERY:]).mean():.4f}", flush=True)
            if checkpoint:
                torch.save(
                    (model.state_dict(), adam.state_dict(), momenta, step, spent), checkpoint.with_suffix(".new")
                )
                checkpoint.with_suffix(".new").replace(checkpoint)
    print(f"{step} steps in {seconds:.0f} s")
