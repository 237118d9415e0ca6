"""`psnr=` on streams of calls from an empty store, against the truth: `python -m benchmarks.audits`.

Each call makes one image through `enable(pipe, psnr=...)`, and stock makes it again to score it.
"""

import argparse
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

import cfgcache
from cfgcache.audits.forecast import SLACK
from cfgcache.integrations.common.trees import map_tensors
from tests.fixtures.trained import BATCH, SUBJECTS, each_psnr

from .kept import kept
from .measure import silence
from .tables import show

TARGETS, CALLS, FIRST_SEED = (30, 40), 100, 8000
SHARE = 0.9  # of the images, that the budget in hindsight must get there
MIXED = {"side": (0.75, 1, 2), "steps": (20, 30, 40, 50), "guidance": (2, 4, 7)}  # a side is over the model's own


class Outcome(NamedTuple):
    reached: list[bool]  # for each call that was not audited
    cost: float  # the mean of `spent`
    audits: int
    errors: list[float]  # the true PSNR less the estimate, where there was one


@dataclass
class Stream:
    model: str
    sampler: str | None = None  # None is the model's own
    guidance: float | None = None
    steps: int = 40
    dtype: str = "float32"
    is_mixed: bool = False

    def __str__(self) -> str:
        parts = [SUBJECTS[self.model].title, self.sampler, self.guidance and f"guidance {self.guidance}"]
        parts += [self.steps != 40 and f"{self.steps} steps", self.dtype != "float32" and self.dtype]
        return ", ".join(filter(None, [*parts, self.is_mixed and "mixed"]))

    @cached_property
    def pipe(self) -> Any:
        subject = SUBJECTS[self.model]
        pipe = subject.decoding(subject.fresh())
        if self.sampler:
            vars(pipe)["scheduler"] = subject.using(self.sampler).scheduler
            vars(pipe.scheduler).pop("step", None)  # a patched scheduler is the user's code, and is not run twice
        return pipe.to(dtype=getattr(torch, self.dtype))

    def outcome(self, target: float) -> Outcome:
        def measure() -> tuple[Any, ...]:
            reports: list[cfgcache.Report] = []
            with cfgcache.enable(self.pipe, psnr=target, audits="memory", on_report=reports.append):
                images = self._draw(1)
            psnr = self._psnr(images, 1 if self._depends_on_batch else BATCH)
            plain = [(each, report) for each, report in zip(psnr, reports, strict=True) if not report.measured_psnr]
            reached = [each >= target - SLACK for each, _ in plain]
            errors = [each - report.estimated_psnr[0] for each, report in plain if report.estimated_psnr]
            return reached, fmean(report.spent for report in reports), len(reports) - len(plain), errors

        return Outcome(*kept(measure, "audits", self, target))

    def in_hindsight(self, target: float, near: float) -> float:
        """Returns the cheapest fixed budget that gets nine in ten there, by a search that starts `near` it."""
        misses, reaches = 1, self.steps
        count, stride = min(max(round(near * self.steps), 2), self.steps - 1), 2
        while reaches - misses > 1:
            if np.mean(np.array(self._fixed(count)) >= target - SLACK) >= SHARE:
                reaches, count = count, count - stride
            else:
                misses, count = count, count + stride
            count = count if misses < count < reaches else (misses + reaches) // 2
            stride *= 2
        return reaches / self.steps

    @property
    def _depends_on_batch(self) -> bool:
        """Added noise and narrow roundings do, so their hindsight is from other draws than the stream's."""
        return self.is_mixed or self.dtype != "float32" or "ancestral" in (self.sampler or "")

    def _fixed(self, count: int) -> list[float]:
        def measure() -> list[float]:
            with cfgcache.enable(self.pipe, budget=count / self.steps, audits="memory"):
                images = self._draw(BATCH)
            return self._psnr(images, BATCH)

        return kept(measure, "audits", self, f"{count} steps")

    def _psnr(self, images: list[torch.Tensor], batch: int) -> list[float]:
        stock = kept(lambda: self._draw(batch), "audits", self, f"stock by {batch}")
        return [each_psnr(ours[None], expected[None]).item() for ours, expected in zip(images, stock, strict=True)]

    def _draw(self, batch: int) -> list[torch.Tensor]:
        images: list[torch.Tensor] = []
        calls = SUBJECTS[self.model].calls(CALLS, batch, FIRST_SEED)
        for index, (call, changes) in enumerate(zip(calls, self._changes(), strict=False)):
            torch.manual_seed(FIRST_SEED + index)  # Sana does not hand its generator to every scheduler
            call = map_tensors(lambda embeds: embeds.to(self.pipe.dtype), call)
            images += torch.as_tensor(self.pipe(**call | changes)[0]).float()
        return images

    def _changes(self) -> Iterator[dict[str, Any]]:
        scale = "true_cfg_scale" if self.model == "fashion" else "guidance_scale"
        if not self.is_mixed:
            guidance = {scale: float(self.guidance)} if self.guidance else {}
            yield from itertools.repeat({"num_inference_steps": self.steps, **guidance})
        pick, own_side = (
            random.Random(FIRST_SEED).choice,
            self.pipe.unet.config.sample_size * self.pipe.vae_scale_factor,
        )
        while True:
            side, steps, guidance = (pick(options) for options in MIXED.values())
            sides = dict.fromkeys(("height", "width"), round(side * own_side))
            yield {**sides, "num_inference_steps": steps, scale: float(guidance)}


