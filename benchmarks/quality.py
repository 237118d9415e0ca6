"""How close a budget stays to stock, on the trained models: `python -m benchmarks.quality peers` and the like."""

import argparse
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor

import cfgcache
from tests.fixtures.counting import count_flops
from tests.fixtures.peers import PEERS
from tests.fixtures.trained import MODELS, Trained, psnr

from .measure import Ratio, interleaved
from .tables import header, row

STEPS = 40
BUDGETS = (0.75, 0.5, 0.33)
CURVE = (0.75, 0.65, 0.5, 0.4, 0.33, 0.25)
GUIDANCE_CURVE = (0.875, 0.75, 0.65)

Point = tuple[float, float]  # cost, PSNR


def budgeted(model: Trained, stock: Tensor, steps: int, **options: Any) -> Point:
    with cfgcache.enable(model.pipe, **options) as handle:
        images = model.draw(steps)
    return handle.report().spent, psnr(images, stock)


def shortened(model: Trained, stock: Tensor, steps: int, budget: float) -> Point:
    fewer = int(budget * steps + 1e-6)
    return fewer / steps, psnr(model.draw(fewer), stock)


def against_fewer_steps(model: Trained, steps: int, budgets: Iterable[float], predict: str = "all") -> Iterable[str]:
    stock = model.draw(steps)
    for budget in budgets:
        spent, ours = budgeted(model, stock, steps, budget=budget, predict=predict)
        note = f" (spent {spent:.2f})" if spent > budget else ""
        yield f"{ours:.1f} / {shortened(model, stock, steps, spent)[1]:.1f}{note}"


def schedulers(options: argparse.Namespace) -> None:
    """Each cell is the budget's PSNR, then that of fewer steps."""
    header("Model", "Scheduler", *BUDGETS)
    for name in options.models:
        model = Trained(name, options.images, dtype=getattr(torch, options.dtype))
        for scheduler in options.schedulers or model.schedulers:
            with model.using(scheduler):
                row(MODELS[name], scheduler, *against_fewer_steps(model, STEPS, BUDGETS))


def hard(options: argparse.Namespace) -> None:
    """The same where few steps run in full: in a short run, and with predict="guidance"."""
    header("Model", "Scheduler", "20 steps, 0.75", "20 steps, 0.5", "guidance, 0.75", "guidance, 0.65")
    for name in options.models:
        model = Trained(name, options.images, dtype=getattr(torch, options.dtype))
        for scheduler in (next(iter(model.schedulers)), "UniPC"):
            with model.using(scheduler):
                short = against_fewer_steps(model, 20, (0.75, 0.5))
                row(MODELS[name], scheduler, *short, *against_fewer_steps(model, STEPS, (0.75, 0.65), "guidance"))


def peer_point(apply: Callable[[Any], None], stock: Tensor, stock_flops: int, dtype: torch.dtype) -> Point:
    model = Trained("flow", len(stock), dtype=dtype)
    apply(model.pipe)
    latents: list[Tensor] = []
    flops = count_flops(lambda: latents.append(model.latents(STEPS)))
    return flops / stock_flops, psnr(model.decode(latents[0]), stock)


def peers(options: argparse.Namespace) -> None:
    """PSNR against cost for every method. A peer's cost is its share of stock's FLOPs."""
    header("Model", "Method", "Cost: PSNR")
    panels = {}
    for name in options.models:
        model = Trained(name, options.images, dtype=getattr(torch, options.dtype))
        stock = model.draw(STEPS)
        curves = panels[MODELS[name]] = {
            "cfgcache": [budgeted(model, stock, STEPS, budget=budget) for budget in CURVE],
            'cfgcache, predict="guidance"': [
                budgeted(model, stock, STEPS, budget=budget, predict="guidance") for budget in GUIDANCE_CURVE
            ],
            "fewer steps": [shortened(model, stock, STEPS, budget) for budget in CURVE],
        }
        if name == "flow":  # none of the peers takes a UNet as shipped
            flops = count_flops(partial(model.latents, STEPS))
            curves |= {
                peer: [peer_point(apply, stock, flops, model.vae.dtype) for apply in PEERS[peer]] for peer in PEERS
            }
        for method, points in curves.items():
            row(MODELS[name], method, ", ".join(f"{cost:.2f}: {value:.1f}" for cost, value in sorted(points)))
    if options.plot:
        plot(panels, options.plot)


def plot(panels: dict[str, dict[str, list[Point]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(panels), 4.8), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axis, (title, curves) in zip(axes, panels.items(), strict=True):
        for method, points in curves.items():
            style = {"linewidth": 2.5, "zorder": 3} if method == "cfgcache" else {"linewidth": 1}
            axis.plot(*zip(*sorted(points), strict=True), marker=".", label=method, **style)
        axis.set(title=title, xlabel="cost, as a share of stock's")
        axis.grid(alpha=0.3)
    axes[0].set_ylabel("PSNR against stock, dB")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def time(options: argparse.Namespace) -> None:
    """Time as a share of stock's, without decoding: the median of the rounds, and their range."""
    header("Model", *BUDGETS)
    for name in options.models:
        model = Trained(name, options.images, dtype=getattr(torch, options.dtype))
        stock = partial(model.latents, STEPS)

        def ours(budget: float, pipe: Any = model.pipe, call: Any = stock) -> None:
            with cfgcache.enable(pipe, budget=budget):
                call()

        ours(0.25)  # warms up
        calls = {"stock": stock} | {str(budget): partial(ours, budget) for budget in BUDGETS}
        times = interleaved(calls, options.rounds)
        row(MODELS[name], *(Ratio(times[str(budget)], times["stock"]) for budget in BUDGETS))


def silence() -> None:
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    warnings.simplefilter("ignore", UserWarning)  # the tables give what was spent, and who won


def main() -> None:
    tables = {table.__name__: table for table in (peers, schedulers, hard, time)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--images", "--pictures", type=int, default=16)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--schedulers", nargs="+", help="for `schedulers`; default: all")
    parser.add_argument("--rounds", type=int, default=5, help="for `time`")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="for `peers`; needs matplotlib")
    options = parser.parse_args()

    silence()
    tables[options.table](options)


if __name__ == "__main__":
    main()
