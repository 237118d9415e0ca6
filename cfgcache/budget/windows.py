"""The default rule for a sampler that adds noise.

Fresh noise cannot be extrapolated, but it is known once it has been added. And to first order, the mean of several
outputs is the output at the mean of their inputs. So one pass speaks for a whole window:

    steps:     F   .   .   .   F   .   .   F
    windows:       [-----------]   [-------]

The skipped steps get the last clean estimate. The computed one asks about the mean of the window's latents, and
returns that estimate, plus what makes up for the skipped steps having had the older one.
"""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from .constants import NOISY
from .policy import History, Policy, Query, Values
from .schedule import MAX_LEVERAGE, SKIPPED, Loop, Step, inner_level

MAX_ORDER = 3  # of the multistep solvers that add noise
LASTING = 0.3  # of the effect of the step before, which a step's own must reach
ROUNDING = 1e-5  # of a dry run


@dataclass
class _Window:
    """One branch's open window."""

    held: Tensor  # the clean estimate that its skipped steps get
    steps: list[Step] = field(default_factory=list)
    total: Tensor | None = None  # the weighted sum of their latents, as `clean + sigma * noise`


class Windows(Policy):
    """A step's weight is its clean estimate's effect on later latents, over its sigma squared."""

    def __init__(self, loop: Loop, passes: str, lead: float = NOISY.lead) -> None:
        super().__init__(passes)
        self._loop = loop
        self._lead = lead
        levels = np.array([inner_level(step) for step in loop.steps])
        self._sigmas = levels / (1 - levels)
        # latents = response @ velocities and clean = latents - level * velocity, solved for the clean estimates
        scaled = np.pad(loop.response / levels, ((0, 0), (0, 1)))
        effects = np.linalg.solve(scaled - np.eye(len(scaled)), scaled)
        effects[np.abs(effects) < ROUNDING] = 0
        self._effects = np.zeros(len(passes))
        start = 0
        for end, kind in enumerate(passes):
            if kind != SKIPPED:
                self._effects[start : end + 1] = effects[self._goal(effects, end), start : end + 1]
                start = end + 1
        self._weights = self._effects.clip(0) / self._sigmas**2

    def predict(self, history: History, step: Step) -> Values:
        _, *others = history.computed[-1][1]
        return [value.clone() for value in (self._window(history).held, *others)]

    def observe(self, history: History, step: Step, latents: Tensor) -> None:
        window = self._window(history)
        term = latents.to(window.held.dtype) * float(self._weights[step.place] * self._scale(step))
        window.total = term if window.total is None else window.total.add_(term)
        window.steps.append(step)

    def query(self, history: History, step: Step, latents: Tensor) -> Query | None:
        window = self._window(history)
        places = [each.place for each in (*window.steps, step)]
        weights = self._weights[places]
        # A sampler that draws all its noise anew, as LCM does, keeps nothing of the skipped steps.
        if weights[:-1].sum() <= 1e-3 * weights[-1] or not self._can_mend(places):
            return None
        self.observe(history, step, latents)
        assert window.total is not None
        # The nearest of the window's own levels did as well as the mean one, and needs no new timestep.
        mean_sigma = np.sqrt(np.average(self._sigmas[places] ** 2, weights=weights))
        nearest = window.steps[np.abs(np.log(self._sigmas[places] / mean_sigma)).argmin()]
        return Query(nearest, window.total / float(weights.sum() * self._scale(nearest)))

    def correct(self, history: History, step: Step, values: Values) -> Values:
        window, history.notes = history.notes, None
        if window is None or window.steps[-1:] != [step]:  # the pass was about this step alone
            return values
        places = [each.place for each in window.steps]
        clean, *others = values
        change = clean - window.held
        lag = 1 - self._weights[step.place] / self._weights[places].sum()
        history.notes = _Window(clean.add(change, alpha=self._lead * lag))
        owed = self._effects[places[:-1]].sum() / self._effects[step.place]
        return [clean.add(change, alpha=owed), *others]

    def _window(self, history: History) -> _Window:
        history.notes = history.notes or _Window(history.computed[-1][1][0])
        return history.notes

    def _goal(self, effects: np.ndarray, end: int) -> int:
        """Returns the step before which a window that ends here is to have stock's latents.

        A multistep solver reads an output again in the next steps, so its effect is whole only after those. But the
        first half of a two-stage step has hardly any effect there, and mending through it would wreck the second.
        """
        later = min(end + MAX_ORDER, len(effects) - 2)
        is_lasting = later > end > 0 and effects[later, end] > LASTING * abs(effects[later, end - 1])
        return later if self._loop.higher_order and is_lasting else end + 1

    def _can_mend(self, places: list[int]) -> bool:
        """Returns whether the last of these steps has enough effect to make up for the others."""
        return abs(self._effects[places[:-1]].sum()) < MAX_LEVERAGE * self._effects[places[-1]]

    def _scale(self, step: Step) -> float:
        """Returns the factor from the denoiser's input to `clean + sigma * noise`."""
        level = inner_level(step)
        return self._loop.input_scale(level) / (1 - level)
