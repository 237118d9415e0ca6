"""Finds the best passes at a cost, or the lowest cost at a quality, and measures them beside their baselines."""

import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from cfgcache.budget.calibrated import unfitted_entry
from cfgcache.budget.entry import RULE, Entry, Score, level_tolerance
from cfgcache.budget.profile import Profile
from cfgcache.budget.psnr import MAX_PSNR
from cfgcache.budget.schedule import FULL

from ...diffusers.layers.budget.setting import SCALES
from ...diffusers.passes.batching import Arguments
from ..flags import LENGTHS
from ..working_copy import Sample, borrowed, call_arguments, check_pipeline
from .baselines import beside_baselines
from .candidates import RECIPES, Candidates, Recipe
from .groups import Group, grouped
from .limits import CalibrationWarning, check_count, check_goal, checked_runs
from .observers import CannotCalibrate, Trajectory
from .runner import Runner
from .split import MIN_SCORED, Split

DB_PER_DECADE = 60  # of cost, as a first guess
REPEATED = re.compile(f"num_inference_steps|height|width|num_frames|strength|{'|'.join(LENGTHS)}|{SCALES.pattern}")
BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, at most about {remaining} left"


def calibrate(
    pipe: Any, prompts: Sequence[Any], budget: float | None, psnr: float | None, runs: Any, seed: int, call: Arguments
) -> Profile:
    check_pipeline(pipe)
    check_goal(budget, psnr)
    runs = checked_runs(runs, budget)
    calls = call_arguments(prompts, call)
    check_count(len(calls))
    samples = [Sample(arguments, Sample({}, seed).seed + index) for index, arguments in enumerate(calls)]
    with borrowed(pipe, samples) as working:
        working.show_progress(disable=True)
        with tqdm(disable=True) as unseen:
            runner = Runner(working, unseen)
            searches = [Search(runner, group, budget, psnr, runs) for group in grouped(samples, runner.first_step)]
        total = runner.rows + sum(search.allowance for search in searches)
        pause = 0.1 if sys.stderr.isatty() else 30  # a log keeps every redrawing
        runner.progress = tqdm(total=total, bar_format=BAR, disable=working.is_quiet, smoothing=0, mininterval=pause)
        with runner.progress:
            entries = [searches.pop(0).run() for _ in range(len(searches))]  # each holds its trajectories
            runner.progress.total = runner.rows
            runner.progress.set_description_str("calibrated")
    for advice in dict.fromkeys(line for entry in entries for line in entry.advice):
        warnings.warn(advice, CalibrationWarning, stacklevel=3)
    return Profile.merge([Profile(tuple(entries))])


