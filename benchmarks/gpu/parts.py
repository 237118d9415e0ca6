"""The parts by name, and how one is run."""

import multiprocessing
import warnings
from importlib import import_module
from typing import Any, NamedTuple

import cfgcache

from .bench import STOP_SECONDS, Bench
from .results import Record, Results


class Part(NamedTuple):
    about: str
    plan: str  # "module.function", which returns the measurements; imported late, as some parts need only torch
    arguments: tuple[Any, ...] = ()


PARTS = {
    "check": Part("`cfgcache check`", "commands.check"),
    "tests": Part("`pytest -m gpu`", "commands.tests"),
    "waits": Part("the waits for the GPU that cfgcache adds to a steady step", "waits.plan"),
    "exact": Part(
        "the exact mode where it has least to gain: SDXL, PixArt, Sana and SD 1.5",
        "exact.plan",
        (40, "SD 1.5", "Sana", "PixArt", "SDXL"),  # the last gets the time that the others leave
    ),
    "exact-large": Part(
        "the exact mode on OmniGen, LTX, Wan, Flux and Qwen-Image",
        "exact.plan",
        (5, "OmniGen", "LTX", "Wan", "Flux", "Qwen-Image"),
    ),
    **{
        f"budget-{model.lower()}{'-compiled' if compiled else ''}": Part(
            f"{model}'s time at budgets of 0.5 and 0.33{', with compiled blocks' if compiled else ''}",
            "budget.plan",
            (model, compiled),
        )
        for model in ("Flux", "Qwen-Image", "SDXL", "Wan")
        for compiled in (False, True)
    },
    "peers": Part("`budget-flux`, beside other caches that run as many passes", "budget.plan", ("Flux", False, True)),
    "offload-flux": Part("Flux under group and sequential offload", "offload.plan", ("Flux",)),
    "offload-qwen-image": Part("the same for Qwen-Image", "offload.plan", ("Qwen-Image",)),
    "attention": Part("each backend and padded SDPA, on ragged shapes", "attention.plan"),
    "generate": Part("guided `generate` on Llama 1B and 8B", "generate.plan", (False,)),
    "generate-compiled": Part("the same with a static cache and CUDA graphs", "generate.plan", (True,)),
    "graphs-sana": Part("Sana under CUDA graphs, with cfgcache and without", "graphs.plan", ("Sana", True, False)),
    "graphs-pixart": Part("the same for PixArt", "graphs.plan", ("PixArt", True, False)),
    "graphs-sdxl": Part("SDXL under CUDA graphs, with cfgcache", "graphs.plan", ("SDXL", True)),
    "graphs-sdxl-stock": Part("the same without, since each compiles for minutes", "graphs.plan", ("SDXL", False)),
}
# Tracing is most of a tiny run, so unless parts are named, it traces only these.
TRACED = ("budget-sdxl-compiled", "generate-compiled", "graphs-sana")


def run(name: str, results: Results, seconds: float, tiny: bool) -> None:
    warnings.simplefilter("ignore", cfgcache.FallbackWarning)  # the tables give the fallbacks
    bench = Bench(name, results, seconds, tiny)
    module, _, function = PARTS[name].plan.partition(".")
    with bench.recording_errors("set-up"):
        plan = getattr(import_module(f".{module}", __package__), function)
        bench.run(plan(bench, *PARTS[name].arguments))


def run_isolated(name: str, results: Results, seconds: float, tiny: bool = False) -> None:
    """In a process of its own, since after an illegal access a GPU fails every call of that process."""
    results.save(name, Record())
    process = multiprocessing.get_context("spawn").Process(target=run, args=(name, results, seconds, tiny))
    process.start()
    try:
        process.join(STOP_SECONDS)
        status = process.exitcode
    finally:
        process.kill()
        process.join()
    if status != 0:
        record = results.load(name)
        record.errors["process"] = f"killed after {STOP_SECONDS} s" if status is None else f"exit status {status}"
        results.save(name, record)
