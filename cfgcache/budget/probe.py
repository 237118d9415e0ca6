"""Learns a sampler from dry runs on a fake model.

Most samplers are linear in their first latents, the model's outputs and their noise. So the fake latents have a column
for each of those, and each is given as a unit vector:

    columns:   | velocity 0 | velocity 1 | ... | first latents | noise |

Whatever the sampler then shows the model is a row of its `response`. A second run, on random values of a real size,
must be the same mix of those values, or the sampler is not linear.
"""

import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..patching import method, patched
from ..report import first_line
from .schedule import MAX_PLANNED_STEPS, Loop, Step, steps_between

FIRST_LATENTS, NOISE = -2, -1  # columns
LEVEL_ROUNDING = 1e-6  # of noise levels that a sampler works out in fp32
ROUNDING = 0.02  # relative, which allows for a loop that casts to bf16
MAX_DRIFT = 0.1  # in noise levels. DDIM's stride is not quite the distance to its next timestep.
DRAWS = {"randn", "randn_like", "normal", "normal_", "rand", "rand_like", "uniform_", "randint", "randperm"}


class Unreadable(Exception):
    """The sampler's steps cannot be predicted. The text says why, with the sampler for its subject."""


class WrongPrediction(Unreadable):
    """The sampler may well be fine, and take another kind of output than it was said to."""


class FakeModel:
    """One dry run. A sampler starts from `latents`, calls this once a step, and gets its noise from `noise`."""

    def __init__(self, form: Loop, sources: Tensor, shape: Sequence[int]) -> None:
        """`sources` has a row for each column's input, and `form` says what an output means."""
        self._form = form
        self._sources = sources.view(len(sources), *[1] * len(shape), -1).expand(-1, *shape, -1)
        self.levels: list[float] = []
        self.rows: list[Tensor] = []
        self.latents = self._sources[FIRST_LATENTS].clone()

    def __call__(self, given: Tensor, level: float) -> Tensor:
        """Returns the output for the denoiser's input at this noise level."""
        place = len(self.levels)
        if place >= len(self._sources) + FIRST_LATENTS:
            raise Unreadable(
                f"chooses its steps as it goes, or takes over the {MAX_PLANNED_STEPS:,} that can be planned"
            )
        latents = given.to(self.latents.dtype) * self._form.input_scale(level)
        self.levels.append(level)
        self.show(latents)
        of_latents, of_velocity = self._form.output_mix(Step(place, level, 0))
        return (latents * of_latents).add_(self._sources[place, 0], alpha=of_velocity)

    def show(self, latents: Tensor) -> None:
        """Takes note of the latents. A loop may have stacked a copy for each guidance branch."""
        if latents.shape[-1:] != self.latents.shape[-1:] or latents[0].numel() > latents.shape[-1]:
            raise Unreadable("changes the shape of its latents")
        self.rows.append(latents.reshape(-1, latents.shape[-1])[0].to(torch.float64, copy=True))

    def noise(self, *_: Any, **__: Any) -> Tensor:
        return self._sources[NOISE].clone()


Run = Callable[[FakeModel], Tensor]  # returns the last latents


def probe(run: Run, form: Loop, shape: Sequence[int], last_level: float = 0, is_linear: bool = False) -> Loop:
    """Returns `form` with what dry runs show: its response, whether it adds noise, and its steps if it has none.

    The fake latents are [*shape, columns]. For a sampler that `is_linear` for certain, one run is enough.
    """
    width = (len(form.steps) or MAX_PLANNED_STEPS) + 2
    model = _dry_run(run, form, torch.eye(width, dtype=torch.float32, device="cpu"), shape)
    rows = torch.stack(model.rows).numpy()
    if not np.isfinite(rows).all():
        raise Unreadable("is not linear in the model's outputs")
    if not is_linear:
        _check_linear(run, form, shape, model)
    steps = form.steps or falling_steps([*model.levels, min(last_level, *model.levels[-1:], 1)])
    loop = replace(form, steps=steps, noisy=bool(rows[:, NOISE].any()))
    if form.prediction is None:
        return loop
    response = rows[:, : len(steps)].copy()
    carry = rows[:, FIRST_LATENTS] / (rows[0, FIRST_LATENTS] or 1)
    _check_follows_levels(loop, response, carry)
    # No model sees the last latents, so they are scaled by what a steady velocity must give.
    if response[-1].sum():
        response[-1] *= -sum(step.size for step in steps) / response[-1].sum()
    higher_order = _reads_earlier_outputs(response, carry)
    return replace(loop, response=response if higher_order or loop.noisy else None, higher_order=higher_order)


