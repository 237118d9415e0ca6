"""Measures what the same cost buys without cfgcache: fewer steps, of the same scheduler or a better one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from cfgcache.budget.entry import Entry, Score

from ..schedulers import SOLVERS, scheduler_like
from ..working_copy import Sample
from .runner import Runner


def beside_baselines(runner: Runner, entry: Entry, samples: list[Sample], is_paid_for: Callable[[], bool]) -> Entry:
    """Returns the entry with their scores, and with advice if one wins. Call it after a run of stock's length."""
    ours = entry.score
    own = runner.working.pipe.scheduler
    if not (fewer := runner.working.fewer_steps(samples[0], ours.budget)):
        note = "Fewer steps were not measured, since num_inference_steps does not set this call's steps."
        return replace(entry, notes=(*entry.notes, note))
    if not is_paid_for():
        return replace(entry, notes=(*entry.notes, "Fewer steps were not measured; more runs= would pay for that."))
    passes = max(1, round(ours.budget * len(own.timesteps)))  # Heun and PNDM have more passes than steps
    baselines: dict[str, Score] = {}  # by how to run it
    notes = list(entry.notes)
    advice = []

    def measure(method: str, count: int, scheduler: Any, how: str) -> bool:
        try:
            baselines[how] = runner.score_shorter(method, count, scheduler, samples)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a pipeline that cannot take it fails in a way of its own
            runner.working.offload()
        return how in baselines

    if not measure(f"{fewer} steps", fewer, own, f"num_inference_steps={fewer}"):
        notes.append(f"The pipeline cannot run {fewer} steps.")
    for label, name in SOLVERS.items():
        if not is_paid_for():
            notes.append("No better solver was measured; more runs= would pay for that.")
            break
        try:
            solver = None if type(own).__name__ == name else scheduler_like(own, name)
        except (ValueError, NotImplementedError):
            continue
        how = f"{name} and num_inference_steps={passes}"
        if solver and measure(f"{passes} steps of {label}", passes, solver, how):
            break
    else:
        notes.append("No better solver was measured, since the pipeline runs with neither UniPC nor DPM++.")
    how, best = max([("", ours), *baselines.items()], key=lambda baseline: baseline[1].psnr)
    if best.is_clearly_above(ours):
        advice.append(
            f"A shorter run beats this profile: {best.psnr:.1f} dB at a cost of {best.budget:.3g}, against "
            f"{ours.psnr:.1f} dB at {ours.budget:.3g}. Call the pipeline with {how}, and with no profile."
        )
    return replace(entry, scores=(*entry.scores, *baselines.values()), notes=tuple(notes), advice=tuple(advice))
