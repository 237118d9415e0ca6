"""What one call did, and how a fallback to stock is announced."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

LABEL_WIDTH = 18


class FallbackWarning(UserWarning):
    """Some work took a slower path, or a budget a safer rule."""


class FallbackError(RuntimeError):
    """Some work would have taken the stock path, which `strict=True` forbids."""


@dataclass
class Report:
    """One call of an enabled pipeline or model. The fields are described in docs/api.md."""

    target: str
    families: list[str] = field(default_factory=list)
    applied: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    passes: int = 0
    passes_from_cache: int = 0
    passes_packed: int = 0
    caches_built: int = 0
    stock_condition_tokens: int = 0
    condition_tokens: int = 0
    attention_calls: dict[str, int] = field(default_factory=dict)
    cache_bytes: int = 0
    budget: float = 1.0
    spent: float = 1.0
    passes_predicted: int = 0
    passes_shrunk: int = 0
    controlnet_passes_skipped: int = 0
    restarts: dict[int, str] = field(default_factory=dict)
    forwards: int = 0
    exact: bool = True
    rank: int | None = None
    bytes_sent: int = 0
    kv_bytes_by_device: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    profile: str | None = None
    expected_psnr: float | None = None
    prompt_cache_hits: int = 0
    prompt_cache_misses: int = 0
    prompt_cache_bytes: int = 0
    error: str | None = None
    steps: str = ""
    seconds: float = field(default=0.0, compare=False)
    work: float = 1.0
    next_step: str | None = None
    target_psnr: float | None = None
    estimated_psnr: list[float] = field(default_factory=list)
    estimated_psnr_by_output: dict[str, list[float]] = field(default_factory=dict)
    expected_psnr_by_output: dict[str, float] = field(default_factory=dict)
    audits: int = 0
    measured_psnr: list[float] = field(default_factory=list)
    cancelled: bool = False
    missed_target: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Returns a copy of the fields, as it would come back from JSON."""
        return asdict(self) | {"restarts": {str(step): reason for step, reason in self.restarts.items()}}

    def __str__(self) -> str:
        """Leads with the speed, the result and what to try next. Bytes and counts of kernels stay in the fields."""
        return table(
            {
                "cfgcache": self._speed(),
                "result": self._result(),
                "try next": self.next_step or "",
                "model": f"{self.target} ({', '.join(self.families)})" if self.families else self.target,
                "savings": self.applied or "none",
                "left on stock": self.fallbacks,
                "note": self.notes,
                **self._request(),
                **self._counts(),
            }
        )

    def _speed(self) -> str:
        if self.error:
            return f"failed after {self.seconds:.3g} s with {self.error}"
        if not self.seconds:
            return "no call has ended yet"
        if self.cancelled:
            return f"cancelled after {self.seconds:.3g} s"
        share = f"{self.work:.0%} of stock's {'forwards' if self.forwards else 'work'}"
        if self.work != self.spent and not self.forwards:  # savings within a pass are estimated
            share = f"about {share}"
        if 0 < self.work < 0.95:
            share += f" (stock does {1 / self.work:.1f}x as much)"
        return f"{self.seconds:.2f} s, with {share}"

    def _result(self) -> str:
        if self.error or not self.seconds:
            return ""
        if self.cancelled:
            return "unfinished, since the pipeline was interrupted"
        if self.exact:
            return "the same as stock's, up to rounding"
        if self.missed_target:
            return f"not expected to reach {self.target_psnr:g} dB within a budget of {self.budget:.3g}; raise that"
        if self.estimated_psnr:
            basis = f", going by {counted(self.audits, 'measured image')}" if self.audits else ""
            return f"not the same as stock's: such calls average a PSNR of {min(self.estimated_psnr):.0f} dB{basis}"
        return "not the same as stock's, and nothing has measured how close it is"

    def _request(self) -> dict[str, str | list[str]]:
        """Returns the rows that say what a target, a budget or a profile asked for, and what is known of it."""
        rows: dict[str, str | list[str]] = {}
        if self.target_psnr is not None:
            line = f"{self.target_psnr:g} dB, spent {self.spent:.3g}"
            if self.budget < 1:
                line += f" of at most {self.budget:.3g}"
            if self.audits:
                line += f", by {counted(self.audits, 'measured image')}"
            rows["psnr"] = line
        elif self.budget < 1 or self.profile is not None:
            rows["budget"] = f"{self.budget:.3g}, spent {self.spent:.3g}"
        if self.measured_psnr:
            rows["measured PSNR"] = ", ".join(f"{psnr:.1f}" for psnr in self.measured_psnr) + " dB under the budget"
        if self.expected_psnr is not None:
            outputs = by_output(self.expected_psnr_by_output)
            rows["profile"] = f"{self.profile}, expected PSNR {self.expected_psnr:.1f} dB{outputs}"
        elif self.profile is not None:
            rows["profile"] = self.profile
        if self.expected_psnr is None and len(self.estimated_psnr_by_output) > 1:
            estimates = self.estimated_psnr_by_output.items()
            rows["estimated PSNR"] = [f"{name}: about {each[0]:.0f} dB on average" for name, each in estimates]
        return rows

    def _counts(self) -> dict[str, str | list[str]]:
        rows: dict[str, str | list[str]] = {}
        if self.forwards:
            rows["forwards"] = f"{self.forwards:,} (stock: {self.passes:,})"
        elif self.passes:
            rows["denoiser passes"] = describe_passes(self)
        if self.controlnet_passes_skipped:
            rows["ControlNet passes"] = f"{self.controlnet_passes_skipped} skipped"
        steps: dict[str, list[str]] = {}
        for step, reason in self.restarts.items():
            steps.setdefault(reason, []).append(str(step))
        rows["restarts"] = [f"at step {', '.join(numbers)}: {reason}" for reason, numbers in steps.items()]
        if self.prompt_cache_hits or self.prompt_cache_misses:
            rows["prompt cache"] = f"{self.prompt_cache_hits} hits, {self.prompt_cache_misses} misses"
        if self.rank is not None:
            rows["rank"] = str(self.rank)
        return rows


def describe_passes(report: Report) -> str:
    """Returns how many passes of the denoiser ran, how they ran, and how many were predicted."""
    counts = {
        "ran without the negative prompt": report.passes_shrunk,
        "ran with the one before": report.passes_packed,
        "reused a cache": report.passes_from_cache,
    }
    text = f"{report.passes} run"
    if details := ", ".join(f"{count} {what}" for what, count in counts.items() if count):
        text += f", of which {details}"
    if report.passes_predicted:
        text += f"; {report.passes_predicted} predicted"
    return text


def by_output(psnrs: Mapping[str, float]) -> str:
    """Returns a suffix such as " (video 41.0, sound 23.5)", or nothing for a single output."""
    if len(psnrs) < 2:
        return ""
    return f" ({', '.join(f'{name} {psnr:.1f}' for name, psnr in psnrs.items())})"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def table(rows: Mapping[str, str | Sequence[str]]) -> str:
    """Returns each label beside its line or lines. A label with nothing to say is left out."""
    lines = []
    for label, texts in rows.items():
        for index, text in enumerate(filter(None, [texts] if isinstance(texts, str) else texts)):
            lines.append(f"{'' if index else label:<{LABEL_WIDTH - 1}} {text}")
    return "\n".join(lines)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
