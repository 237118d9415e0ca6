"""Times stock, cfgcache and each target, budget or profile, on every sample."""

import math
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from cfgcache.audits import AuditStore
from cfgcache.budget import Profile
from cfgcache.budget.schedule import FULL, computed_count
from cfgcache.options import Options
from cfgcache.plugin import check_profile

from ...diffusers.passes.batching import Arguments
from ...diffusers.passes.comparisons import same
from ...diffusers.scope.signature import SOUND, stream_names
from ..outputs import Outputs
from ..wording import as_keywords, strength_notes
from ..working_copy import Sample, WorkingCopy, borrowed, call_arguments, check_pipeline
from .comparison import Comparison, Row, Take
from .perceptual import MODEL, Perceptual, distances, frames_of

ENOUGH_AUDITS = 8  # images
AUDIT_SEED_OFFSET = 1_000_003  # so that a target is not scored on the images that chose its steps


def compare(
    pipe: Any,
    prompts: Any,
    psnr: Any,
    budget: Any,
    profile: Any,
    seed: Any,
    rounds: int,
    perceptual: Any,
    settings: Arguments,
    call: Arguments,
) -> Comparison:
    check_pipeline(pipe)
    if isinstance(rounds, bool) or not isinstance(rounds, int) or rounds < 1:
        raise ValueError(f"rounds must be a whole number above 0, got {rounds!r}")
    exact = Options(**settings)
    lossy = {f"psnr {each.psnr:g}": each for each in (exact.changed(psnr=target) for target in _given(psnr))}
    lossy |= {f"budget {each.budget:g}": each for each in (exact.changed(budget=share) for share in _given(budget))}
    paths: dict[str, str | None] = {}  # of the profiles
    for source in _given(profile):
        check_profile(pipe, options := exact.changed(profile=source))
        assert options.profile
        name = options.profile.name if isinstance(source, (str, os.PathLike)) else "profile"
        name = f"{name} ({len(lossy) + 1})" if name in lossy else name
        lossy[name] = options
        paths[name] = os.fspath(source) if isinstance(source, (str, os.PathLike)) else None
    calls = call_arguments(_listed(prompts), call)
    notes = []
    if fitted := next((each.profile for each in lossy.values() if each.profile), None):
        defaults = [_fitted_arguments(fitted, arguments) for arguments in calls]
        calls = [given | arguments for given, arguments in zip(defaults, calls, strict=True)]
        if defaults and defaults[0]:
            notes.append(f"As the profile was calibrated: {as_keywords(defaults[0])}.")
    samples = [Sample(arguments, each) for arguments in calls for each in _listed(seed)]
    if not samples:
        raise ValueError("compare needs a prompt and a seed; for a pipeline that takes no prompt, give {}")

    if not isinstance(perceptual, (bool, str)):
        raise TypeError(f"perceptual must be True, False or the name of a DINOv2 model, got {perceptual!r}")
    if perceptual == "":
        raise ValueError("perceptual must not be an empty string; give True, or the name of a DINOv2 model")
    if perceptual and any(x.get("output_type") == "latent" or stream_names(pipe, x)[0] == SOUND for x in calls):
        raise ValueError("a perceptual distance is for images and videos, not for latents or sound")
    judge = Perceptual(MODEL if perceptual is True else perceptual) if perceptual else None

    first = f"kv_bits {exact.kv_bits}" if exact.kv_bits else "exact mode"
    rows = [Row(Take(name, options, paths.get(name))) for name, options in {first: exact, **lossy}.items()]
    comparison = Comparison(Take("stock"), rows, notes)
    # The first sample speaks for all, if they differ only in their prompts.
    is_uniform = all(same(calls[0] | {"prompt": None}, each | {"prompt": None}) for each in calls)
    store = AuditStore()
    with borrowed(pipe, samples) as working:
        for row in rows:
            _audit(working, row.ours, samples, store)
        for index, sample in enumerate(samples):
            place = f", sample {index + 1}/{len(samples)}" if len(samples) > 1 else ""
            _try(working, store, comparison, sample, rounds, place, judge, may_merge=is_uniform and not index)
            if not index and "strength" in (given := working.with_defaults(sample)):
                notes += strength_notes(given, working.pipe.scheduler, working.timesteps)
    return comparison


def _listed(value: Any) -> list[Any]:
    if isinstance(value, (Sequence, np.ndarray)) and not isinstance(value, (str, bytes)):
        return list(value)
    return [] if value is None else [value]


def _given(value: Any) -> list[Any]:
    """Returns the settings to try. None asks for the exact mode, which always has a row."""
    return [each for each in _listed(value) if each is not None]


