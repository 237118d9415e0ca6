"""The host's time in the exact mode, over stock's: `python -m benchmarks.host [NAME ...]`.

The models have their real depth, but are so narrow that arithmetic is free. What is left is the work of queueing
kernels, which is all the time that a call takes whenever a GPU keeps up with it.
"""

import argparse
import gc
import inspect
import io
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from diffusers.pipelines import pipeline_utils
from tqdm import tqdm

import cfgcache
from cfgcache.integrations.common import changes
from tests.fixtures.counting import steady_step
from tests.fixtures.joint_pipelines import flux, qwen_image
from tests.fixtures.pipelines import Case, omnigen, pixart, sana, wan

from .building import another, matching
from .measure import Call, Ratio, interleaved
from .tables import show
from .workloads import sd, sdxl

DEEP = {
    "SD 1.5": partial(sd, block_out_channels=(8,) * 4, attention_head_dim=1, layers_per_block=2),
    "SDXL": partial(
        sdxl,
        32,
        block_out_channels=(8,) * 3,
        attention_head_dim=1,
        transformer_layers_per_block=(1, 2, 10),
        layers_per_block=2,
    ),
    "Sana": partial(sana, num_layers=20),
    "PixArt": partial(pixart, num_layers=28),
    "Flux": partial(flux, 32, num_layers=19, num_single_layers=38),
    "Qwen-Image": partial(qwen_image, 32, num_layers=60),
    "Wan": partial(wan, frames=1, slots=12, num_layers=30),
    "OmniGen edit": partial(omnigen, images=1, num_layers=32),
}
SHORT_CALL = 4
LONG_CALL = 30
CALLBACK = "progress"
STEADY = slice(4, -1)  # the first steps plan and compare, and the last may release

Times = dict[str, list[float]]


def step_seconds(calls: Mapping[str, Call]) -> dict[str, list[float]]:
    """The CPU time of each step, while the calls take turns step by step.

    A shared machine's speed drifts within a call, so only neighbouring steps compare well. Each call has a thread,
    and hands over when it updates its progress bar: a callback or a hook would change cfgcache's path.
    """
    names = list(calls)
    times: dict[str, list[float]] = {name: [] for name in names}
    turns = {name: threading.Semaphore(name == names[0]) for name in names}
    own = threading.local()

    def take_turn() -> None:
        turns[own.name].acquire()
        own.start = time.thread_time()

    def hand_over() -> None:
        names.append(names.pop(0))
        turns[names[0]].release()

    def update() -> None:
        times[own.name].append(time.thread_time() - own.start)
        hand_over()
        take_turn()

    def run(name: str) -> None:
        own.name = name
        take_turn()
        try:
            calls[name]()
        finally:
            names.remove(name)
            if names:
                turns[names[0]].release()

    with (
        mock.patch.object(pipeline_utils, "tqdm", lambda **_: nullcontext(SimpleNamespace(update=update))),
        ThreadPoolExecutor(len(calls)) as pool,
    ):
        list(pool.map(run, calls))
    return times


def copies(original: Case, options: Mapping[str, dict[str, Any] | None]) -> dict[str, Case]:
    """Enabled with these options, or left stock by None."""
    cases = {label: another(original) for label in options}
    for label, keywords in options.items():
        if keywords is not None:
            cfgcache.enable(cases[label].pipe, strict=True, **keywords)
    gc.collect()
    return cases


def progress_callback() -> Callable[..., Any]:
    """As an app has: it moves a progress bar, and notes the step."""
    bar = tqdm(file=io.StringIO())
    status = {}

    def callback(*arguments: Any) -> dict[str, Any]:
        bar.update()
        status["step"] = arguments[-3]
        return {}

    return callback


