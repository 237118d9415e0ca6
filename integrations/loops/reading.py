"""Reads a sampler by dry runs, once for each schedule: its loop, and the calls of the model that it will make."""

import inspect
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import cachetools
import torch
from torch import Tensor

from cfgcache.budget import Loop
from cfgcache.budget.probe import FakeModel, Unreadable, WrongPrediction, probe
from cfgcache.budget.schedule import FLOW

from ..common.trees import leaves, tensors
from .isolation import SMALL, Isolation
from .request import Request
from .stand_in import ModelCall, stand_in

MAX_DRY_BATCH = 64
OTHER_PREDICTION = {"denoised": 'a velocity, give prediction="flow"', "flow": "a clean estimate, leave out prediction"}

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


def read(request: Request, description: Hashable) -> Reading:
    """Returns a reading that requests of this description share, so that an `obstacle` which one sets holds for all."""
    key = description, tuple(request.schedule), request.prediction, request.conditioned, _dry_shape(request)
    with _lock:
        if key in readings:
            return readings[key]
    try:
        reading = _read(request)
    except WrongPrediction as error:
        reading = Reading(obstacle=f"{error}; if the model returns {OTHER_PREDICTION[request.prediction]}")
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
        self._isolation = Isolation(_on_host)
        self._last: tuple[Tensor, Tensor] | None = None  # input and output
        self.calls: list[Call] = []
        self.conditions: list[list[list[Any]]] = []  # by step and branch: the rows, and the model's other arguments

    def run(self) -> Tensor:
        invocation = self._request.isolated(self._isolation)
        if "noise_sampler" in (*invocation.keywords, *self._request.signature.parameters):  # it has the real shape
            invocation.keywords["noise_sampler"] = self._fake.noise
        return tensors(invocation.run(stand_in(self._answer, self._read, _refuse_write), self._fake.latents))[0]

    def _read(self, name: str) -> Any:
        value = getattr(self._request.model, name)
        if inspect.isroutine(value):
            raise Unreadable(f"calls the model's {name}, which a dry run must not")
        return self._isolation(value)

    def _answer(self, call: ModelCall) -> Tensor:
        if not call.is_plain:
            raise Unreadable("does not call the model as model(x, sigma, ...)")
        sigma = first_value(call.sigma)
        # All the branches of a step get one answer, which any kind of guidance leaves as it is.
        if self._last and self.calls[-1].sigma == sigma and torch.equal(self._last[0], call.x):
            self.calls.append(self.calls[-1]._replace(branch=self.calls[-1].branch + 1))
        else:
            self.calls.append(Call(len(self.conditions), 0, sigma))
            self.conditions.append([])
            self._last = call.x.clone(), self._output(call.x, self._request.level(sigma))
        self.conditions[-1].append([len(call.x), *leaves(call.others)])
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

    form = Loop((), FLOW, conditioned=request.conditioned)
    loop = probe(run, form, _dry_shape(request), last_level=request.level(request.schedule[-1]))
    restarts, has_moving_argument = _changes(runs[0].conditions)
    return Reading(replace(loop, queryable=loop.noisy and not has_moving_argument), tuple(runs[0].calls), restarts)


def _changes(conditions: list[list[list[Any]]]) -> tuple[dict[int, str], bool]:
    """Returns the steps at which the history is lost, and whether any argument belongs to its step.

    Such an argument, like the step's number, has a new value in most steps. It is no new prompt, but it pins the query.
    """
    restarts = {}
    changes: dict[tuple[int, int], dict[int, bool]] = {}  # by branch, argument and step: whether its value is new
    for step, (before, after) in enumerate(pairwise(conditions), 1):
        if [(call[0], len(call)) for call in before] != [(call[0], len(call)) for call in after]:
            restarts[step] = "a branch was added or dropped"
            continue
        for branch, (olds, news) in enumerate(zip(before, after, strict=True)):
            for place, (old, new) in enumerate(zip(olds, news, strict=True)):
                if not _is_same(old, new):
                    recent = leaves(conditions[max(step - 4, 0) : step - 1])
                    changes.setdefault((branch, place), {})[step] = not any(_is_same(new, each) for each in recent)
    moving = [key for key, steps in changes.items() if sum(steps.values()) > len(conditions) / 2]
    for key in changes.keys() - moving:
        restarts = dict.fromkeys(changes[key], "the model's other arguments changed") | restarts
    return restarts, bool(moving)


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, Tensor):
        return old.is_cpu and new.is_cpu and torch.equal(old, new)
    return isinstance(old, (int, float, str)) and old == new


def _dry_shape(request: Request) -> tuple[int, ...]:
    """Returns the fake latents' shape but for their columns. It keeps the batch, which a loop might split."""
    return min(len(request.x), MAX_DRY_BATCH), *[1] * (request.x.ndim - 2)


def _on_host(tensor: Tensor) -> Tensor:
    """Returns a copy of a small tensor, and of a large one only the shape, which is enough to hand to a fake model."""
    return tensor.detach().to("cpu" if tensor.numel() <= SMALL else "meta", copy=True)


def _refuse_write(name: str, _: Any) -> None:
    raise Unreadable(f"sets the model's {name}, which a budget cannot follow")
