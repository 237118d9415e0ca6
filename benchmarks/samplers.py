"""A budget under each kind of sampler: `python -m benchmarks.samplers smooth`, and the like. It needs k-diffusion.

Each figure is the mean PSNR of the pixels against the same sampler with every pass, in dB.
"""

import argparse
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean
from typing import Any
from unittest import mock

import diffusers
import numpy as np
import torch
from torch import Tensor

from cfgcache.budget.windows import Windows
from cfgcache.integrations.diffusers.layers.budget import dry_run
from cfgcache.integrations.diffusers.layers.budget.sampler import Sampler
from cfgcache.integrations.loops import reading
from cfgcache.integrations.loops.request import Request
from tests.fixtures.plain import Plain, flow_euler, k_diffusion
from tests.fixtures.trained import SUBJECTS, TEST_SEED, psnr

from .kept import kept, stock_images
from .measure import silence
from .tables import show

CALLS, COUNTS = 40, (20, 13)
SMOOTH = "euler", "heun", "dpm_2", "lms", "dpmpp_2m"
NOISY = "euler_ancestral", "dpmpp_2m_sde", "dpmpp_3m_sde", "dpmpp_2s_ancestral", "dpm_2_ancestral", "dpmpp_sde"
TWO_STAGE = "heun", "dpm_2", "dpmpp_2s_ancestral", "dpm_2_ancestral", "dpmpp_sde"
FEW = (8, 6), (12, 6), (20, 7)  # steps, and those to compute

Rows = Iterator[dict[str, str]]