def calls(cases: Mapping[str, Case], steps: int) -> dict[str, Call]:
    def arguments(label: str, case: Case) -> dict[str, Any]:
        is_newer = "callback_on_step_end" in inspect.signature(case.pipe.__call__).parameters
        callback = {"callback_on_step_end" if is_newer else "callback": progress_callback()}
        return {"num_inference_steps": steps, "output_type": "latent", **(callback if label == CALLBACK else {})}

    return {label: partial(case, **arguments(label, case)) for label, case in cases.items()}


def time_calls(original: Case, options: Mapping[str, dict[str, Any] | None], rounds: int) -> tuple[Times, Times]:
    """Returns the times of steady steps, and those of short calls."""
    steps: Times = {label: [] for label in options}
    for index in range(rounds):
        # Where a copy lies in memory, and whose turn it follows, can each bias its time. So both change.
        cases = copies(original, dict(list(options.items())[:: -1 if index % 2 else 1]))
        for label, times in step_seconds(calls(cases, LONG_CALL)).items():
            steps[label] += times[STEADY]
    return steps, interleaved(calls(cases, SHORT_CALL), 6 * rounds, clock=time.thread_time)


def measure(name: str, rounds: int, control: bool) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    original = DEEP[name]()
    with cfgcache.enable(original.pipe, strict=True) as handle:
        original(output_type="latent")
    options: dict[str, dict[str, Any] | None] = {"stock": None, "auto": {}}
    if handle.report().passes_packed:
        options["False"] = {"pack": False}
    if control:
        options["stock again"] = None

    steps, short = time_calls(original, options, rounds)
    counts = {label: steady_step(case, (4, 5)) for label, case in copies(original, options).items()}
    for label in list(options)[1:]:
        yield {
            "Model": name,
            "`pack`": label,
            "Stock ms a step": f"{1e3 * statistics.median(steps['stock']):.1f}",
            "Steady step": Ratio(steps[label], steps["stock"]).with_interval(),
            f"{SHORT_CALL}-step call": Ratio(short[label], short["stock"]).with_interval(),
            "aten operations": f"{counts[label].ops / counts['stock'].ops:.3f}x",
            "Added waits": f"{counts[label].waits - counts['stock'].waits:g}",
        }


def measure_callback(name: str, rounds: int, control: bool) -> Iterator[dict[str, Any]]:
    """cfgcache with a progress callback, over cfgcache with none."""
    torch.manual_seed(0)
    original = DEEP[name]()
    options: dict[str, dict[str, Any] | None] = {"none": {}, CALLBACK: {}}
    if control:
        options["none again"] = {}
    steps, short = time_calls(original, options, rounds)
    with mock.patch.object(changes, "checksum", wraps=changes.checksum) as checksum:
        calls(copies(original, {CALLBACK: {"tables": True}}), SHORT_CALL)[CALLBACK]()
    for label in list(options)[1:]:
        yield {
            "Model": name,
            "Callback": label,
            "Steady step": Ratio(steps[label], steps["none"]).with_interval(),
            f"{SHORT_CALL}-step call": Ratio(short[label], short["none"]).with_interval(),
            "Weight bytes read": sum(x.nbytes for read in checksum.call_args_list for x in read.args[0]),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run the models whose names hold one of these")
    parser.add_argument("--rounds", type=int, default=6, help=f"of one {LONG_CALL}-step call and six short ones")
    parser.add_argument("--control", action="store_true", help="time a second stock too, to show the noise")
    parser.add_argument("--callback", action="store_true", help="time a progress callback against none")
    options = parser.parse_args()
    if not (names := matching(DEEP, options.names)):
        parser.error(f"no such model; there are: {'; '.join(DEEP)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # or each call's thread may keep to a core of another speed
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rows, what = (measure_callback, "A callback over none") if options.callback else (measure, "cfgcache over stock")
    print(f"{what} in CPU time, torch {torch.__version__}: the median, and its 95% interval")
    show(row for name in names for row in rows(name, options.rounds, options.control))


if __name__ == "__main__":
    main()
