"""Each rival's settings, and how they are tuned: on other samples, for each model and each cost."""

import ast
import contextlib
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cfgcache.budget import Policy
from cfgcache.budget.fitting import gram
from cfgcache.integrations.diffusers.layers.budget.observer import Observer, SchedulerStep
from tests.fixtures import peers
from tests.fixtures.counting import count_flops
from tests.fixtures.trained import BATCH, TUNING_SEED, Subject, psnr

from ..kept import kept
from . import papers

STEPS = 40
SLACK = 1.06  # a peer's cost moves in jumps, so it may pass ours by this factor
BISECTIONS = 6

Settings = dict[str, Any]


def _products(call: Callable[[], Any]) -> int:
    """In linear layers and convolutions. It stands for FLOPs in tuning, where counting those would take too long."""
    counts = []

    class Counter(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **kwargs or {})
            if function in (F.linear, F.conv2d):
                counts.append(result.numel() * args[1].numel() // len(args[1]))
            return result

    with Counter():
        call()
    return sum(counts)


class Trial:
    """One model's tuning samples."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.count = subject, 4 if subject.name == "cifar" else BATCH
        self.images, self.clean, products = kept(self._run_stock, subject.name, "tuning")
        self.gram = products.numpy()
        self.flops = count_flops(lambda: subject.latents(1, STEPS, TUNING_SEED))
        self.products_of_two = subject.is_flow and _products(lambda: subject.latents(2, STEPS, TUNING_SEED))
        self.ratios: list[float] = []

    def _run_stock(self) -> tuple[Tensor, Tensor, Tensor]:
        steps: list[SchedulerStep] = []
        observer = Observer()
        vars(observer)["on_step"] = steps.append
        images = self.subject.draw(
            self.count, STEPS, TUNING_SEED, policy=lambda *_: Policy("F" * STEPS), observer=observer
        )
        return images, self.subject.as_grid(steps[-1].result), torch.tensor(gram([x.output.flatten() for x in steps]))

    def magnitude_ratios(self) -> list[float]:
        """MagCache's own calibration prints them."""
        if not self.ratios:
            peers.mag_cache(pipe := self.subject.fresh(), STEPS, calibrate=True)
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                self.subject.latents(self.count, STEPS, TUNING_SEED, pipe)
            self.ratios = ast.literal_eval(
                next(line for line in printed.getvalue().split("\n") if line.startswith("[1"))
            )
        return self.ratios


@dataclass
class Paper:
    make: Callable[..., Policy]  # from a trial, a loop, a count of steps and the knobs
    knobs: dict[str, tuple[Any, ...]]  # the first value of each is where tuning starts
    needs_flow: bool = False

    def settle(self, trial: Trial, count: int, knobs: Settings) -> Settings | None:
        return knobs | {"count": count}

    def latents(self, trial: Trial, settings: Settings, count: int, seed: int) -> Tensor:
        return trial.subject.latents(count, STEPS, seed, policy=lambda loop, _: self.make(trial, loop, **settings))


@dataclass
class Peer:
    apply: Callable[..., None]  # to a trial and a pipeline, with the dial and the knobs
    dial: tuple[str, float, float]  # that sets the cost: its name, its cheapest value and its dearest
    knobs: dict[str, tuple[Any, ...]]
    needs_flow: bool = True  # none takes a UNet

    def settle(self, trial: Trial, count: int, knobs: Settings) -> Settings | None:
        """With the dearest dial that the cost allows, if there is one."""
        (name, cheap, dear), found = self.dial, None
        for _ in range(BISECTIONS):
            middle = math.sqrt(cheap * dear)
            settings = knobs | {name: round(middle) if isinstance(self.dial[1], int) else float(f"{middle:.3g}")}
            share = _products(partial(self.latents, trial, settings, 2, TUNING_SEED)) / trial.products_of_two
            if share <= SLACK * count / STEPS:
                found, cheap = settings, middle
                if share >= count / STEPS:
                    break
            else:
                dear = middle
        return found

    def latents(self, trial: Trial, settings: Settings, count: int, seed: int) -> Tensor:
        self.apply(trial, pipe := trial.subject.fresh(), **settings)
        return trial.subject.latents(count, STEPS, seed, pipe)


def tuned(method: Paper | Peer, trial: Trial, count: int) -> Settings | None:
    """One knob after another takes its best value. None if no setting is as cheap as so many steps."""

    def attempt(knobs: Settings) -> tuple[float, Settings, Settings | None]:
        if (settings := method.settle(trial, count, knobs)) is None:
            return -math.inf, knobs, None
        latents = method.latents(trial, settings, trial.count, TUNING_SEED)
        return psnr(trial.subject.decode(latents), trial.images), knobs, settings

    best = attempt({name: values[0] for name, values in method.knobs.items()})
    for name, values in method.knobs.items():
        best = max([best, *(attempt(best[1] | {name: value}) for value in values[1:])], key=lambda each: each[0])
    return best[2]


def _spectrum(trial: Trial, loop: Any, count: int, warmup: Any, **knobs: Any) -> Policy:
    return papers.Spectrum(papers.schedule(loop, count, warmup, ends_computed=False), **knobs)


def _speckcast(trial: Trial, loop: Any, count: int, warmup: Any, fading: float) -> Policy:
    passes, subject = papers.schedule(loop, count, warmup, ends_computed=True), trial.subject
    return papers.SpecKCast(loop, passes, trial.clean, (subject.as_grid, subject.from_grid), fading)


def _on_pipe(
    apply: Callable[..., None],
) -> Callable[..., None]:
    return lambda trial, pipe, **settings: apply(pipe, **settings)


THRESHOLD = "threshold", 2.0, 0.02
METHODS: dict[str, Paper | Peer] = {
    "Spectrum (our reading)": Paper(
        _spectrum, {"warmup": (3, 1, papers.OURS), "blend": (0.5, 1), "degree": (4, 2), "ridge": (0.1, 0.01)}
    ),
    "MeanCache (our reading)": Paper(
        lambda trial, loop, count, **knobs: papers.MeanCache(loop, count, trial.gram, **knobs),
        {"trust": (1, 0.7, 0.4), "power": (4, 2, 1)},
        needs_flow=True,
    ),
    "SpecKCast (our reading)": Paper(_speckcast, {"warmup": (3, 1, papers.OURS), "fading": (0.1, 0.3, 1.0, 3.0)}),
    "SeaCache": Peer(
        lambda trial, pipe, **settings: peers.sea_cache(pipe, as_grid=trial.subject.as_grid, **settings),
        THRESHOLD,
        {"warmup": (2, 1, 6), "order": (1, 0), "power": (2.0, 3.0)},
    ),
    "TaylorSeer": Peer(
        _on_pipe(peers.taylorseer),
        ("warmup", 1, 24),
        {"interval": (4, 2, 3, 6, 8), "order": (2, 1), "lite": (True, False)},
    ),
    "MagCache": Peer(
        lambda trial, pipe, **settings: peers.mag_cache(pipe, STEPS, mag_ratios=trial.magnitude_ratios(), **settings),
        ("threshold", 2.0, 0.002),
        {"max_skip_steps": (8, 4, 2), "retention_ratio": (0.05, 0.1, 0.2)},
    ),
    "FirstBlockCache": Peer(_on_pipe(peers.first_block_cache), THRESHOLD, {}),
    "cache-dit": Peer(
        lambda trial, pipe, **x: peers.dbcache(pipe, separate_cfg=trial.subject.name == "fashion", **x),
        THRESHOLD,
        {"warmup": (1, 4, 8), "order": (1, 0, 2)},
    ),
}
