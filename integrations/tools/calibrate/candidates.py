"""Proposes the passes that are worth trying at a cost, from stock's trajectories."""

import math

import numpy as np

from cfgcache.budget.fitting import EMPHASES, Emphasis, Placer, gram
from cfgcache.budget.placement import computed_steps
from cfgcache.budget.schedule import FULL, as_passes

from .observers import Trajectory

Recipe = Emphasis | None  # None places the steps as the default rule does
RECIPES: list[Recipe] = [EMPHASES[0], None, *EMPHASES[1:]]


class Candidates:
    def __init__(self, trajectories: list[Trajectory]) -> None:
        self._stock = stock = trajectories[0]
        self.length = len(stock.loop.steps)
        self.restarts = tuple(sorted(stock.restarts.keys() - {0}))
        products = sum(gram([*each.latents, *each.outputs, *each.results[0]]) for each in trajectories)
        self._placer = Placer(np.asarray(products), stock.setting.levels, stock.setting.noisy, self.restarts)

    def passes(self, recipe: Recipe, budget: float) -> str | None:
        """Returns as many passes as the budget pays for, if it pays for those that must run."""
        counts = range(min(math.floor(budget * self.length + 1e-6), self.length), max(1, len(self.restarts)), -1)
        placed = (self._placer.place(count, recipe) if recipe else self._as_rule(count) for count in counts)
        return next((passes for passes in placed if self._cost(passes) <= budget + 1e-6), None)

    def _cost(self, passes: str) -> float:
        rows = self._stock.rows
        return sum(count for count, kind in zip(rows, passes, strict=True) if kind == FULL) / sum(rows)

    def _as_rule(self, count: int) -> str:
        """Returns the default rule's passes. After a restart it needs two computed steps."""
        again = {step + later for step in self.restarts for later in (0, 1)}
        return as_passes(computed_steps(self._stock.loop, count) | again, self.length)
