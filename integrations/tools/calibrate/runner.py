"""Every kind of call that calibrating makes, with a count of their cost."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from cfgcache.budget import Profile
from cfgcache.budget.entry import MAX_STEPS, Entry, Score
from cfgcache.budget.fitting import closeness, decibels, fit_weights, points
from cfgcache.budget.schedule import segments
from cfgcache.context import Context, Options

from ...diffusers.layers.budget.follower import Follower
from ...diffusers.layers.budget.loop import Budget
from ...diffusers.layers.layer import Layer
from ...diffusers.run import Run
from ...diffusers.spec import DenoiserSpec
from ..schedulers import lenient
from ..working_copy import Sample, WorkingCopy, peak_of
from .followers import CannotCalibrate, Fitter, Recorder, Stop, Trajectory
from .replay import Encodings, Replay

PIXELS = 2**18  # of an output, from which its PSNR is estimated


class _Context(Context):
    def overspend(self, reason: str) -> None:
        raise CannotCalibrate(reason)

    def warn(self, message: str) -> None:
        """The exact mode's fallbacks change no result."""


class _Run(Run):
    def __init__(self, *arguments: Any, follower: Follower | None, replay: Replay) -> None:
        self._replay = replay
        super().__init__(*arguments, follower=follower)  # type: ignore[misc]

    def _layers_for(self, spec: DenoiserSpec) -> list[Layer]:
        layers = super()._layers_for(spec)
        budget: list[Layer] = [layer for layer in layers if isinstance(layer, Budget)]
        exact = [] if isinstance(self._follower, Recorder) else layers[len(budget) :]  # the reference is stock itself
        return [*budget, self._replay, *exact] if spec.time else layers


class Runner:
    def __init__(self, working: WorkingCopy, samples: list[Sample], progress: tqdm) -> None:
        self.working, self.progress = working, progress
        self.rows = 0  # that the denoiser has computed
        self._encodings = {sample: Encodings(working) for sample in samples}
        self._first_outputs: dict[Sample, Tensor] = {}
        self._references: dict[Sample, tuple[Tensor, float]] = {}  # stock's output and its peak

    def first_step(self, sample: Sample) -> Trajectory:
        """Encodes the sample, and shows its loop or what is wrong with it."""
        with suppress(Stop):
            recorder = Recorder(context := self._context(), lambda: self.rows, kept=1, stop=True)
            self._draw(sample, context, recorder)
            raise CannotCalibrate("its loop takes no step that cfgcache can follow")
        self.working.offload()
        trajectory = recorder.trajectory
        if not 3 <= len(trajectory.steps) <= MAX_STEPS:
            raise CannotCalibrate(f"its loop has {len(trajectory.steps)} steps, and a profile is for 3 to {MAX_STEPS}")
        self._first_outputs[sample] = trajectory.outputs[0]
        return trajectory

    def stock(self, sample: Sample, held_out: bool) -> Trajectory:
        recorder = Recorder(context := self._context(), lambda: self.rows, 1 if held_out else MAX_STEPS, stop=False)
        output, trajectory = self._draw(sample, context, recorder), recorder.trajectory
        first = self._first_outputs.pop(sample)
        if not (trajectory.outputs[0] - first).norm() <= 0.02 * first.norm():
            raise CannotCalibrate("the same seed and arguments gave two different predictions")
        if len(trajectory.rows) < len(trajectory.steps):
            raise CannotCalibrate(f"its loop ended after {len(trajectory.rows)} of {len(trajectory.steps)} steps")
        if not output.isfinite().all():
            raise CannotCalibrate("stock's output is not finite; try a wider dtype")
        if held_out and output.min() < output.max():
            self._references[sample] = points(output, PIXELS), peak_of(output)
        return trajectory

    def can_score(self, sample: Sample) -> bool:
        """Not if stock's image is blank, as a safety checker leaves it, since every method would match that."""
        return sample in self._references

    def fit(self, entry: Entry, stock: dict[Sample, Trajectory]) -> tuple[Entry, float]:
        """The entry with weights, and how close it ends to stock's latents.

        Each segment is fitted on the latents and outputs that the earlier weights lead to. So every sample is called
        once a segment, and the denoiser runs only in that one.
        """
        outputs: dict[Sample, list[bytes]] = {sample: [] for sample in stock}
        entry = replace(entry, weights=((),) * len(next(iter(stock.values())).results))
        for _ in segments(entry.passes):
            fitters = []
            for sample, trajectory in stock.items():
                fitters.append(Fitter(context := self._context(entry), trajectory))
                with suppress(Stop):
                    self._draw(sample, context, fitters[-1], outputs[sample])
                    raise CannotCalibrate("its loop went another way when it was repeated")
            grams = list(zip(*(fitter.grams for fitter in fitters), strict=True))
            weights = tuple((*known, fit_weights(each)) for known, each in zip(entry.weights, grams, strict=True))
            entry = replace(entry, weights=weights)
        self.working.offload()
        return entry, closeness(grams[0], entry.weights[0][-1])

    def score(self, method: str, entry: Entry, samples: list[Sample]) -> Score:
        """By the very code that `enable` runs."""
        contexts = {sample: self._context(entry) for sample in samples}
        scores = [self._psnr(sample, self._draw(sample, context)) for sample, context in contexts.items()]
        return Score.of(method, max(context.report.spent for context in contexts.values()), scores)

    def score_shorter(self, method: str, steps: int, scheduler: Any, samples: list[Sample], stock_rows: float) -> Score:
        """A run of fewer steps, with this scheduler."""
        own, before, scores = self.working.pipe.scheduler, self.rows, []
        self.working.use_scheduler(scheduler if scheduler is own else lenient(scheduler))
        try:
            for sample in samples:
                output = self._draw(sample, _Context.begin("", Options(), set()), num_inference_steps=steps)
                scores.append(self._psnr(sample, output))
        finally:
            self.working.use_scheduler(own)
        return Score.of(method, (self.rows - before) / stock_rows, scores)

    def _context(self, entry: Entry | None = None) -> Context:
        return _Context.begin("", Options(profile=Profile((entry,)) if entry else None), set())

    def _draw(
        self,
        sample: Sample,
        context: Context,
        follower: Follower | None = None,
        outputs: list[bytes] | None = None,
        **changes: Any,
    ) -> Tensor:
        run = partial(_Run, follower=follower, replay=Replay(context, outputs, self._count))
        with self._encodings[sample].reused():
            return self.working.draw(sample, context, run, **changes)

    def _count(self, rows: int) -> None:
        self.rows += rows
        if self.progress.total:
            self.progress.total = max(self.progress.total, self.rows)
            self.progress.update(self.rows - self.progress.n)

    def _psnr(self, sample: Sample, output: Tensor) -> float:
        reference, peak = self._references[sample]
        error = (points(output, PIXELS) - reference).double().square().mean().item()
        return decibels(error / peak**2) if np.isfinite(error) else 0.0
