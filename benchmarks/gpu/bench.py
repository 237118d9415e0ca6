"""What every part is given: the device, its share of the time, and a record that is saved as it grows."""

import gc
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from ..measure import Call, interleaved
from .results import Record, Results

LIBRARIES = ("cfgcache", "torch", "triton", "diffusers", "transformers", "cache-dit")
STOP_SECONDS = 570  # a compiler cannot be asked to stop, so a part that is still running is killed

Rows = Iterator[dict[str, Any]]
Plan = Mapping[str, Callable[[], Iterable[dict[str, Any]]]]  # measurements by label


class Bench:
    def __init__(self, part: str, results: Results, seconds: float, tiny: bool) -> None:
        self.tiny = tiny
        self.device = "cpu" if tiny else "cuda"
        self._part = part
        self._results = results
        self._label = ""
        self._end = self._deadline = time.monotonic() + seconds
        self._least = seconds / 10  # for the rounds, however long a compiler took before them
        self.record = Record(_machine(tiny))
        self._save()

    def run(self, plan: Plan) -> None:
        """Each measurement gets an equal share of the time that is left."""
        for index, (label, measure) in enumerate(plan.items()):
            now = time.monotonic()
            if index and now > self._end:
                self.skip(label, "the part ran out of time; raise --seconds")
                continue
            self._label = label
            self._deadline = now + (self._end - now) / (len(plan) - index)
            with self.recording_errors(label):
                for row in measure():
                    self.record.rows.append(row)
                    self._save()
            print(f"  {label}: {time.monotonic() - now:.1f} s", flush=True)
            if not self.tiny:
                torch.compiler.reset()  # frees the CUDA graphs' memory
                gc.collect()
                torch.cuda.empty_cache()

    def time(self, calls: Mapping[str, Call], rounds: int) -> dict[str, list[float]]:
        """Calls that are already warm, for fewer rounds if time is short."""
        deadline = max(self._deadline, time.monotonic() + self._least)
        times = self.record.seconds[self._label] = interleaved(calls, 1 if self.tiny else rounds, deadline)
        return times

    def compiler(self, mode: str) -> dict[str, Any]:
        """Keywords for `torch.compile`. Tiny runs trace the same graphs, and generate no code."""
        config = torch._dynamo.config
        # The contenders share one limit on graphs, past which one would be timed eagerly, unnoticed.
        config.recompile_limit = 64
        config.fail_on_recompile_limit_hit = True
        return {"dynamic": False} | ({"backend": "eager", "mode": None} if self.tiny else {"mode": mode})

    def skip(self, label: str, reason: str) -> None:
        self.record.skipped[label] = reason
        self._save()

    @contextmanager
    def recording_errors(self, label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a compiler, a driver or another library may raise anything
            self.record.errors[label] = f"{type(error).__name__}: {str(error).strip()}\n{traceback.format_exc()}"
            traceback.print_exc(limit=-3, file=sys.stdout)
        self._save()

    def _save(self) -> None:
        self._results.save(self._part, self.record)


def goal(words: str, met: bool) -> str:
    return f"{words}: {'met' if met else 'missed'}"


@cache
def _machine(tiny: bool) -> dict[str, str]:
    machine = {"device": "CPU (tiny models, so the figures mean nothing)" if tiny else torch.cuda.get_device_name()}
    for library in LIBRARIES:
        try:
            machine[library] = version(library)
        except PackageNotFoundError:
            machine[library] = "not installed"
    return machine | {"CUDA": str(torch.version.cuda)}
