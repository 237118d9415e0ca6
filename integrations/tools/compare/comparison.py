"""Holds what `compare` measured, and gives it as a table, as a sheet and as JSON."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cfgcache.audits import AuditStore
from cfgcache.audits.forecast import SLACK as TARGET_SLACK
from cfgcache.budget.psnr import MAX_PSNR, decibels, mean_psnr
from cfgcache.context import Context
from cfgcache.files import replace_files
from cfgcache.options import Options
from cfgcache.report import Report, by_output, counted, describe_passes, table

from ..outputs import Images, Output, Outputs, Sound, Video
from ..sound import as_wav
from ..wording import HOW_TO_READ, LOOKS_THE_SAME, as_keywords, verdict
from .sheet import GAIN, Column, sheet_files

SLACK = 0.02  # by which a run may pass its budget and keep its name
ONLY_ROUNDING = 60  # dB, at which an 8-bit image is off by a quarter of a level on average
FASTER = 1.05  # the least ratio of two times that is more than the noise of timing
HOW_TO_HEAR = "Sound has its signal-to-noise ratio, and a log-mel distance, which ignores phase: 0 is identical."


@dataclass(eq=False)
class Take:
    """A take is one way to draw the samples."""

    name: str
    options: Options | None = None  # None is stock's call
    profile_path: str | None = None
    seconds: float = 0.0  # over the samples, each in its fastest round
    errors: list[float] = field(default_factory=list)  # each sample's `Output.error`, of its worst output
    errors_by_output: dict[str, list[float]] = field(default_factory=dict)
    kinds: dict[str, type[Output]] = field(default_factory=dict)  # by output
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
            self.kinds[name] = type(output)
            expected = stock[name]
            self.errors_by_output.setdefault(name, []).append(output.error(expected))
            peak = 1 if isinstance(output, Sound) else expected.peak
            difference = 255 * (output.values - expected.values).abs().max().item() / peak
            self.max_difference = max(self.max_difference, difference)
            if isinstance(output, Sound) and isinstance(expected, Sound):
                self.log_mel_distances.append(output.log_mel_distance(expected))
        self.errors.append(max(self.errors_by_output[name][-1] for name in outputs))

    @property
    def psnr(self) -> float | None:
        """The mean is None if every sample equals stock's."""
        return _mean(self.errors)

    @property
    def worst_psnr(self) -> float | None:
        return decibels(max(self.errors)) if any(self.errors) else None

    @property
    def estimated_psnr(self) -> float | None:
        """This is what audits or a profile said beforehand, if any did."""
        estimates = [estimate for report in self.reports for estimate in report.estimated_psnr]
        return mean_psnr(estimates) if estimates else None

    @property
    def perceptual(self) -> float | None:
        return float(np.mean(self.distances)) if self.distances else None

    @property
    def log_mel_distance(self) -> float | None:
        return float(np.mean(self.log_mel_distances)) if self.log_mel_distances else None

    @property
    def predicts(self) -> bool:
        return any(report.passes_predicted or report.passes_shrunk for report in self.reports)

    @property
    def is_of_images(self) -> bool:
        return all(issubclass(kind, Images) for kind in self.kinds.values())

    @property
    def is_the_same(self) -> bool:
        """It is the same as stock if nothing was approximated, and rounding has not grown to where it could show."""
        is_exact = bool(self.reports) and all(report.exact for report in self.reports)
        return not any(self.errors) or (is_exact and decibels(max(self.errors)) >= ONLY_ROUNDING)

    @property
    def closeness(self) -> str:
        """The words go by the worst sample."""
        if self.is_the_same:
            return "the same, up to rounding" if any(self.errors) else "identical"
        if len(self.kinds) == 1:
            return self._closeness_of(*self.kinds)
        return "; ".join(f"{name}: {self._closeness_of(name)}" for name in self.kinds)

    @property
    def keywords(self) -> str:
        """These are the keywords of `enable` that run it, as Python."""
        assert self.options
        settings = {}
        for name in ("psnr", "budget", "predict", "backend", "kv_bits"):
            if getattr(self.options, name) != getattr(Options, name):
                settings[name] = getattr(self.options, name)
        if not self.options.profile:
            return as_keywords(settings)
        settings.pop("budget", None)
        profile = repr(self.profile_path) if self.profile_path else "profile"
        return ", ".join(filter(None, [f"profile={profile}", as_keywords(settings)]))

    def _closeness_of(self, name: str) -> str:
        errors = self.errors_by_output[name]
        kind = self.kinds[name]
        if not any(errors):
            return "identical"
        worst = decibels(max(errors))
        figures = [f"{kind.measure} {_mean(errors):.1f} dB"]
        if len(errors) > 1:
            figures.append(f"worst {worst:.1f}")
        if kind is Sound:
            figures.append(f"log-mel distance {self.log_mel_distance:.2g} dB")
        elif self.perceptual is not None:
            figures.append(f"perceptual distance {self.perceptual:.2g}")
        return f"{verdict(worst)} ({', '.join(figures)})" if issubclass(kind, Images) else ", ".join(figures)


