"""Finds the best passes at a cost, or the lowest cost at a quality, and measures them beside their baselines."""

import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from cfgcache.budget.entry import Entry, level_tolerance
from cfgcache.budget.profile import MAX_ENTRIES, Profile
from cfgcache.budget.schedule import FULL

from ...diffusers.batching import Arguments
from ...diffusers.layers.budget.setting import SCALES
from ..working_copy import Sample, borrowed, call_arguments, check_pipeline
from .baselines import beside_baselines
from .candidates import RECIPES, Candidates, Recipe
from .limits import MIN_SAMPLES, CalibrationWarning, check_count, check_goal
from .observers import CannotCalibrate, Trajectory
from .runner import Runner

MAX_FITTED = 8
RUNS_AT_BUDGET, RUNS_AT_PSNR = 6, 12  # the most stock runs a sample
MEASUREMENTS = 4.5  # the profile, the rule and two baselines, whose steps are rounded
DB_PER_DECADE = 60  # of cost, as a first guess
REPEATED = re.compile(f"num_inference_steps|height|width|num_frames|strength|{SCALES.pattern}")
BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, about {remaining} left"


def calibrate(
    pipe: Any, prompts: Sequence[Any], budget: float | None, psnr: float | None, seed: int, call: Arguments
) -> Profile:
    check_pipeline(pipe)
    check_goal(budget, psnr)
    calls = call_arguments(prompts, call)
    check_count(len(calls))
    samples = [Sample(arguments, Sample({}, seed).seed + index) for index, arguments in enumerate(calls)]
    with borrowed(pipe) as working:
        working.show_progress(disable=True)
        first_steps = tqdm(samples, "encoding the samples", disable=working.is_quiet or None, leave=False)
        with first_steps, tqdm(disable=True) as unseen:
            runner = Runner(working, unseen)
            groups = _grouped({sample: runner.first_step(sample) for sample in first_steps})
        searches = [Search(runner, group, budget, psnr) for group in groups]
        total = runner.rows + sum(search.expected_rows for search in searches)
        pause = 0.1 if sys.stderr.isatty() else 30  # a log keeps every redrawing
        runner.progress = tqdm(total=total, bar_format=BAR, disable=working.is_quiet, smoothing=0, mininterval=pause)
        with runner.progress:
            entries = [searches.pop(0).run(sum(later.expected_rows for later in searches)) for _ in groups]
    for advice in dict.fromkeys(line for entry in entries for line in entry.advice):
        warnings.warn(advice, CalibrationWarning, stacklevel=3)
    return Profile.merge([Profile(tuple(entries))])


def _grouped(loops: dict[Sample, Trajectory]) -> list[dict[Sample, Trajectory]]:
    """The samples that one entry can serve."""
    groups: dict[Sample, dict[Sample, Trajectory]] = {}
    for sample, loop in loops.items():
        leader = next((each for each in groups if not loops[each].setting.difference(loop.setting)), sample)
        groups.setdefault(leader, {})[sample] = loop
    for leader, group in groups.items():
        if len(group) < MIN_SAMPLES:
            other = next(each for each in groups if each is not leader)
            raise ValueError(
                f"each size, step count and scale needs {MIN_SAMPLES} samples, and that of "
                f"prompts[{list(loops).index(leader)}] has {len(group)}: "
                f"{loops[other].setting.difference(loops[leader].setting)}"
            )
    if len(groups) > MAX_ENTRIES:
        raise ValueError(f"the prompts have {len(groups)} sizes, step counts and scales; a profile holds {MAX_ENTRIES}")
    return list(groups.values())


