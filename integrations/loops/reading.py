"""Reads a sampler by dry runs, once for each schedule: its loop, and the calls of the model that it will make."""

import threading
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import cachetools
import torch
from torch import Tensor

from cfgcache.budget import Loop
from cfgcache.budget.probe import FakeModel, Unreadable, probe
from cfgcache.budget.schedule import FLOW

from ..common.trees import leaves, tensors
from .ingredients import description
from .request import Request, StandIn

readings: cachetools.LRUCache = cachetools.LRUCache(32)
_lock = threading.Lock()


class Call(NamedTuple):
    step: int
    branch: int  # counts the calls on the same latents, as a loop makes that does its own guidance
    sigma: float


@dataclass
class Reading:
    loop: Loop = field(default_factory=lambda: Loop(()))
    calls: tuple[Call, ...] = ()
    restarts: dict[int, str] = field(default_factory=dict)  # by step
    obstacle: str | None = None  # why every pass must run, with the sampler for its subject


def read(request: Request) -> Reading:
    """Returns a reading that later requests share, so that an `obstacle` which one of them sets holds for all."""
    # `extra_args` go to the model, so only their names can matter to the sampler.
    keywords = request.unseen_keywords | {"extra_args": list(request.keywords.get("extra_args") or ())}
    keywords.pop("noise_sampler", None)
    sigmas = tuple(request.schedule), type(request.sigmas), getattr(request.sigmas, "dtype", None)
    key = description(request.sampler), description(keywords), sigmas, request.prediction, request.x.ndim
    with _lock:
        if key in readings:
            return readings[key]
    try:
        reading = _read(request)
    except Unreadable as error:
        reading = Reading(obstacle=str(error))
    with _lock:
        return readings.setdefault(key, reading)


def first_value(sigma: Any) -> float:
    """Returns a sigma as a number, which waits for its device."""
    return sigma.flatten()[0].item() if isinstance(sigma, Tensor) else float(sigma)


class _DryRun:
    """Shows the fake model each call in a flow's terms, and takes note of it."""

    def __init__(self, request: Request, fake: FakeModel) -> None:
        self._request = request
        self._fake = fake
        self._last: tuple[Tensor, Tensor] | None = None  # input and output
        self.calls: list[Call] = []
        self.conditions: list[list[Any]] = []  # for each step, the model's other arguments

    def run(self) -> Tensor:
        request = self._request
        fake = self._fake
        keywords = request.unseen_keywords
        if "noise_sampler" in (*keywords, *request.signature.parameters):  # it may have a state, or the real shape
            keywords["noise_sampler"] = fake.noise
        model = StandIn(request.model, self._answer)
        return tensors(request.sampler(model, fake.latents, request.host_sigmas, **keywords))[0]

    def _answer(self, x: Tensor, sigma: Any, args: Any, kwargs: Any) -> Tensor:
        sigma = first_value(sigma)
        # All the branches of a step get one answer, which any kind of guidance leaves as it is.
        if self._last and self.calls[-1].sigma == sigma and torch.equal(self._last[0], x):
            self.calls.append(self.calls[-1]._replace(branch=self.calls[-1].branch + 1))
        else:
            self.calls.append(Call(len(self.conditions), 0, sigma))
            self.conditions.append([])
            self._last = x.clone(), self._output(x, self._request.level(sigma))
        self.conditions[-1].append([len(x), *leaves((args, kwargs))])
        return self._last[1].clone()

    def _output(self, x: Tensor, level: float) -> Tensor:
        request = self._request
        if level <= 0 and request.prediction != "flow":
            raise Unreadable("calls the model at a sigma of 0")
        latents = x.float() * request.scale(level)
        return request.to_output(self._fake(latents, level), latents, level)


def _read(request: Request) -> Reading:
    runs: list[_DryRun] = []

    def run(fake: FakeModel) -> Tensor:
        runs.append(_DryRun(request, fake))
        return runs[-1].run()

    loop = probe(run, Loop((), FLOW), request.x.ndim, last_level=request.level(request.schedule[-1]))
    pairs = list(enumerate(pairwise(runs[0].conditions), 1))
    changes = {step: "the model's other arguments changed" for step, pair in pairs if not _is_same(*pair)}
    # What changes in most steps belongs to the step, as its number does. It is no new prompt, but it pins the query.
    is_moving = len(changes) > len(pairs) / 2
    restarts = {} if is_moving else changes
    for step, (before, after) in pairs:
        if [call[0] for call in before] != [call[0] for call in after]:
            restarts[step] = "a branch was added or dropped"
    return Reading(replace(loop, queryable=loop.noisy and not is_moving), tuple(runs[0].calls), restarts)


def _is_same(before: list[Any], after: list[Any]) -> bool:
    olds, news = leaves(before), leaves(after)
    pairs = zip(olds, news, strict=False)
    return len(olds) == len(news) and all(a is b or (isinstance(a, (int, float, str)) and a == b) for a, b in pairs)