@dataclass(eq=False)
class Row:
    """A row is the exact mode, or a lossy one with the shorter stock run of equal cost. It keeps its worst sample."""

    ours: Take
    fewer: Take | None = None
    fewer_steps: int = 0
    is_shorter: bool = False  # whether `fewer` took fewer steps than stock, which it does not where nothing was saved
    worst: int = 0  # its place among the samples
    prompt: str | None = None
    seed: int = 0
    outputs: dict[Take, Outputs] = field(default_factory=dict)  # stock's first

    @property
    def report(self) -> Report:
        return self.ours.reports[self.worst]

    @property
    def shorter(self) -> Take | None:
        return self.fewer if self.is_shorter else None

    @property
    def is_beaten(self) -> bool:
        """A row is beaten if stock with fewer steps comes closer at the same cost."""
        return self.shorter is not None and (self.shorter.psnr or MAX_PSNR) > (self.ours.psnr or MAX_PSNR)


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
        stock = self.rows[0].outputs[self.stock]
        path = Path(path)
        if not self.drawable:
            raise ValueError("only images, video and sound can be drawn, not latents or other numbers")
        files = sheet_files(self.sections(), any(isinstance(output, Video) for output in stock.values()), path)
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
        """Returns the figures, ready for JSON. A report is that of the worst sample."""

        def scores(take: Take) -> dict[str, Any]:
            closeness = {"max_difference": take.max_difference, "psnr": take.psnr, "worst_psnr": take.worst_psnr}
            closeness |= {"perceptual": take.perceptual, "log_mel_distance": take.log_mel_distance}
            outputs = {name: {take.kinds[name].measure.lower(): _mean(x)} for name, x in take.errors_by_output.items()}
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

    def sections(self) -> list[tuple[str, list[Column]]]:
        """Returns the title and the labelled columns of each row of the sheet."""
        return [(_title(row), self._columns(row, name)) for row in self.rows for name in self.drawable]

    def next_steps(self) -> list[str]:
        """Returns only advice that would change something: a faster way to a result that is close enough."""
        exact, *lossy = self.rows
        tried = [row for row in lossy if row.ours.predicts]
        close: dict[Take, str] = {}
        for row in tried:
            target = row.report.target_psnr
            take = row.shorter if row.shorter and row.is_beaten else row.ours
            least = target - TARGET_SLACK if target else LOOKS_THE_SAME
            if (target or take.is_of_images) and (take.worst_psnr or MAX_PSNR) >= least:
                how = _enable(take) if take is row.ours else f"num_inference_steps={row.fewer_steps}, with no budget,"
                close[take] = f"{how} was the fastest that {f'reached {target:g} dB' if target else 'looks the same'}"
        if close:
            best = min(close, key=lambda take: take.seconds)
            if best.seconds * FASTER <= min(self.stock.seconds, exact.ours.seconds):
                return [close[best]]
        steps = []
        if exact.report.applied and self.speedup(exact.ours) >= FASTER:
            steps.append(f"{_enable(exact.ours)} gives the speed of {exact.ours.name}")
        if tried and not close and exact.ours.is_of_images:
            has_profile = any(row.report.profile for row in tried)
            remedy = "calibrate at a higher budget" if has_profile else "try a higher budget, or calibrate a profile"
            steps.append(f"if the sheet shows too much change, {remedy}")
        if not lossy and exact.report.next_step:
            steps.append(exact.report.next_step)
        return steps

    def __repr__(self) -> str:
        exact = self.rows[0]
        details = {
            exact.ours.name: [*exact.report.applied, f"passes: {describe_passes(exact.report)}"],
            "left on stock": exact.report.fallbacks,
            "note": exact.report.notes,
            **{row.ours.name: self._details(row) for row in self.rows[1:]},
        }
        measures = dict.fromkeys(kind.measure for kind in exact.ours.kinds.values())
        legend = [HOW_TO_HEAR if measure == Sound.measure else HOW_TO_READ for measure in measures]
        blocks = [self._summary(), table({"try next": self.next_steps()}), table(details)]
        return "\n\n".join([*filter(None, blocks), "\n".join([*legend, *self.notes])])

    def _summary(self) -> str:
        count = len(self.stock.errors)
        lines = [("", f"{'time':>9}{'speed':>9}   result")]
        samples = f"{'':12}for {count} samples" if count > 1 else ""
        lines.append(("stock", f"{self.stock.seconds:7.2f} s{samples}"))
        for row in self.rows:
            for take in filter(None, [row.ours, row.shorter]):
                name = take.name if take is row.ours else f"  or {take.name}"
                lines.append((name, f"{take.seconds:7.2f} s{self.speedup(take):8.2f}x   {take.closeness}"))
        width = max(15, *(len(name) for name, _ in lines))
        return "\n".join(f"{name:<{width}}{figures}" for name, figures in lines)

    def _details(self, row: Row) -> list[str]:
        report = row.report
        exact = self.rows[0].report
        details = [f"spent {report.spent:.3g} of stock's passes: {describe_passes(report)}"]
        if not row.ours.predicts:
            details = ["nothing was predicted, so it saves no more than the exact mode"]
        if report.target_psnr:
            reached = sum(decibels(error) >= report.target_psnr - TARGET_SLACK for error in row.ours.errors)
            details.append(f"{reached} of {len(row.ours.errors)} reached the target, to within {TARGET_SLACK:g} dB")
            if report.audits:
                images = counted(report.audits, "measured image")
                details.append(f"its steps were chosen by {images}, whose time is left out")
        if report.target_psnr or not row.ours.predicts:
            details += [note for note in report.notes if note not in exact.notes]
        if report.expected_psnr is not None:
            details.append(
                f"expected {report.expected_psnr:.1f} dB on average{by_output(report.expected_psnr_by_output)}"
            )
        if len(row.ours.errors) > 1 and not row.ours.is_the_same:
            worst = f"worst: sample {row.worst + 1}, seed {row.seed}"
            details.append(f"{worst}, {row.prompt!r}" if row.prompt else worst)
        if row.is_beaten:
            details.append(f"a shorter run is closer to stock at this cost: use num_inference_steps={row.fewer_steps}")
        reasons = dict.fromkeys(reason for each in row.ours.reports for reason in each.fallbacks)
        return details + [reason for reason in reasons if reason not in exact.fallbacks]

    def _columns(self, row: Row, name: str) -> list[Column]:
        stock = row.outputs[self.stock][name]
        expected = stock.frames(stock)
        assert expected is not None
        columns = [Column(("stock", f"{self.stock.seconds / len(self.stock.errors):.2f} s"), expected)]
        for take in (each for each in (row.ours, row.shorter) if each in row.outputs and each):
            output = row.outputs[take][name]
            frames = output.frames(stock)
            assert frames is not None
            psnr = decibels(output.error(stock))
            if take.is_the_same or psnr == MAX_PSNR:
                closeness = "the same as stock"
            elif isinstance(output, Images):
                closeness = f"{verdict(psnr)} ({psnr:.1f} dB)"
            else:
                closeness = f"{output.measure} {psnr:.1f} dB"
            label = _what_ran(row) if take is row.ours else take.name
            columns.append(Column((f"{label}: {self.speedup(take):.2f}x the speed", closeness), frames))
            columns.append(Column((f"its difference, {GAIN}x brighter", "black is no change"), frames, expected))
        return columns


def _enable(take: Take) -> str:
    return f"cfgcache.enable(pipe, {take.keywords})" if take.keywords else "cfgcache.enable(pipe)"


def _mean(errors: list[float]) -> float | None:
    return mean_psnr(map(decibels, errors)) if any(errors) else None


def _title(row: Row) -> str:
    count = len(row.ours.errors)
    prompt = " ".join((row.prompt or "").split())
    return f"The worst of {count}, seed {row.seed}: {prompt}" if count > 1 else prompt


def _what_ran(row: Row) -> str:
    report = row.report
    name = row.ours.name
    if report.spent > report.budget + SLACK:
        return f"spent {report.spent:.2f}"
    if report.profile and "steps predicted" in report.applied:
        return "default rule"
    is_legible = name.isascii() and name.isprintable() and len(name) < 14  # the label is narrow
    return "profile" if report.profile and not is_legible else name