class Search:
    """Finds one entry. Costs are in the rows that the denoiser computes."""

    def __init__(self, runner: Runner, group: Group, budget: float | None, psnr: float | None, runs: float) -> None:
        self._runner = runner
        self._budget = budget
        self._target = psnr
        first = group.first_steps[0]
        self._setting = first.setting
        self._length = len(first.loop.steps)
        self._spread = max(self._setting.distance(each.setting) for each in group.first_steps)
        self._runs = runs - len(group.first_steps) / self._length
        self._split = Split.of(group.samples, self._runs, budget and float(budget))
        self.allowance = self._runs * first.rows[0] * self._length  # until stock has run
        self._fits: dict[str, tuple[Entry, float]] = {}  # by their passes
        self._fit_cost = 1.0  # in runs at its budget; more if a first step cannot be replayed
        if budget is not None and budget * self._length + 1e-6 < 2:
            raise ValueError(f"a budget of {budget:g} pays for fewer than 2 of {self._length} steps, the fewest to run")

    def run(self) -> Entry:
        self._announce("running stock")
        start = self._runner.rows
        split = self._split
        self._stock = self._run_fitted()
        self._choosing = [sample for sample in split.choosing if self._run_scored(sample)]
        self._scored = [sample for sample in split.scored if self._run_scored(sample)]
        tried = len(split.scored)
        for sample in split.spare[: len(split.scored)]:  # they stand in for blank ones
            if len(self._scored) < MIN_SCORED:
                tried += 1
                if self._run_scored(sample):
                    self._scored.append(sample)
            elif split.choosing and not self._choosing and self._run_scored(sample):
                self._choosing.append(sample)
        if len(self._scored) < MIN_SCORED or (self._target and not self._choosing):
            raise CannotCalibrate("stock's images are blank, as a safety checker or too narrow a dtype leaves them")
        self._limit = start + self._runs * self._runner.stock_rows(split.fitted) / len(split.fitted)
        self._candidates = Candidates(list(self._stock.values()))
        entry = self._at_budget(float(self._budget)) if self._budget else self._at_psnr(float(self._target or 0))
        call = split.fitted[0].arguments
        numbers = {name: x for name, x in call.items() if REPEATED.fullmatch(name) and type(x) in (int, float)}
        kind = "latents" if call.get("output_type") == "latent" else "samples"
        measured_on = f"mean of {len(self._scored)} {kind} that the fit did not see"
        if blank := tried - len(self._scored):
            measured_on += f", without {blank} that stock left blank"
        if split.spare:
            measured_on += "; more runs= would score more"
        tolerance = max(level_tolerance(entry.score.psnr), self._spread)
        digest = self._first.weights_digest
        return replace(entry, measured_on=measured_on, tolerance=tolerance, arguments=numbers, weights_digest=digest)

    def _run_fitted(self) -> dict[Sample, Trajectory]:
        stock: dict[Sample, Trajectory] = {}
        for sample in self._split.fitted:
            stock[sample] = loop = self._runner.stock(sample, held_out=False)
            self._first = next(iter(stock.values()))
            self._check(loop)
        return stock

    def _run_scored(self, sample: Sample) -> bool:
        self._check(self._runner.stock(sample, held_out=True))
        return self._runner.can_score(sample)

    def _check(self, loop: Trajectory) -> None:
        if difference := self._setting.difference(loop.setting):
            raise CannotCalibrate(f"with another prompt, {difference}")
        if changes := loop.restarts.items() ^ self._first.restarts.items():
            raise CannotCalibrate("only in some samples, at step {} {}".format(*min(changes)))
        if (forced := len(loop.restarts.keys() | {0})) > min(
            (self._budget or 1) * self._length + 1e-6, self._length - 1
        ):
            reason = next(iter(loop.restarts.values()))
            raise CannotCalibrate(f"{forced} of its {self._length} steps must run, since in them {reason}")
        self._spread = max(self._spread, self._setting.distance(loop.setting))

    def _at_budget(self, budget: float) -> Entry:
        self._announce("fitting")
        ranked = self._rank(budget, RECIPES, self._rows_to_measure(budget))
        if not ranked:
            raise CannotCalibrate(f"a budget of {budget:g} does not pay for the steps that must run")
        return self._measured(next(iter(ranked.values())), budget)

    def _at_psnr(self, target: float) -> Entry:
        """Narrows the count of full steps between one that is known to miss the target and one that meets it."""
        length = self._length
        recipes = RECIPES[:3]
        low, high = max(1, len(self._candidates.restarts)), length
        count = max(round(length / 3), low + 1)
        tried: dict[int, Entry] = {}
        while low < count < high:
            budget = count / length
            reserved = budget * self._runner.stock_rows(self._choosing)
            reserved += self._rows_to_measure(max(count, high if high < length else max(tried, default=0)) / length)
            if tried and not self._pays_for(self._rows_to_fit(budget) + reserved):
                break
            self._announce(f"trying {count} of {length} steps")
            if ranked := self._rank(budget, recipes, reserved + 2 * self._rows_to_fit(budget)):
                recipes = list(ranked)[:2]
                tried[count] = self._score(next(iter(ranked.values())), self._choosing)
            shortfall = target - tried[count].score.reached if ranked else 1
            low, high = (low, count) if shortfall <= 0 else (count, high)
            if ranked and len(tried) < 4:
                count = min(max(round(count * 10 ** min(shortfall / DB_PER_DECADE, 3)), low + 1), high - 1)
            else:
                count = (low + high + 1) // 2
        if not tried:
            raise CannotCalibrate("every step must run")
        count = high if high < length else max(tried, key=lambda count: tried[count].score.psnr)
        best = self._measured(tried[count], count / length)
        # A few samples are a noisy judge, so they overrule the ones that chose the cost only by a clear miss.
        is_borne_out = best.score.reached + 2 * best.score.uncertainty >= target
        if (high < length and is_borne_out) or best.score.reached >= target:
            return replace(best, target=target)
        if high < length:
            missed = (
                f"On samples that the search did not see, this profile was good for {best.score.reached:.1f} dB and "
                f"not {target:g}. Give it more runs and prompts, or ask for a higher psnr."
            )
            return replace(best, advice=(*best.advice, missed))
        advice = (
            f"{target:g} dB is out of reach: the best fit was good for {best.score.reached:.1f} dB, at a cost of "
            f"{best.score.budget:.3g}. This profile runs every step. Ask for a lower psnr, or for a budget."
        )
        exact = Score.of("this profile", 1.0, [dict.fromkeys(dict(best.score.outputs), MAX_PSNR)] * len(self._scored))
        scores = exact, replace(best.score, method="the best fit"), *best.scores[1 + (not best.weights) :]
        return replace(best, passes=FULL * length, weights=(), scores=scores, notes=(), advice=(advice,))

    def _rank(self, budget: float, recipes: list[Recipe], reserved_rows: float) -> dict[Recipe, Entry]:
        """Returns the different fits that these recipes give, best first."""
        fits: dict[Recipe, str] = {}
        for recipe in recipes:
            passes = self._candidates.passes(recipe, budget)
            is_paid_for = self._pays_for(self._rows_to_fit(budget) + reserved_rows)
            if passes and passes not in self._fits and (is_paid_for or not fits):
                before = self._runner.rows
                self._fits[passes] = self._runner.fit(self._unfitted(passes), self._stock)
                self._fit_cost *= max(1, (self._runner.rows - before) / self._rows_to_fit(budget))
            if passes in self._fits and passes not in fits.values():
                fits[recipe] = passes
        ranked = sorted(fits, key=lambda recipe: -self._fits[fits[recipe]][1])
        return {recipe: self._fits[fits[recipe]][0] for recipe in ranked}

    def _unfitted(self, passes: str) -> Entry:
        return unfitted_entry(self._first.loop, self._setting, passes, self._candidates.restarts)

    def _score(self, entry: Entry, samples: list[Sample], method: str = "this profile") -> Entry:
        return self._runner.score(method, replace(entry, misses=()), samples)

    def _measured(self, entry: Entry, budget: float) -> Entry:
        """Scores it beside its baselines. A few samples are noisy, so only a clear loss hands over to the rule."""
        self._announce("measuring")
        entry = self._score(entry, self._scored)
        if passes := self._candidates.passes(None, budget):
            rule = self._score(self._unfitted(passes), self._scored, RULE)
            if rule.score.is_clearly_above(entry.score, standard_errors=1):  # a choice takes less than a ranking
                scores = replace(rule.score, method="this profile"), replace(entry.score, method="the best fit")
                note = "No fit was shown to beat the default rule at this cost, so this profile runs the rule."
                entry = replace(rule, scores=scores, notes=(note,))
            entry = replace(entry, scores=(*entry.scores, rule.score))
        rows = entry.score.budget * self._runner.stock_rows(self._scored)
        return beside_baselines(self._runner, entry, self._scored, lambda: self._pays_for(rows))

    def _pays_for(self, rows: float) -> bool:
        return self._runner.rows + rows <= self._limit + 1e-6

    def _rows_to_fit(self, budget: float) -> float:
        return self._fit_cost * budget * self._runner.stock_rows(self._split.fitted)

    def _rows_to_measure(self, budget: float) -> float:
        """Counts the fit, the rule and fewer steps. Another solver is measured if enough is left."""
        return 3 * budget * self._runner.stock_rows(self._scored)

    def _announce(self, stage: str) -> None:
        self._runner.progress.set_description_str(stage)