def falling_steps(levels: list[float]) -> tuple[Step, ...]:
    """Returns the steps between these noise levels, of which one may rise only by rounding."""
    levels = without_rises(levels, LEVEL_ROUNDING)
    if len(levels) < 2 or not all(1 >= level >= lower >= 0 for level, lower in pairwise(levels)):
        raise Unreadable("has noise levels that do not fall from step to step, within 1 and 0")
    return steps_between(levels)


def without_rises(values: list[float], rounding: float) -> list[float]:
    """Returns the values, with each that exceeds the one before it by no more than `rounding` held at that one."""
    held = values[:1]
    for value in values[1:]:
        held.append(held[-1] if 0 < value - held[-1] <= rounding else value)
    return held


def _dry_run(run: Run, form: Loop, sources: Tensor, shape: Sequence[int]) -> FakeModel:
    model = FakeModel(form, sources, shape)
    try:
        with torch.autocast("cpu", enabled=False), without_progress_bars(), _keeping_generators(), _FakeNoise(model):
            model.show(run(model))
    except Unreadable:
        raise
    except Exception as error:  # the sampler is anyone's code, and its real run is yet to come
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Unreadable(f"failed in a dry run on small latents ({cause})") from None
    if not model.levels:
        raise Unreadable("does not call the model")
    return model


def _check_linear(run: Run, form: Loop, shape: Sequence[int], units: FakeModel) -> None:
    """Runs it again on columns with sizes from 0.1 to 30, since small values would hide clipping."""
    rows = torch.stack(units.rows)
    draws = torch.randn(rows.shape[1], 8, generator=torch.Generator().manual_seed(0), device="cpu")
    sources = (draws * torch.logspace(-1, 1.5, 8, device="cpu")).float()
    model = _dry_run(run, form, sources, shape)
    if model.levels != units.levels:
        raise Unreadable("chooses its steps as it goes")
    error = (torch.stack(model.rows) - rows @ sources.double()).abs()
    if not (error <= ROUNDING * (rows.abs() @ sources.double().abs())).all():
        raise Unreadable("is not linear in the model's outputs")


def _check_follows_levels(loop: Loop, response: np.ndarray, carry: np.ndarray) -> None:
    """Checks that a clean estimate of 1, whose velocity is -1, keeps noiseless latents at `1 - level`."""
    signal = 1 - np.array(loop.levels[:-1])
    if not np.abs(carry[:-1] * signal[0] - response[:-1].sum(1) - signal).max() <= MAX_DRIFT:
        raise WrongPrediction("does not move its latents as its noise levels and its kind of prediction say")


def _reads_earlier_outputs(response: np.ndarray, carry: np.ndarray) -> bool:
    """Returns whether a step passes earlier outputs on in another way than it does the first latents."""
    kept = np.divide(carry[1:-1], carry[:-2], out=np.zeros_like(carry[2:]), where=carry[:-2] != 0)
    others = np.tril(response[1:-1] - kept[:, None] * response[:-2], -1)
    return bool(np.abs(others).max(initial=0) > ROUNDING * np.abs(response).max())


class _FakeNoise(TorchFunctionMode):
    """Answers this thread's random draws, so that no generator of the user's moves."""

    def __init__(self, model: FakeModel) -> None:
        super().__init__()
        self._model = model
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in DRAWS:
            return func(*args, **(kwargs or {}))
        drawn = func(*args, **(kwargs or {}) | {"generator": self._generator})
        if drawn.is_floating_point() and drawn.shape[-1:] == self._model.latents.shape[-1:]:
            return drawn.copy_(self._model.noise()[0].flatten())
        return drawn


@contextmanager
def _keeping_generators() -> Iterator[None]:
    """Rewinds Python's and numpy's global generators, only if they moved, since other threads may use them."""
    python_state = random.getstate()
    numpy_state: Any = np.random.get_state()
    try:
        yield
    finally:
        if random.getstate() != python_state:
            random.setstate(python_state)
        if not all(map(np.array_equal, np.random.get_state(), numpy_state)):
            np.random.set_state(numpy_state)


_dry_threads: set[int] = set()


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hides the tqdm bars that this thread opens in the block."""
    with ExitStack() as stack:
        if tqdm := sys.modules.get("tqdm.std"):
            stack.callback(_dry_threads.discard, threading.get_ident())
            _dry_threads.add(threading.get_ident())
            stack.enter_context(patched([method(tqdm.tqdm, "__init__", _hide_bar)]))
        yield


def _hide_bar(stock: Any, bar: Any, /, *args: Any, **kwargs: Any) -> None:
    if threading.get_ident() in _dry_threads:
        kwargs["disable"] = True
    stock.__get__(bar, type(bar))(*args, **kwargs)  # tqdm's `__init__` is a partialmethod, which must be bound
