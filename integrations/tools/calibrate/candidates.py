"""The passes that are worth trying at a cost, from stock's trajectories."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from cfgcache.budget import real_steps
from cfgcache.budget.fitting import EMPHASES, Emphasis, Placer, gram, thin_guidance
from cfgcache.budget.schedule import CONDITIONAL, FULL, as_passes, segments

from .followers import Trajectory


class Recipe(NamedTuple):
    emphasis: Emphasis | None  # None places the steps as the default rule does
    thinned: float = 0.0  # steps that run only the conditional branch, for each full step that the cost allows


RECIPES = [Recipe(EMPHASES[0]), Recipe(None), *map(Recipe, EMPHASES[1:])]
THINNED = (0.3, 0.7, 1.2)  # each is tried only if the last one won


class Candidates:
    def __init__(self, trajectories: list[Trajectory]) -> None:
        self._stock = stock = trajectories[0]
        self.length, self.restarts = len(stock.steps), tuple(sorted(stock.restarts.keys() - {0}))
        self._levels, self._branches = stock.setting.levels, stock.setting.call["the number of branches"]
        products = sum(gram([*each.latents, *each.outputs, *each.results[0]]) for each in trajectories)
        self._placer = Placer(np.asarray(products), self._levels, stock.setting.noisy, self.restarts)
        self._guided = set.intersection(*(set(each.gaps) for each in trajectories))
        self._gaps = np.asarray(sum(map(self._gap_products, trajectories))) if self._guided else None

    @property
    def is_guided(self) -> bool:
        return self._gaps is not None

    def passes(self, recipe: Recipe, budget: float) -> str | None:
        """As many as the budget pays for, if it pays for those that must run."""
        count = math.floor(budget * self.length + 1e-6)
        thinned = math.ceil(recipe.thinned * count)

        def place(real: int) -> str:
            passes = self._placer.place(real, recipe.emphasis) if recipe.emphasis else self._as_rule(real)
            return self._thin(passes, thinned) if thinned else passes

        most = count + thinned - math.ceil(thinned / max(self._branches, 1))
        return self._within(budget, min(most, self.length), place)

    def cost(self, passes: str) -> float:
        rows = self._stock.rows
        # Rows that are to run alone are first checked against their batch, at the start and after a restart.
        alone = passes.count(CONDITIONAL) + (CONDITIONAL in passes) * (1 + len(self.restarts))
        full = sum(count for count, kind in zip(rows, passes, strict=True) if kind == FULL)
        return (full + alone * rows[0] / max(self._branches, 1)) / sum(rows)

    def _within(self, budget: float, most: int, place: Callable[[int], str]) -> str | None:
        placed = map(place, range(most, max(1, len(self.restarts)), -1))
        return next((passes for passes in placed if self.cost(passes) <= budget + 1e-6), None)

    def _as_rule(self, count: int) -> str:
        """After a restart it needs two real steps."""
        again = {step + later for step in self.restarts for later in (0, 1)}
        return as_passes(real_steps(self._stock.steps, count) | again, self.length)

    def _thin(self, passes: str, count: int) -> str:
        assert self._gaps is not None
        real = [segment[0] for segment in segments(passes)]
        # The conditional branch is found in one real step, and checked in the next.
        first = {step for start in (0, *self.restarts) for step in real[real.index(start) :][:2]}
        return thin_guidance(passes, count, self._gaps, self._levels, first | (set(real) - self._guided))

    def _gap_products(self, trajectory: Trajectory) -> np.ndarray:
        size = min(map(len, trajectory.gaps.values()))
        return gram([trajectory.gaps.get(step, torch.zeros(size))[:size] for step in range(self.length)])
