"""What `compare` measured, as a table and as JSON."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cfgcache.budget.psnr import MAX_PSNR, decibels, mean_psnr
from cfgcache.cli import table
from cfgcache.context import Options
from cfgcache.report import Report

from .sheet import GAIN, Column, save_sheet

SLACK = 0.02  # by which a run may pass its budget and keep its name
HOW_TO_READ = "PSNR is closeness to stock: over 40 dB looks the same, at 30 fine details move, under 25 objects may."


@dataclass(eq=False)
class Take:
    """One way to draw the samples."""

    name: str
    options: Options | None = None  # None is stock's call
    seconds: float = 0.0  # over the samples, each in its fastest round
    errors: list[float] = field(default_factory=list)  # each sample's mean squared one, for a peak of 1
    distances: list[float] = field(default_factory=list)  # each sample's perceptual one, if asked for
    max_difference: float = 0.0  # in levels of an 8-bit image
    reports: list[Report] = field(default_factory=list)
    warned: set[str] = field(default_factory=set)

    def add(self, seconds: float, difference: np.ndarray) -> None:
        self.seconds += seconds
        self.errors.append(float(np.square(difference).mean(dtype=np.float64)))
        self.max_difference = max(self.max_difference, 255 * float(np.abs(difference).max()))

    @property
    def psnr(self) -> float | None:
        """None if every sample equals stock's."""
        return mean_psnr(map(decibels, self.errors)) if any(self.errors) else None

    @property
    def worst_psnr(self) -> float | None:
        return decibels(max(self.errors)) if any(self.errors) else None

    @property
    def estimates(self) -> list[float]:
        """Each sample's own. A batch has that of its mean error, as its measured PSNR has."""
        batches = (np.array(report.estimated_psnr) for report in self.reports if report.estimated_psnr)
        return [round(decibels(np.mean(10 ** (-batch / 10))), 1) for batch in batches]

    @property
    def perceptual(self) -> float | None:
        return float(np.mean(self.distances)) if self.distances else None

    @property
    def closeness(self) -> str:
        worst = f", worst {self.worst_psnr:.1f}" if self.psnr and len(self.errors) > 1 else ""
        distance = "" if self.perceptual is None else f", perceptual distance {self.perceptual:.2g}"
        return "identical" if self.psnr is None else f"{self.psnr:.1f} dB{worst}{distance}"