def _fitted_arguments(profile: Profile, given: Arguments) -> Arguments:
    """Returns the step count, size and scales that the call leaves open, from the entry nearest to it."""
    entry = min(profile.entries, key=lambda each: sum(given.get(k, v) != v for k, v in each.arguments.items()))
    fitted = entry.fitted_for.call
    arguments = dict[str, Any](entry.arguments)
    needs_negative = "true_cfg_scale" in fitted and fitted.get("the number of branches") != 1
    if needs_negative and not any(name.startswith("negative_prompt") for name in given):
        arguments["negative_prompt"] = " "  # a profile holds no prompt
    return {name: value for name, value in arguments.items() if name not in given}


def _runs_the_same(done: Take, other: Take) -> bool:
    """Returns whether another budget would compute the steps that this one has."""
    assert done.options and other.options
    report = done.reports[-1]
    budget = other.options.budget
    if any(each.profile or each.psnr for each in (done.options, other.options)) or not report.steps or report.restarts:
        return False
    if done.options.predict == "all":
        return all(loop.count(FULL) == computed_count(budget * len(loop), len(loop)) for loop in report.steps.split())
    return max(report.budget, budget) <= report.spent + 1e-6 and report.budget < report.spent


def _audit(working: WorkingCopy, take: Take, samples: list[Sample], store: AuditStore) -> None:
    """A target is timed as its later calls will run, so it gets its audits first."""
    for sample in samples if take.options and take.options.psnr else ():
        context = take.begin(working.pipe, store, must_audit=True)
        assert context
        context.warned = None
        working.show_progress(desc=f"{take.name:<12} audit", disable=None)
        working.draw(Sample(sample.arguments, (sample.seed + AUDIT_SEED_OFFSET) % 2**63), context)
        measured = len(context.report.measured_psnr)
        if not measured or context.report.audits + measured >= ENOUGH_AUDITS:
            return


def _try(
    working: WorkingCopy,
    store: AuditStore,
    comparison: Comparison,
    sample: Sample,
    rounds: int,
    place: str,
    judge: Perceptual | None,
    may_merge: bool,
) -> None:
    outputs: dict[Take, Outputs] = {}
    seconds: dict[Take, float] = {}
    steps: dict[Take, int] = {}  # of the shorter runs
    as_stock: list[Take] = []  # the baselines of rows that saved no step, which need no run of their own

    def run(takes: list[Take], index: int) -> None:
        for take in takes:
            working.show_progress(desc=f"{take.name:<12} {index + 1}/{rounds}{place}", disable=None)  # not in a log
            context = take.begin(working.pipe, store, must_audit=False)
            start = time.perf_counter()
            outputs[take] = working.draw(sample, context, steps.get(take))
            taken = time.perf_counter() - start  # the images are on the host, so the device has finished
            seconds[take] = min(seconds.get(take, math.inf), taken)
            if not all(output.values.isfinite().all() for output in outputs[take].values()):
                raise ValueError(f"the {take.name} result holds NaN; try a wider dtype")
            if context and not index:
                take.reports.append(context.report)
            if context:
                take.reports[-1].seconds = seconds[take]

    # cfgcache goes first, so that with one round the warm-up counts against it and not for it.
    for row in comparison.rows[1:]:
        twin = next((take for take in outputs if may_merge and _runs_the_same(take, row.ours)), None)
        if twin:
            comparison.rows.remove(row)
            comparison.notes.append(f"{row.ours.name.capitalize()} is left out: it runs the same steps as {twin.name}.")
        else:
            run([row.ours], 0)
    run([comparison.rows[0].ours, comparison.stock], 0)
    for row in comparison.rows[1:]:
        if count := working.fewer_steps(sample, row.ours.reports[-1].spent):
            row.fewer = row.fewer or Take(f"{count} steps")
            row.fewer.name = row.fewer.name if row.fewer.name == f"{count} steps" else "fewer steps"
            row.fewer_steps = count
            if count < (working.steps(sample) or 0):
                row.is_shorter = True
                steps[row.fewer] = count
            else:
                as_stock.append(row.fewer)
    run(list(steps), 0)
    for index in range(1, rounds):
        run(list(outputs)[:: -1 if index % 2 else 1], index)

    stock = outputs[comparison.stock]
    for take in as_stock:
        outputs[take] = stock
        seconds[take] = seconds[comparison.stock]
    for take, output in outputs.items():
        take.add(seconds[take], output, stock)
    if judge:
        reference = judge.features(frames_of(stock))
        for take, output in outputs.items():
            features = reference if output is stock else judge.features(frames_of(output))
            take.distances.append(distances(features, reference).mean().item())
    for row in comparison.rows:
        if row.ours.errors[-1] >= max(row.ours.errors):  # only its worst sample's images are kept
            prompt = sample.arguments.get("prompt")
            row.prompt = prompt if isinstance(prompt, str) else None
            row.seed = sample.seed
            row.worst = len(row.ours.errors) - 1
            takes = comparison.stock, row.ours, row.fewer
            row.outputs = {take: outputs[take] for take in takes if take in outputs and take}
