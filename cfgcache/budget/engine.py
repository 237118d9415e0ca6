"""Drives one denoising loop under a policy. It knows no pipeline and no sampler, only their `Loop`.

for step in loop.steps:
    is_computed = engine.begin() == FULL
    for branch in branches:
        if is_computed:
            query = engine.query(branch, x)
            output = engine.computed(branch, x, model(query.latents, query.step))
        else:
            output = engine.predicted(branch, x)
    engine.end(branches)
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from .policy import History, OffCourse, Policy, Query, Read, Values
from .schedule import FULL, Loop, Step

Branch = Hashable  # any key for a denoiser call that recurs from step to step


class Outcome(NamedTuple):
    passes: str  # the kind of each step so far
    restarts: dict[int, str]  # the steps at which the history was lost, and why


class _Pass(NamedTuple):
    """What the denoiser was asked, and what it answered."""

    step: Step
    latents: Tensor | None
    values: Values


def widened(outputs: Sequence[Tensor]) -> Values:
    """Returns copies in fp32 or wider, which an engine may keep. Samplers edit their own in place."""
    return [output.to(torch.promote_types(output.dtype, torch.float32), copy=True) for output in outputs]


class Engine:
    """A `policy` may come late, or be replaced after a computed step. While there is none, every step is computed.

    It reads a branch's `latents`, which are the denoiser's input, only if the sampler adds noise.
    """

    def __init__(
        self, loop: Loop, policy: Policy | None = None, on_off_course: Callable[[OffCourse], None] | None = None
    ) -> None:
        self.loop = loop
        self.policy = policy
        self.kind = FULL  # of this step
        self._on_off_course = on_off_course
        self._histories: dict[Branch, History] = {}
        self._queries: dict[Branch, Query] = {}  # of this step
        self._passes: dict[Branch, _Pass] = {}  # likewise
        self._shape: Sequence[int] = ()
        self._kinds = ""
        self._restarts: dict[int, str] = {}

    @property
    def index(self) -> int:
        return len(self._kinds)

    @property
    def step(self) -> Step:
        return self.loop.steps[self.index]

    @property
    def ahead(self) -> str:
        """Returns the passes that are planned from this step on."""
        return self.policy.passes[self.index :] if self.policy else ""

    def knows(self, branch: Branch) -> bool:
        """Returns whether it holds an earlier output of this branch."""
        return branch in self._histories

    def begin(self, read: Read = list) -> str:
        """Returns the kind of this step. `read` gives the gauges' readings, for a policy that asks for them."""
        if self.policy:
            with self.on_course():
                if self._kinds.endswith(FULL):
                    self.policy.review(self.index - 1, read)
                self.policy.begin(self.index)
        self.kind = self.ahead[0] if self._can_predict() else FULL
        return self.kind

    def query(self, branch: Branch, latents: Tensor) -> Query:
        """Returns what to ask the denoiser in a computed step. It is usually just this step and these latents."""
        query = None
        if self.loop.noisy and self.policy and branch in self._histories:
            query = self.policy.query(self._histories[branch], self.step, self._noisy_part(latents))
        if query is None:
            return Query(self.step, latents)
        whole = latents.clone()
        self._noisy_part(whole).copy_(query.latents)
        self._queries[branch] = Query(query.step, whole)
        return self._queries[branch]

    def computed(self, branch: Branch, latents: Tensor | None, values: Values) -> Values:
        """Returns what to give the sampler, which is `values` itself if they need no correction.

        It keeps `values` and `latents`, so the caller must not change them.
        """
        step, asked = self._queries.get(branch, (self.step, latents))
        self._passes[branch] = made = _Pass(step, asked, values)
        if self.policy is None or branch not in self._histories:
            return values
        history = self._histories[branch]
        estimates = self._estimates(made)
        corrected = self.policy.correct(history, self.step, estimates)
        return values if corrected is estimates else self._outputs(corrected, latents)

    def predicted(self, branch: Branch, latents: Tensor | None) -> Values:
        """Returns what to give the sampler in a step that is not computed."""
        assert self.policy
        history = self._histories[branch]
        if self.loop.noisy:
            assert latents is not None
            self.policy.observe(history, self.step, self._noisy_part(latents))
        return self._outputs(self.policy.predict(history, self.step), latents)

    def restart(self, reason: str) -> None:
        """Forgets every branch's past, since a mix of predicted and computed branches would amplify the error."""
        self._restarts.setdefault(self.index, reason)
        self._histories = {}
        self.kind = FULL

    def end(
        self, branches: Collection[Branch], shape: Sequence[int] = (), learn: Callable[[], None] | None = None
    ) -> None:
        """Ends a step that called these branches. If all were computed, it calls `learn` and then keeps their outputs.

        `shape` is that of one sample's latents, for a denoiser that takes or returns more than those.
        """
        if self.policy:
            with self.on_course():
                self.policy.check(self.index, self._restarts.get(self.index))
        self._shape = shape
        if branches and all(branch in self._passes for branch in branches):
            if learn:
                learn()
            memory = self.policy.memory if self.policy else 2
            for branch in branches:
                history = self._histories.setdefault(branch, History())
                history.record(self.step, self._estimates(self._passes[branch]), memory)
        self._queries = {}
        self._passes = {}
        self._kinds += self.kind
        self.kind = FULL
        if self.index == len(self.loop.steps):  # a decoder may now need the memory
            self._histories = {}

    def outcome(self) -> Outcome:
        return Outcome(self._kinds, dict(self._restarts))

    @contextmanager
    def on_course(self) -> Iterator[None]:
        """Drops the policy if the block raises `OffCourse`."""
        try:
            yield
        except OffCourse as cause:
            self.policy = None
            for history in self._histories.values():
                history.notes = None
            if self._on_off_course:
                self._on_off_course(cause)

    def _can_predict(self) -> bool:
        if self.policy is None or not self._histories:
            return False
        needs = self.policy.needs if self._restarts else 1  # the passes were placed for an unbroken run
        return all(len(history.computed) >= needs for history in self._histories.values())

    def _noisy_part(self, tensor: Tensor) -> Tensor:
        """Returns a view without what a model adds to its latents, such as masks, variances or reference tokens."""
        return tensor[(slice(None), *map(slice, self._shape))]

    def _estimates(self, made: _Pass) -> Values:
        """Returns what a policy works on. Fresh noise cannot be predicted, so it is taken out."""
        if not self.loop.noisy:
            return made.values
        assert made.latents is not None
        of_input, of_output = self.loop.clean_mix(made.step)
        output = made.values[0]
        part = self._noisy_part(output)
        clean = (part * of_output).add_(self._noisy_part(made.latents), alpha=of_input)
        return [clean] if part.shape == output.shape else [clean, output]

    def _outputs(self, estimates: Values, latents: Tensor | None) -> Values:
        """Undoes `_estimates`, with this step's noise."""
        if not self.loop.noisy:
            return estimates
        assert latents is not None
        of_input, of_output = self.loop.clean_mix(self.step)
        part = estimates[0].sub(self._noisy_part(latents), alpha=of_input).div_(of_output)
        if len(estimates) == 1:
            return [part]
        output = estimates[1].clone()
        self._noisy_part(output).copy_(part)
        return [output]