@dataclass(eq=False)
class Row:
    """The exact mode, or a lossy one with the shorter stock run of equal cost. It keeps its worst sample."""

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
        sections = [(_title(row), self._columns(row)) for row in self.rows]
        return save_sheet(sections, any(row.is_video for row in self.rows), Path(path))

    def speedup(self, take: Take) -> float:
        return self.stock.seconds / take.seconds

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON. A report is that of the worst sample."""

        def scores(take: Take) -> dict[str, Any]:
            closeness = {"max_difference": take.max_difference, "psnr": take.psnr, "worst_psnr": take.worst_psnr}
            return {"seconds": take.seconds, "speedup": self.speedup(take), **closeness, "perceptual": take.perceptual}

        def summary(row: Row) -> dict[str, Any]:
            worst = {"prompt": row.prompt, "seed": row.seed}
            return scores(row.ours) | {"worst_sample": worst, "report": row.report.to_dict()}

        budgets = [
            {"budget": row.report.budget, "profile": row.report.profile, "spent": row.report.spent, **summary(row)}
            | {"target_psnr": row.report.target_psnr, "estimated_psnr": mean_psnr(row.ours.estimates)}
            | {"fewer_steps": row.fewer and {"steps": row.fewer_steps, **scores(row.fewer)}}
            for row in self.rows[1:]
        ]
        head = {"samples": len(self.stock.errors), "stock": {"seconds": self.stock.seconds}}
        return head | {"exact": summary(self.rows[0]), "budgets": budgets, "notes": self.notes}

    def __repr__(self) -> str:
        exact, count = self.rows[0].ours, len(self.stock.errors)
        head = {
            "stock": f"{self.stock.seconds:.2f} s" + f" for {count} samples" * (count > 1),
            "exact mode": f"{exact.seconds:.2f} s",
            "speed-up": f"{self.speedup(exact):.2f}x",
            "difference": f"at most {exact.max_difference:.2g} of 255 (PSNR: {exact.closeness})",
        }
        report = replace(self.rows[0].report, next_step=None) if self.rows[1:] else self.rows[0].report
        blocks = [table(head), str(report), *map(self._block, self.rows[1:])]
        return "\n\n".join([*blocks, "\n".join([HOW_TO_READ, *self.notes])])

    def _block(self, row: Row) -> str:
        def line(take: Take) -> str:
            return f"{take.name:<17} {take.seconds:.2f} s, {self.speedup(take):.2f}x, PSNR: {take.closeness}"

        report = row.report
        passes = f"spent {report.spent:.3g}: {report.passes} passes run, {report.passes_predicted} predicted"
        details = [passes + f", {report.passes_shrunk} on the conditional branch alone" * bool(report.passes_shrunk)]
        if min(estimates := row.ours.estimates, default=MAX_PSNR) < MAX_PSNR:
            lowest = f", lowest {min(estimates):.1f}" * (len(estimates) > 1)
            details.insert(0, f"its own estimate: {mean_psnr(estimates):.1f} dB{lowest}")
        if report.target_psnr:
            reached = sum(decibels(error) >= report.target_psnr for error in row.ours.errors)
            details.append(f"{reached} of {len(row.ours.errors)} reached the target")
            details += [note for note in report.notes if note not in self.rows[0].report.notes]
        if report.expected_psnr is not None:
            details.append(f"expected {report.expected_psnr:.1f} dB on average")
        if len(row.ours.errors) > 1:
            details.append(f"worst: sample {row.worst + 1}, seed {row.seed}" + f", {row.prompt!r}" * bool(row.prompt))
        if row.fewer and (row.fewer.psnr or MAX_PSNR) > (row.ours.psnr or MAX_PSNR):
            details.append(f"the shorter run below is closer to stock: use num_inference_steps={row.fewer_steps}")
        reasons = dict.fromkeys(reason for each in row.ours.reports for reason in each.fallbacks)
        details += [reason for reason in reasons if reason not in self.rows[0].report.fallbacks]
        return "\n".join(
            [line(row.ours), *(" " * 18 + each for each in details), *map(line, filter(None, [row.fewer]))]
        )

    def _columns(self, row: Row) -> list[Column]:
        shape = row.frames[self.stock].shape
        if row.is_latent or len(shape) < 3 or shape[-1] not in (1, 3, 4):
            raise ValueError(
                f"only images and videos can be drawn, not latents or sound: the output's shape is {shape}"
            )
        (_, stock), *others = ((take, frames.reshape(-1, *shape[-3:])) for take, frames in row.frames.items())
        columns = [Column(f"stock, {self.stock.seconds / len(self.stock.errors):.2f} s", stock)]
        for take, frames in others:
            closeness = f"{decibels(row.errors[take]):.1f} dB" if row.errors[take] else "identical"
            name = _what_ran(row) if take is row.ours else take.name
            columns.append(Column(f"{name}: {closeness}, {self.speedup(take):.2f}x", frames))
            columns.append(Column(f"its difference x{GAIN} (black: none)", frames, stock))
        return columns


def _title(row: Row) -> str:
    count = len(row.ours.errors)
    return f"The worst of {count}, seed {row.seed}: " * (count > 1) + " ".join((row.prompt or "").split())


def _what_ran(row: Row) -> str:
    report, name = row.report, row.ours.name
    if report.spent > report.budget + SLACK:
        return f"spent {report.spent:.2f}"
    if report.profile and "steps predicted" in report.applied:
        return "default rule"
    return name if name.isascii() and len(name) < 17 else "profile"  # the label is narrow