def drawn(plain: Plain, name: str, calls: int, model: Any = None, karras: bool = False, **options: Any) -> Tensor:
    """Returns the pixels from one of k-diffusion's samplers. One of two stages makes an odd count of calls."""
    sigmas = plain.sigmas((calls + 1) // 2 if name in TWO_STAGE else calls, karras)
    generator = torch.Generator().manual_seed(TEST_SEED + 1)
    if name in NOISY:
        options["noise_sampler"] = lambda *_: torch.randn(plain.noise.shape, generator=generator)
    sampler = getattr(k_diffusion(), f"sample_{name}")
    return plain.pixels(plain.sample(sampler, model or plain.denoised, plain.start(sigmas), sigmas, **options))


def budget_for(name: str, count: int) -> float:
    return count / (CALLS - 1 if name in TWO_STAGE else CALLS)


def holding(plain: Plain, count: int) -> Callable[..., Tensor]:
    """Returns a model that runs in so many evenly spaced calls, and otherwise repeats its last output."""
    computed = set(np.linspace(0, CALLS - 2, count).round())
    outputs: list[Tensor] = []

    def model(x: Tensor, sigma: Tensor) -> Tensor:
        outputs.append(plain.denoised(x, sigma) if len(outputs) in computed else outputs[-1])
        return outputs[-1]

    return model


def without_windows() -> Any:
    """Has the rule hold its last clean estimate, at the same steps."""
    return mock.patch.object(Windows, "query", return_value=None)


def smooth(models: list[str], images: int) -> Rows:
    """Each cell has the budget, then holding the last output, and then fewer steps."""

    def measure(model: str, name: str) -> list[list[float]]:
        plain = Plain.of(model, images)
        draw = partial(drawn, plain, name, disable=True)
        stock = draw(CALLS)
        runs = [(draw(CALLS, budget=budget_for(name, n)), draw(CALLS, holding(plain, n)), draw(n)) for n in COUNTS]
        return [[psnr(each, stock) for each in run] for run in runs]

    for name in SMOOTH:
        scores = np.array([kept(partial(measure, model, name), "smooth", model, name, images) for model in models])
        row = {"Sampler": name} | _cells(scores.mean(0))
        leads = scores[..., :1] - scores[..., 1:]
        yield row | {"Least lead over each": " / ".join(f"{lead:+.1f}" for lead in leads.min((0, 1)))}


def noisy(models: list[str], images: int) -> Rows:
    """Each cell has the budget, and then holding the last clean estimate."""

    def by_sample(model: str, name: str) -> list[list[float]]:
        name, _, schedule = name.partition(" ")
        draw = partial(drawn, Plain.of(model, images), name, CALLS, karras=bool(schedule), disable=True)
        return _beside_a_hold(draw(), lambda count: draw(budget=budget_for(name, count)))

    def by_pipeline(model: str, name: str) -> list[list[float]]:
        subject = SUBJECTS[model]
        budgeted = partial(subject.budgeted, images, CALLS, subject.using(name))
        stock = stock_images(subject, images, CALLS, name)
        return _beside_a_hold(stock, lambda count: budgeted(budget=count / CALLS)[0])

    unets = [model for model in models if not SUBJECTS[model].is_flow]
    cases = [
        (f"`{name}`", name, by_sample, models) for name in (*NOISY, "euler_ancestral karras", "dpmpp_2m_sde karras")
    ]
    cases.append(("Euler ancestral, in a UNet's pipeline", "Euler ancestral", by_pipeline, unets))
    cases.append(("DPM++ 2M SDE, in a pipeline", "DPM++ SDE", by_pipeline, models))
    for title, name, measure, chosen in cases:
        scores = np.array([kept(partial(measure, model, name), "noisy", model, name, images) for model in chosen])
        yield {"Sampler": title} | _cells(scores.mean(0)) | {"Least lead": f"{-np.diff(scores).max():+.1f}"}


def _beside_a_hold(stock: Tensor, draw: Callable[[int], Tensor]) -> list[list[float]]:
    ours = [psnr(draw(count), stock) for count in COUNTS]
    with without_windows():
        return [[own, psnr(draw(count), stock)] for own, count in zip(ours, COUNTS, strict=True)]


def pipeline(models: list[str], images: int) -> Rows:
    """Each cell has Euler's method through `sample`, and then the same loop in a pipeline."""
    for model in models:
        subject, plain = SUBJECTS[model], Plain.of(model, images)
        pipe = subject.using("Euler")
        stock = subject.draw(images, CALLS, pipe=pipe)
        sigmas = pipe.scheduler.sigmas
        if subject.is_flow:
            run = partial(plain.sample, flow_euler, plain.velocity, plain.noise, sigmas, prediction="flow")
        else:
            x = plain.noise * pipe.scheduler.init_noise_sigma
            run = partial(plain.sample, k_diffusion().sample_euler, plain.denoised, x, sigmas, disable=True)
        own_stock = plain.pixels(run())
        scores = []
        for budget in (count / CALLS for count in COUNTS):
            in_pipeline = subject.budgeted(images, CALLS, pipe, budget=budget)[0]
            scores.append([psnr(plain.pixels(run(budget=budget)), own_stock), psnr(in_pipeline, stock)])
        yield {"Model": subject.title} | _cells(np.array(scores))


def few(models: list[str], images: int) -> Rows:
    """Each cell has a pipeline's budget, and then a run of so many steps."""

    def measure(model: str, name: str, steps: int, count: int) -> list[float]:
        subject = SUBJECTS[model]
        stock, shorter = (stock_images(subject, images, each, name) for each in (steps, count))
        ours = subject.budgeted(images, steps, subject.using(name), budget=count / steps)[0]
        return [psnr(ours, stock), psnr(shorter, stock)]

    for name in ("Euler", "UniPC", "DPM++"):
        row, leads = {"Sampler": name}, []
        for steps, count in FEW:
            pairs = [kept(partial(measure, x, name, steps, count), "few", x, name, steps, images) for x in models]
            row[f"{count} of {steps}"] = " / ".join(f"{fmean(each):.1f}" for each in zip(*pairs, strict=True))
            leads += [ours - shorter for ours, shorter in pairs]
        yield row | {"Least lead": f"{min(leads):+.1f}", "Behind in": f"{sum(x < 0 for x in leads)} of {len(leads)}"}


def dry(*_: Any) -> Rows:
    """The least processor time of five readings of a schedule of 50 steps, with nothing kept from the last."""

    def milliseconds(read: Callable[[], Any], forget: Callable[[], None]) -> str:
        return f"{1000 * min(timeit.repeat(read, forget, time.process_time, number=1)):.0f}"

    sigmas = k_diffusion().get_sigmas_karras(50, 0.03, 14.6)
    for name in (*SMOOTH, *NOISY):
        request = Request(
            getattr(k_diffusion(), f"sample_{name}"), print, torch.ones(1, 4, 8, 8), sigmas, {}, "denoised", True
        )
        yield {"Sampler": name, "ms": milliseconds(partial(reading.read, request, ""), reading.readings.clear)}
    for name in ("FlowMatchEulerDiscrete", "EulerAncestralDiscrete", "DDIM", "DPMSolverMultistep", "UniPCMultistep"):
        scheduler = getattr(diffusers, f"{name}Scheduler")()
        scheduler.set_timesteps(50)
        read = partial(Sampler, None, scheduler, {"timestep": scheduler.timesteps[0]}, None)
        yield {"Sampler": name, "ms": milliseconds(read, dry_run.probe_once.cache_clear)}


def _cells(scores: np.ndarray) -> dict[str, str]:
    cells = (" / ".join(f"{score:.1f}" for score in each) for each in scores)
    return {f"{count} of {CALLS}": cell for count, cell in zip(COUNTS, cells, strict=True)}


def main() -> None:
    tables = {table.__name__: table for table in (smooth, noisy, pipeline, few, dry)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=["fashion", "epsilon", "v_prediction"])
    parser.add_argument("--images", type=int, default=16)
    options = parser.parse_args()
    silence()
    for name in options.tables:
        print(f"\n{tables[name].__doc__}")
        show(tables[name](options.models, options.images))


if __name__ == "__main__":
    main()
