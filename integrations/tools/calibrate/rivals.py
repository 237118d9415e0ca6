"""What the same cost buys with no cfgcache: fewer steps, with the pipeline's own scheduler or a better solver."""

from typing import Any

import torch

from cfgcache.budget.entry import Score

from ..schedulers import scheduler_like
from ..working_copy import Sample
from .runner import Runner

SOLVERS = {"UniPC": "UniPCMultistepScheduler", "DPM++": "DPMSolverMultistepScheduler"}


def score_rivals(runner: Runner, ours: Score, samples: list[Sample], stock_rows: int) -> tuple[list[Score], list[str]]:
    """Their scores, and what to tell the user."""
    steps, own = runner.working.steps(samples[0]), runner.working.pipe.scheduler
    if steps is None:
        return [], ["Fewer steps were not measured, since num_inference_steps does not set this call's steps."]
    fewer = max(1, round(ours.budget * steps))
    rivals: dict[str, Score] = {}  # by how to run it

    def measure(method: str, count: int, scheduler: Any, how: str) -> bool:
        try:
            rivals[how] = runner.score_shorter(method, count, scheduler, samples, stock_rows)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a pipeline that cannot take it fails in a way of its own
            runner.working.offload()
        return how in rivals

    measure(f"{fewer} steps", fewer, own, f"num_inference_steps={fewer}")
    count = fewer * getattr(own, "order", 1)  # Heun has two passes a step
    for label, name in SOLVERS.items():
        try:
            solver = None if type(own).__name__ == name else scheduler_like(own, name)
        except (ValueError, NotImplementedError):
            continue
        if solver and measure(f"{count} steps of {label}", count, solver, f"{name} and num_inference_steps={count}"):
            break
    how = max(rivals, key=lambda how: rivals[how].psnr, default=None)
    if how is None or rivals[how].psnr <= ours.psnr:
        return list(rivals.values()), []
    advice = (
        f"A shorter run beats this profile: {rivals[how].psnr:.1f} dB at a cost of {rivals[how].budget:.3g}, against "
        f"{ours.psnr:.1f} dB at {ours.budget:.3g}. Call the pipeline with {how}, and with no profile."
    )
    return list(rivals.values()), [advice]