STREAMS = [
    Stream("fashion", guidance=2),
    Stream("fashion", "UniPC", 4),
    Stream("fashion", guidance=7),
    Stream("fashion", "Euler ancestral", 4),
    Stream("fashion", guidance=4, dtype="bfloat16"),
    Stream("fashion_8_steps", steps=8),
    Stream("fashion_4_steps", steps=4),
    Stream("demo", guidance=4),
    Stream("epsilon", "Euler, Karras", 7),
    Stream("epsilon", "UniPC", 2),
    Stream("epsilon", "Euler ancestral", 7),
    Stream("v_prediction", "Euler, Karras", 4),
    Stream("v_prediction", "UniPC", 7),
    Stream("cifar", steps=20),
    Stream("epsilon", is_mixed=True),
    Stream("v_prediction", "UniPC", is_mixed=True),
]


def rows(streams: list[Stream]) -> Iterator[dict[str, Any]]:
    steady: dict[float, list[tuple[Outcome, float]]] = {target: [] for target in TARGETS}
    for stream in streams:
        row = {"Stream": str(stream)}
        for target in TARGETS:
            outcome = stream.outcome(target)
            hindsight = None if stream.is_mixed else stream.in_hindsight(target, outcome.cost - 0.08)
            steady[target] += [] if hindsight is None else [(outcome, hindsight)]
            row |= _cells(target, [outcome], [] if hindsight is None else [hindsight])
        yield row
    if all(steady.values()):
        row = {"Stream": "**All that are not mixed**"}
        for target, results in steady.items():
            row |= _cells(target, *map(list, zip(*results, strict=True)))
        yield row
        errors = [error for results in steady.values() for outcome, _ in results for error in outcome.errors]
        print(f"\nThe truth less the estimate: mean {fmean(errors):+.1f} dB, standard deviation {np.std(errors):.1f}")


def _cells(target: float, outcomes: list[Outcome], hindsights: list[float]) -> dict[str, str]:
    return {
        f"Reach {target} dB": f"{fmean(each for outcome in outcomes for each in outcome.reached):.0%}",
        f"Cost at {target}": f"{fmean(outcome.cost for outcome in outcomes):.2f}",
        f"Hindsight at {target}": f"{fmean(hindsights):.2f}" if hindsights else "",
        f"Audits at {target}": f"{fmean(outcome.audits for outcome in outcomes):.2g}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    options = parser.parse_args()
    silence()
    show(rows([stream for stream in STREAMS if stream.model in options.models]))


if __name__ == "__main__":
    main()
