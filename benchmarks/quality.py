"""How close a budget stays to stock, on the trained models: `python -m benchmarks.quality schedulers` and the like."""

import argparse
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

import cfgcache
from tests.fixtures.trained import SUBJECTS, TEST_SEED, Subject, psnr

from .kept import stock_images
from .measure import Ratio, interleaved, silence
from .tables import header, row

STEPS, COUNTS = 40, (20, 13, 8)
SHORT_RUNS = {4: (3, 2), 8: (6, 5, 4, 3), 20: (10, 6, 5, 4)}  # steps, and those to compute
GUIDED = ["fashion", "demo", "epsilon", "v_prediction"]


def beside_fewer_steps(
    subject: Subject, images: int, steps: int, counts: Iterable[int], scheduler: str | None = None, predict: str = "all"
) -> Iterable[str]:
    """The budget's PSNR, and then that of a shorter run of its cost. A star marks a budget that warned of its loss."""
    stock, pipe = stock_images(subject, images, steps, scheduler), scheduler and subject.using(scheduler)
    for count in counts:
        drawn, report = subject.budgeted(images, steps, pipe, budget=count / steps, predict=predict)
        fewer = stock_images(subject, images, round(report.spent * steps), scheduler)
        star = "*" if any("shorter run" in note for note in report.notes) else ""
        yield f"{psnr(drawn, stock):.1f}{star} / {psnr(fewer, stock):.1f}"


def schedulers(options: argparse.Namespace) -> None:
    header("Model", "Scheduler", *(f"{count} of {STEPS}" for count in COUNTS))
    for subject in (SUBJECTS[name] for name in options.models or GUIDED):
        for name in filter(subject.schedulers.__contains__, options.schedulers or subject.schedulers):
            row(subject.title, name, *beside_fewer_steps(subject, options.images, STEPS, COUNTS, name))


def short(options: argparse.Namespace) -> None:
    header("Model", *(f"{count} of {steps}" for steps, counts in SHORT_RUNS.items() for count in counts))
    for name in options.models or ["fashion_4_steps", "fashion_8_steps", *GUIDED]:
        for scheduler in options.schedulers or [None]:
            cells: list[str] = []
            for steps, counts in SHORT_RUNS.items():
                figures = beside_fewer_steps(SUBJECTS[name], options.images, steps, counts, scheduler)
                cells += figures if name in GUIDED or f"_{steps}_" in name else [""] * len(counts)
            row(", ".join(filter(None, [SUBJECTS[name].title, scheduler])), *cells)


def guidance(options: argparse.Namespace) -> None:
    header(
        "Model", "Scheduler", *(f'"{predict}", {budget}' for predict in ("guidance", "all") for budget in (0.75, 0.65))
    )
    for subject in (SUBJECTS[name] for name in options.models or GUIDED):
        for name in (next(iter(subject.schedulers)), "UniPC"):
            run = partial(beside_fewer_steps, subject, options.images, STEPS, (30, 26), name)
            row(subject.title, name, *run("guidance"), *run("all"))


def bfloat16(options: argparse.Namespace) -> None:
    header("Model", *(f"{count} of {STEPS}" for count in COUNTS))
    for subject in (SUBJECTS[name] for name in options.models or ["demo"]):
        subject.pipe.to(torch.bfloat16)
        subject.name += " in bfloat16"
        row(subject.title, *beside_fewer_steps(subject, options.images, STEPS, COUNTS))


def time(options: argparse.Namespace) -> None:
    """Time as a share of stock's: the median of the rounds, and their range."""
    header("Model", *(f"{count} of {STEPS}" for count in COUNTS))
    for subject in (SUBJECTS[name] for name in options.models or GUIDED):
        stock = partial(subject.latents, options.images, STEPS, TEST_SEED)

        def ours(count: int, pipe: Any = subject.pipe, call: Any = stock) -> None:
            with cfgcache.enable(pipe, budget=count / STEPS):
                call()

        ours(COUNTS[-1])  # warms up
        times = interleaved({"stock": stock} | {str(count): partial(ours, count) for count in COUNTS}, options.rounds)
        row(subject.title, *(Ratio(times[str(count)], times["stock"]) for count in COUNTS))


def main() -> None:
    tables = {table.__name__: table for table in (schedulers, short, guidance, bfloat16, time)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS)
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--schedulers", nargs="+", help="for `schedulers` and `short`")
    parser.add_argument("--rounds", type=int, default=5, help="for `time`")
    options = parser.parse_args()

    silence()
    tables[options.table](options)


if __name__ == "__main__":
    main()
