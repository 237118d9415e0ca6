"""What `compare` measured, as a table and as JSON."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cfgcache.audits import AuditStore
from cfgcache.audits.forecast import SLACK as TARGET_SLACK
from cfgcache.budget.psnr import MAX_PSNR, decibels, mean_psnr
from cfgcache.cli import table
from cfgcache.context import Context
from cfgcache.files import replace_files
from cfgcache.options import Options
from cfgcache.report import Report

from ..outputs import Outputs, Sound, Video
from ..sound import as_wav
from .sheet import GAIN, Column, sheet_files

SLACK = 0.02  # by which a run may pass its budget and keep its name
HOW_TO_READ = "PSNR is closeness to stock: over 40 dB looks the same, at 30 fine details move, under 25 objects may."
HOW_TO_HEAR = "Sound has its signal-to-noise ratio, and a log-mel distance, which ignores phase: 0 is identical."


@dataclass(eq=False)
class Take:
    """One way to draw the samples."""

    name: str
    options: Options | None = None  # None is stock's call
    seconds: float = 0.0  # over the samples, each in its fastest round
    errors: list[float] = field(default_factory=list)  # each sample's `Output.error`, of its worst output
    errors_by_output: dict[str, list[float]] = field(default_factory=dict)
    measures: dict[str, str] = field(default_factory=dict)  # by output
    log_mel_distances: list[float] = field(default_factory=list)  # each sample's, if it has sound
    distances: list[float] = field(default_factory=list)  # each sample's perceptual one, if asked for
    max_difference: float = 0.0  # in levels of an 8-bit image
    reports: list[Report] = field(default_factory=list)
    warned: set[str] = field(default_factory=set)

    def begin(self, pipe: Any, store: AuditStore, must_audit: bool) -> Context | None:
        """Returns the context of one call, or None for stock's."""
        if self.options is None:
            return None
        context = Context.begin(type(pipe).__name__, self.options, self.warned)
        return replace(context, audit_store=store, must_audit=must_audit)

    def add(self, seconds: float, outputs: Outputs, stock: Outputs) -> None:
        self.seconds += seconds
        for name, output in outputs.items():
            self.measures[name], expected = output.measure, stock[name]
            self.errors_by_output.setdefault(name, []).append(output.error(expected))
            peak = 1 if isinstance(output, Sound) else expected.peak
            difference = 255 * (output.values - expected.values).abs().max().item() / peak
            self.max_difference = max(self.max_difference, difference)
            if isinstance(output, Sound) and isinstance(expected, Sound):
                self.log_mel_distances.append(output.log_mel_distance(expected))
        self.errors.append(max(self.errors_by_output[name][-1] for name in outputs))

    @property
    def psnr(self) -> float | None:
        """None if every sample equals stock's."""
        return _mean(self.errors)

    @property
    def worst_psnr(self) -> float | None:
        return decibels(max(self.errors)) if any(self.errors) else None

    @property
    def estimated_psnr(self) -> float | None:
        """What audits or a profile said beforehand, if any did."""
        estimates = [estimate for report in self.reports for estimate in report.estimated_psnr]
        return mean_psnr(estimates) if estimates else None

    @property
    def perceptual(self) -> float | None:
        return float(np.mean(self.distances)) if self.distances else None

    @property
    def log_mel_distance(self) -> float | None:
        return float(np.mean(self.log_mel_distances)) if self.log_mel_distances else None

    @property
    def closeness(self) -> str:
        parts = []
        for name, errors in self.errors_by_output.items():
            text, measure = "identical", self.measures[name]
            if any(errors):
                text = f"{_mean(errors):.1f} dB" + f", worst {decibels(max(errors)):.1f}" * (len(errors) > 1)
                if measure == Sound.measure:
                    text += f", log-mel distance {self.log_mel_distance:.2g} dB"
                elif self.perceptual is not None:
                    text += f", perceptual distance {self.perceptual:.2g}"
            parts.append(f"{name} " * (len(self.measures) > 1) + f"{measure}: {text}")
        return "; ".join(parts)


@dataclass(eq=False)
class Row:
    """The exact mode, or a lossy one with the shorter stock run of equal cost. It keeps its worst sample."""

    ours: Take
    fewer: Take | None = None
    fewer_steps: int = 0
    worst: int = 0  # its place among the samples
    prompt: str | None = None
    seed: int = 0
    outputs: dict[Take, Outputs] = field(default_factory=dict)  # stock's first

    @property
    def report(self) -> Report:
        return self.ours.reports[self.worst]


