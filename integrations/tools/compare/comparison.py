"""What `compare` measured, as a table and as JSON."""

import dataclasses
import os
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cfgcache.budget.fitting import decibels
from cfgcache.cli import table
from cfgcache.context import Options
from cfgcache.report import Report

HOW_TO_READ = "PSNR is closeness to stock: over 40 dB looks the same, at 30 fine details move, under 25 objects may."


@dataclass(eq=False)
class Take:
    """One way to draw the samples."""

    name: str
    options: Options | None = None  # None is stock's call
    seconds: float = 0.0  # over the samples, each in its fastest round
    errors: list[float] = field(default_factory=list)  # each sample's mean squared one, for a peak of 1
    max_difference: float = 0.0  # in levels of an 8-bit image
    reports: list[Report] = field(default_factory=list)
    warned: set[str] = field(default_factory=set)

    def add(self, seconds: float, difference: np.ndarray) -> None:
        self.seconds += seconds
        self.errors.append(float(np.square(difference).mean(dtype=np.float64)))
        self.max_difference = max(self.max_difference, 255 * float(np.abs(difference).max()))

    @property
    def psnr(self) -> float | None:
        """The mean in dB, without samples that equal stock's, as blanked ones do. None if all do."""
        return statistics.fmean(decibels(error) for error in self.errors if error) if any(self.errors) else None

    @property
    def worst_psnr(self) -> float | None:
        return decibels(max(self.errors)) if any(self.errors) else None

    @property
    def closeness(self) -> str:
        worst = f", worst {self.worst_psnr:.1f}" if self.psnr and len(self.errors) > 1 else ""
        return "identical" if self.psnr is None else f"{self.psnr:.1f} dB{worst}"


@dataclass(eq=False)
class Row:
    """The exact mode, or a budget or profile with the shorter stock run of equal cost. It keeps its worst sample."""

    ours: Take
    fewer: Take | None = None
    fewer_steps: int = 0
    worst: int = 0  # its place among the samples
    prompt: str | None = None
    seed: int = 0
    frames: dict[Take, np.ndarray] = field(default_factory=dict)  # stock's first
    errors: dict[Take, float] = field(default_factory=dict)
    is_video: bool = False
    is_latent: bool = False

    @property
    def report(self) -> Report:
        return self.ours.reports[self.worst]


@dataclass(repr=False)
class Comparison:
    stock: Take
    rows: list[Row]  # the exact mode's first
    notes: list[str]

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Draws each row's worst sample, and returns the files. A video also gets an animation, as a .webp."""
        from .sheet import save_sheet

        return save_sheet(self, Path(path))

    def speedup(self, take: Take) -> float:
        return self.stock.seconds / take.seconds

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON. A report is that of the worst sample."""

        def scores(take: Take) -> dict[str, Any]:
            closeness = {"max_difference": take.max_difference, "psnr": take.psnr, "worst_psnr": take.worst_psnr}
            return {"seconds": take.seconds, "speedup": self.speedup(take), **closeness}

        def summary(row: Row) -> dict[str, Any]:
            worst = {"prompt": row.prompt, "seed": row.seed}
            return scores(row.ours) | {"worst_sample": worst, "report": dataclasses.asdict(row.report)}

        exact = summary(self.rows[0])
        budgets = [
            {"budget": row.report.budget, "profile": row.report.profile, "spent": row.report.spent, **summary(row)}
            | {"fewer_steps": row.fewer and {"steps": row.fewer_steps, **scores(row.fewer)}}
            for row in self.rows[1:]
        ]
        seconds = {"stock_seconds": self.stock.seconds, "cfgcache_seconds": exact.pop("seconds")}
        return seconds | exact | {"samples": len(self.stock.errors), "budgets": budgets, "notes": self.notes}

    def __repr__(self) -> str:
        exact, count = self.rows[0].ours, len(self.stock.errors)
        head = {
            "stock": f"{self.stock.seconds:.2f} s" + f" for {count} samples" * (count > 1),
            "cfgcache": f"{exact.seconds:.2f} s",
            "speed-up": f"{self.speedup(exact):.2f}x",
            "difference": f"at most {exact.max_difference:.2g} of 255 (PSNR: {exact.closeness})",
        }
        blocks = [table(head), str(self.rows[0].report), *map(self._block, self.rows[1:])]
        return "\n\n".join([*blocks, "\n".join([HOW_TO_READ, *self.notes])])

    def _block(self, row: Row) -> str:
        def line(take: Take) -> str:
            return f"{take.name:<17} {take.seconds:.2f} s, {self.speedup(take):.2f}x, PSNR: {take.closeness}"

        report = row.report
        passes = f"spent {report.spent:.3g}: {report.passes} passes run, {report.passes_predicted} predicted"
        details = [passes + f", {report.passes_shrunk} on the conditional branch alone" * bool(report.passes_shrunk)]
        if report.expected_psnr is not None:
            details.append(f"expected {report.expected_psnr:.1f} dB on average")
        if len(row.ours.errors) > 1:
            details.append(f"worst: sample {row.worst + 1}, seed {row.seed}" + f", {row.prompt!r}" * bool(row.prompt))
        reasons = dict.fromkeys(reason for each in row.ours.reports for reason in each.fallbacks)
        details += [reason for reason in reasons if reason not in self.rows[0].report.fallbacks]
        return "\n".join(
            [line(row.ours), *(" " * 18 + each for each in details), *map(line, filter(None, [row.fewer]))]
        )