class Search:
    """For one entry. Passes and weights are chosen on the fitted samples, and every figure comes from the others."""

    def __init__(
        self, runner: Runner, group: dict[Sample, Trajectory], budget: float | None, psnr: float | None
    ) -> None:
        self._runner, self._budget, self._target = runner, budget, psnr
        samples, count = list(group), min(len(group) // 2, MAX_FITTED)
        self._fitted = [samples[place * len(samples) // count] for place in range(count)]
        self._held_out = [sample for sample in samples if sample not in self._fitted]
        self._setting, self._length = group[samples[0]].setting, len(group[samples[0]].steps)
        self._spread = max(self._setting.distance(loop.setting) for loop in group.values())
        self._stock_rows = {sample: loop.rows[0] * self._length for sample, loop in group.items()}  # until it has run
        self._fits: dict[str, tuple[Entry, float]] = {}  # by their passes
        self._fit_cost = 1.0  # in runs at its budget; more if a first step cannot be replayed
        if budget is not None and budget * self._length + 1e-6 < 2:
            raise ValueError(f"a budget of {budget:g} pays for fewer than 2 of {self._length} steps, the fewest to run")

    @property
    def expected_rows(self) -> float:
        return self._rows(1, 1) + self._rows_to_search(float(self._budget or 1 / 3), 1 if self._budget else 4)

    def run(self, later_rows: float) -> Entry:
        self._later_rows, start = later_rows, self._runner.rows - self._rows(1, 1) / self._length
        self._runner.progress.set_description_str("running stock")
        self._stock = self._run_stock()
        self._limit = start + (RUNS_AT_BUDGET if self._budget else RUNS_AT_PSNR) * self._rows(1, 1)
        blank = [sample for sample in self._held_out if not self._runner.can_score(sample)]
        self._held_out = [sample for sample in self._held_out if sample not in blank]
        if len(self._held_out) < 2:
            raise CannotCalibrate("stock's images are blank, as a safety checker or too narrow a dtype leaves them")
        self._candidates = Candidates(list(self._stock.values()))
        entry = self._at_budget(float(self._budget)) if self._budget else self._at_psnr(float(self._target or 0))
        self._announce("calibrated", 0)
        call = self._fitted[0].arguments
        numbers = {name: x for name, x in call.items() if REPEATED.fullmatch(name) and type(x) in (int, float)}
        kind = "latents" if call.get("output_type") == "latent" else "samples"
        measured_on = f"mean of {len(self._held_out)} {kind} that the fit did not see"
        measured_on += f", without {len(blank)} that stock left blank" * bool(blank)
        return replace(
            entry,
            measured_on=measured_on,
            tolerance=max(level_tolerance(entry.score.psnr), self._spread),
            arguments=numbers,
        )

    def _run_stock(self) -> dict[Sample, Trajectory]:
        stock: dict[Sample, Trajectory] = {}
        for sample in (*self._fitted, *self._held_out):
            before = self._runner.rows
            loop = self._runner.stock(sample, held_out=sample not in self._fitted)
            self._stock_rows[sample] = self._runner.rows - before
            first, forced = next(iter(stock.values()), loop), len(loop.restarts.keys() | {0})
            if changes := loop.restarts.items() ^ first.restarts.items():
                raise CannotCalibrate("only in some samples, at step {} {}".format(*min(changes)))
            if forced > min((self._budget or 1) * self._length + 1e-6, self._length - 1):
                reason = next(iter(loop.restarts.values()))
                raise CannotCalibrate(f"{forced} of its {self._length} steps must run, since in them {reason}")
            if sample in self._fitted:
                stock[sample] = loop
        return stock

    def _at_budget(self, budget: float) -> Entry:
        self._announce("fitting", self._rows_to_search(budget, 1))
        ranked = self._rank(budget, RECIPES, self._rows(0, MEASUREMENTS * budget))
        if not ranked:
            raise CannotCalibrate(f"a budget of {budget:g} does not pay for the steps that must run")
        self._announce("measuring", self._rows(0, 4 * budget))
        return self._beside_baselines(self._scored(next(iter(ranked.values()))), budget)

    def _at_psnr(self, target: float) -> Entry:
        """Narrows the count of full steps between one that is known to miss the target and one that meets it."""
        length, recipes = self._length, RECIPES
        low, high = max(1, len(self._candidates.restarts)), length
        count, tried = max(round(length / 3), low + 1), dict[int, Entry]()
        while low < count < high:
            budget, last_rows = count / length, self._rows(0, MEASUREMENTS * high / length)
            if self._runner.rows + self._rows(self._fit_cost * budget, budget) + last_rows > self._limit:
                break
            attempts = min(high - low - 1, max(4 - len(tried), 1))
            self._announce(f"trying {count} of {length} steps", self._rows_to_search(budget, attempts, len(recipes)))
            if ranked := self._rank(budget, recipes, last_rows + self._rows(0, budget)):
                recipes, tried[count] = list(ranked)[:2], self._scored(next(iter(ranked.values())))
            low, high = (low, count) if ranked and tried[count].score.psnr >= target else (count, high)
            if ranked and len(tried) < 4:
                guess = round(count * 10 ** min((target - tried[count].score.psnr) / DB_PER_DECADE, 3))
                count = min(max(guess, low + 1), high - 1)
            else:
                count = (low + high + 1) // 2
        self._announce("measuring", self._rows(0, 3 * high / length))
        if high < length:
            return self._beside_baselines(tried[high], high / length)
        if not tried:
            raise CannotCalibrate("every step must run")
        count = max(tried, key=lambda count: tried[count].score.psnr)
        best = self._beside_baselines(tried[count], count / length)
        if best.score.psnr >= target:  # by the default rule
            return best
        exact = self._scored(Entry(self._setting, FULL * length, self._candidates.restarts))
        advice = (
            f"{target:g} dB is out of reach: the best fit gave {best.score.psnr:.1f} dB, at a cost of "
            f"{best.score.budget:.3g}. This profile runs every step. Ask for a lower psnr, or for a budget."
        )
        scores = exact.score, replace(best.score, method="the best fit"), *best.scores[1 + (not best.weights) :]
        return replace(exact, scores=scores, advice=(advice,))

    def _rank(self, budget: float, recipes: list[Recipe], reserved_rows: float) -> dict[Recipe, Entry]:
        """The different fits that these recipes give, best first."""
        fits: dict[Recipe, str] = {}
        for recipe in recipes:
            passes = self._candidates.passes(recipe, budget)
            is_paid_for = self._runner.rows + self._rows(self._fit_cost * budget, 0) + reserved_rows <= self._limit
            if passes and passes not in self._fits and (is_paid_for or not fits):
                entry, before = Entry(self._setting, passes, self._candidates.restarts), self._runner.rows
                self._fits[passes] = self._runner.fit(entry, self._stock)
                self._fit_cost = max(self._fit_cost, (self._runner.rows - before) / self._rows(budget, 0))
            if passes in self._fits and passes not in fits.values():
                fits[recipe] = passes
        ranked = sorted(fits, key=lambda recipe: -self._fits[fits[recipe]][1])
        return {recipe: self._fits[fits[recipe]][0] for recipe in ranked}

    def _scored(self, entry: Entry, method: str = "this profile") -> Entry:
        return replace(entry, scores=(self._runner.score(method, entry, self._held_out),))

    def _beside_baselines(self, entry: Entry, budget: float) -> Entry:
        """The default rule takes the place of a fit that is not clearly better."""
        if passes := self._candidates.passes(None, budget):
            rule = self._scored(Entry(self._setting, passes, self._candidates.restarts), "the default rule")
            misses_target = rule.score.psnr < min(self._target or 0, entry.score.psnr)
            if not (entry.score.is_clearly_above(rule.score) or misses_target):
                scores = replace(rule.score, method="this profile"), replace(entry.score, method="the best fit")
                note = "No fit clearly beat the default rule at this cost, so this profile runs the rule."
                entry = replace(rule, scores=scores, notes=(note,))
            entry = replace(entry, scores=(*entry.scores, rule.score))
        return beside_baselines(self._runner, entry, self._held_out)

    def _rows(self, fitted: float, held_out: float) -> float:
        """Of so many stock runs for each fitted sample, and for each held-out one."""
        rows = self._stock_rows
        return fitted * sum(rows[each] for each in self._fitted) + held_out * sum(rows[each] for each in self._held_out)

    def _rows_to_search(self, budget: float, attempts: int, recipes: int = len(RECIPES)) -> float:
        return self._rows(budget * (recipes + 2 * (attempts - 1)), budget * (attempts + 3))

    def _announce(self, stage: str, rows_left: float) -> None:
        progress = self._runner.progress
        progress.total = self._runner.rows + rows_left + self._later_rows
        progress.set_description_str(stage)