@dataclass(repr=False)
class Comparison:
    stock: Take
    rows: list[Row]  # the exact mode's first
    notes: list[str]

    @property
    def drawable(self) -> list[str]:
        return [name for name, each in self.rows[0].outputs[self.stock].items() if each.frames(each) is not None]

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Draws each row's worst sample, and returns the files. Video also gets a .webp, and sound a .wav each.

        If one cannot be written, every earlier file stays as it was.
        """
        stock, path = self.rows[0].outputs[self.stock], Path(path)
        if not (drawn := self.drawable):
            raise ValueError("only images, video and sound can be drawn, not latents or other numbers")
        sections = [(_title(row), self._columns(row, name)) for row in self.rows for name in drawn]
        files = sheet_files(sections, any(isinstance(output, Video) for output in stock.values()), path)
        for number, row in enumerate(self.rows, 1):
            for label, outputs in zip(("stock", "cfgcache", "fewer-steps"), row.outputs.values(), strict=False):
                for clips in (output for output in outputs.values() if isinstance(output, Sound)):
                    wav = path.with_name(f"{path.stem}.{number}.{label}.wav")
                    files[wav] = as_wav(np.concatenate(clips.values.numpy(), 1), clips.rate)
        replace_files(files)
        return list(files)

    def speedup(self, take: Take) -> float:
        return self.stock.seconds / take.seconds

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON. A report is that of the worst sample."""

        def scores(take: Take) -> dict[str, Any]:
            closeness = {"max_difference": take.max_difference, "psnr": take.psnr, "worst_psnr": take.worst_psnr}
            closeness |= {"perceptual": take.perceptual, "log_mel_distance": take.log_mel_distance}
            outputs = {name: {take.measures[name].lower(): _mean(x)} for name, x in take.errors_by_output.items()}
            return {"seconds": take.seconds, "speedup": self.speedup(take), **closeness, "outputs": outputs}

        def summary(row: Row) -> dict[str, Any]:
            worst = {"prompt": row.prompt, "seed": row.seed}
            return scores(row.ours) | {"worst_sample": worst, "report": row.report.to_dict()}

        budgets = [
            {"budget": row.report.budget, "profile": row.report.profile, "spent": row.report.spent, **summary(row)}
            | {"target_psnr": row.report.target_psnr, "estimated_psnr": row.ours.estimated_psnr}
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
            "difference": f"at most {exact.max_difference:.2g} of 255 ({exact.closeness})",
        }
        report = replace(self.rows[0].report, next_step=None) if self.rows[1:] else self.rows[0].report
        legend = [{"PSNR": HOW_TO_READ, "SNR": HOW_TO_HEAR}[each] for each in dict.fromkeys(exact.measures.values())]
        blocks = [table(head), str(report), *map(self._block, self.rows[1:])]
        return "\n\n".join([*blocks, "\n".join([*legend, *self.notes])])

    def _block(self, row: Row) -> str:
        def line(take: Take) -> str:
            return f"{take.name:<17} {take.seconds:.2f} s, {self.speedup(take):.2f}x, {take.closeness}"

        report = row.report
        passes = f"spent {report.spent:.3g}: {report.passes} passes run, {report.passes_predicted} predicted"
        details = [passes + f", {report.passes_shrunk} on the conditional branch alone" * bool(report.passes_shrunk)]
        if report.target_psnr:
            reached = sum(decibels(error) >= report.target_psnr - TARGET_SLACK for error in row.ours.errors)
            details.append(f"{reached} of {len(row.ours.errors)} reached the target, to within {TARGET_SLACK:g} dB")
            if report.audits:
                details.append(f"its steps were chosen by {report.audits} measured images, whose time is left out")
            details += [note for note in report.notes if note not in self.rows[0].report.notes]
        if report.expected_psnr is not None:
            outputs = [f"{name} {psnr:.1f}" for name, psnr in report.expected_psnr_by_output.items()]
            each = f" ({', '.join(outputs)})" * (len(outputs) > 1)
            details.append(f"expected {report.expected_psnr:.1f} dB on average{each}")
        if len(row.ours.errors) > 1:
            details.append(f"worst: sample {row.worst + 1}, seed {row.seed}" + f", {row.prompt!r}" * bool(row.prompt))
        if row.fewer and (row.fewer.psnr or MAX_PSNR) > (row.ours.psnr or MAX_PSNR):
            details.append(f"the shorter run below is closer to stock: use num_inference_steps={row.fewer_steps}")
        reasons = dict.fromkeys(reason for each in row.ours.reports for reason in each.fallbacks)
        details += [reason for reason in reasons if reason not in self.rows[0].report.fallbacks]
        return "\n".join(
            [line(row.ours), *(" " * 18 + each for each in details), *map(line, filter(None, [row.fewer]))]
        )

    def _columns(self, row: Row, name: str) -> list[Column]:
        (_, stock), *others = ((take, outputs[name]) for take, outputs in row.outputs.items())
        expected = stock.frames(stock)
        assert expected is not None
        columns = [Column(f"stock, {self.stock.seconds / len(self.stock.errors):.2f} s", expected)]
        for take, output in others:
            closeness = f"{decibels(error):.1f} dB" if (error := output.error(stock)) else "identical"
            label, frames = _what_ran(row) if take is row.ours else take.name, output.frames(stock)
            assert frames is not None
            columns.append(Column(f"{label}: {closeness}, {self.speedup(take):.2f}x", frames))
            columns.append(Column(f"its difference x{GAIN} (black: none)", frames, expected))
        return columns


def _mean(errors: list[float]) -> float | None:
    return mean_psnr(map(decibels, errors)) if any(errors) else None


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
