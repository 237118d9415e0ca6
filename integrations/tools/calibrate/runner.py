"""Makes every kind of call that calibrating needs, and counts their cost."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from cfgcache.budget.calibrated import Calibrated
from cfgcache.budget.entry import MAX_STEPS, Entry, Misses, Score
from cfgcache.budget.fitting import closeness, fit_weights, points
from cfgcache.budget.psnr import decibels
from cfgcache.budget.solver import term_counts
from cfgcache.cache.prompts import PromptCache
from cfgcache.context import Context
from cfgcache.options import Options

from ...diffusers.layers.budget.planner import ChoosePolicy
from ..outputs import Outputs
from ..schedulers import lenient
from ..working_copy import Sample, WorkingCopy
from .observers import CannotCalibrate, Fitter, Meter, Recorder, Stop, Trajectory

PIXELS = 2**18  # of an output, from which its PSNR is estimated
ENCODING_BYTES = 2 * 10**9  # 8 fitted prompts of Flux2's, which are the largest


class Runner:
    def __init__(self, working: WorkingCopy, progress: tqdm) -> None:
        self.working = working
        self.progress = progress
        self.rows = 0  # that the denoiser has computed
        self._options = Options(prompt_cache=PromptCache(ENCODING_BYTES, is_for_fixed_models=True))
        self._first_outputs: dict[Sample, Tensor] = {}
        self._references: dict[Sample, dict[str, tuple[Tensor, float]]] = {}  # stock's outputs, with their peaks
        self._stock_rows: dict[Sample, int] = {}

    def first_step(self, sample: Sample) -> Trajectory:
        """Shows the sample's loop, or what is wrong with it."""
        with suppress(Stop):
            recorder = Recorder(self._count, kept=1, stop=True, pipe=self.working.pipe)
            self._draw(sample, recorder, recorder.policy)
            raise CannotCalibrate("its loop takes no step that cfgcache can follow")
        self.working.offload()
        trajectory = recorder.trajectory
        if not 3 <= (length := len(trajectory.loop.steps)) <= MAX_STEPS:
            raise CannotCalibrate(f"its loop has {length} steps, and a profile is for 3 to {MAX_STEPS}")
        self._first_outputs[sample] = trajectory.outputs[0]
        return trajectory

    def stock(self, sample: Sample, held_out: bool) -> Trajectory:
        recorder = Recorder(self._count, 1 if held_out else MAX_STEPS, stop=False, pipe=self.working.pipe)
        outputs = self._draw(sample, recorder, recorder.policy)
        trajectory = recorder.trajectory
        self._stock_rows[sample] = recorder.rows
        first = self._first_outputs.pop(sample, trajectory.outputs[0])
        if not (trajectory.outputs[0] - first).norm() <= 0.02 * first.norm():
            raise CannotCalibrate("the same seed and arguments gave two different predictions")
        if len(trajectory.rows) < (length := len(trajectory.loop.steps)):
            raise CannotCalibrate(f"its loop ended after {len(trajectory.rows)} of {length} steps")
        if not all(output.values.isfinite().all() for output in outputs.values()):
            raise CannotCalibrate("stock's output is not finite; try a wider dtype")
        if held_out and not all(output.is_blank for output in outputs.values()):
            self._references[sample] = {name: (points(x.values, PIXELS), x.peak) for name, x in outputs.items()}
        return trajectory

    def stock_rows(self, samples: list[Sample]) -> int:
        return sum(self._stock_rows[sample] for sample in samples)

    def can_score(self, sample: Sample) -> bool:
        """A blank image, as a safety checker leaves it, cannot be scored, since every method would match it."""
        return sample in self._references

    def fit(self, entry: Entry, stock: dict[Sample, Trajectory]) -> tuple[Entry, float]:
        """Returns the entry with weights, and how close its worst stream ends to stock's latents.

        Each segment is fitted on the latents and outputs that the earlier weights lead to. So every sample is called
        once a segment, and the denoiser runs only in that one.
        """
        outputs: dict[Sample, list[bytes]] = {sample: [] for sample in stock}
        unfitted = [(0.0,) * count for count in term_counts(entry.passes, entry.fitted_for.noisy)]
        weights = [list(unfitted) for _ in next(iter(stock.values())).results]  # by stream
        for segment in range(len(unfitted)):
            entry = replace(entry, weights=tuple(map(tuple, weights)))
            fitters = [Fitter(self._count, entry, segment, stock[sample], outputs[sample]) for sample in stock]
            for sample, fitter in zip(stock, fitters, strict=True):
                with suppress(Stop):
                    self._follow(entry, sample, fitter)
                    raise CannotCalibrate("its loop went another way when it was repeated")
            grams = list(zip(*(fitter.grams for fitter in fitters), strict=True))
            for known, each in zip(weights, grams, strict=True):
                known[segment] = fit_weights(each)
        self.working.offload()
        return replace(entry, weights=tuple(map(tuple, weights))), min(map(closeness, grams, (w[-1] for w in weights)))

    def score(self, method: str, entry: Entry, samples: list[Sample]) -> Entry:
        """Returns the entry with its score and its misses, from the very policy that `enable` runs."""
        score, meters = self._score(method, samples, partial(self._follow, entry))
        streams = zip(*(meter.readings for meter in meters), strict=True)
        roughness = (np.concatenate([reading.roughness for reading in stream]).mean(0) for stream in streams)
        return replace(entry, scores=(score,), misses=tuple(Misses(tuple(x.round(2).tolist())) for x in roughness))

    def score_shorter(self, method: str, steps: int, scheduler: Any, samples: list[Sample]) -> Score:
        """Scores a run of fewer steps, with this scheduler."""
        own = self.working.pipe.scheduler
        self.working.use_scheduler(scheduler if scheduler is own else lenient(scheduler))
        try:
            return self._score(method, samples, partial(self._draw, policy=None, steps=steps))[0]
        finally:
            self.working.use_scheduler(own)

    def _score(
        self, method: str, samples: list[Sample], draw: Callable[[Sample, Meter], Outputs]
    ) -> tuple[Score, list[Meter]]:
        meters = {sample: Meter(self._count) for sample in samples}
        scores = [self._psnr(sample, draw(sample, meter)) for sample, meter in meters.items()]
        score = Score.of(method, max(meter.rows / self._stock_rows[sample] for sample, meter in meters.items()), scores)
        return score, list(meters.values())

    def _follow(self, entry: Entry, sample: Sample, observer: Meter) -> Outputs:
        return self._draw(sample, observer, lambda loop, _: Calibrated(loop, entry))

    def _draw(self, sample: Sample, observer: Meter, policy: ChoosePolicy | None, steps: int | None = None) -> Outputs:
        # The exact mode's fallbacks change no result, so none warns.
        return self.working.draw(
            sample, Context.begin("", self._options, None), steps, policy=policy, observer=observer
        )

    def _count(self, rows: int) -> None:
        self.rows += rows
        if self.progress.total:
            self.progress.total = max(self.progress.total, self.rows)
            self.progress.update(self.rows - self.progress.n)

    def _psnr(self, sample: Sample, outputs: Outputs) -> dict[str, float]:
        found = {}
        for name, (reference, peak) in self._references[sample].items():
            error = (points(outputs[name].values, PIXELS) - reference).double().square().mean().item()
            found[name] = decibels(error / peak**2) if np.isfinite(error) else 0.0
        return found
