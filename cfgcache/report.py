"""What one call did, and how a fallback to stock is announced."""

from dataclasses import asdict, dataclass, field
from typing import Any


class FallbackWarning(UserWarning):
    """Some work took a slower path, or a budget a safer rule."""


class FallbackError(RuntimeError):
    """`strict=True`, and some work would have taken the stock path."""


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

    def to_dict(self) -> dict[str, Any]:
        """A copy, as it would come back from JSON."""
        return asdict(self) | {"restarts": {str(step): reason for step, reason in self.restarts.items()}}

    def __str__(self) -> str:
        families = f" ({', '.join(self.families)})" * bool(self.families)
        rows = {
            "cfgcache": [self._headline()],
            "try next": [self.next_step] if self.next_step else [],
            "target": [self.target + families],
            "applied": self.applied or ["nothing"],
            "left on stock": self.fallbacks,
            "note": self.notes,
        }
        is_budgeted = self.budget < 1 or self.profile is not None or self.target_psnr is not None
        if self.target_psnr is not None:
            ceiling = f" of at most {self.budget:.3g}" * (self.budget < 1)
            rows["psnr"] = [f"{self.target_psnr:g} dB, spent {self.spent:.3g}{ceiling}"]
        elif is_budgeted:
            rows["budget"] = [f"{self.budget:.3g}, spent {self.spent:.3g}"]
        if self.audits:
            rows["psnr"] = [f"{rows['psnr'][0]}, by {self.audits} measured image{'s' if self.audits > 1 else ''}"]
        if self.measured_psnr:
            rows["measured PSNR"] = [", ".join(f"{psnr:.1f}" for psnr in self.measured_psnr) + " dB under the budget"]
        if self.expected_psnr is None:  # or the profile's row has the same figures
            estimates = self.estimated_psnr_by_output.items()
            rows["estimated PSNR"] = [f"{name}: about {each[0]:.0f} dB on average" for name, each in estimates]
        if self.profile is not None:
            expected = "" if self.expected_psnr is None else f", expected PSNR {self.expected_psnr:.1f} dB"
            outputs = ", ".join(f"{name} {psnr:.1f}" for name, psnr in self.expected_psnr_by_output.items())
            rows["profile"] = [self.profile + expected + f" ({outputs})" * (len(self.expected_psnr_by_output) > 1)]
        if self.forwards:
            rows["forwards"] = [f"{self.forwards:,} (stock: {self.passes:,})"]
        elif self.passes:
            counts = {
                "on the conditional branch alone": self.passes_shrunk,
                "packed with the one before": self.passes_packed,
                "reused a cache": self.passes_from_cache,
            }
            details = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
            rows["denoiser passes"] = [f"{self.passes} run" + (f", of which {details}" if details else "")]
            rows["denoiser passes"] += [f"{self.passes_predicted} predicted"] * is_budgeted
        if self.controlnet_passes_skipped:
            rows["ControlNet passes"] = [f"{self.controlnet_passes_skipped} skipped"]
        steps: dict[str, list[str]] = {}
        for step, reason in self.restarts.items():
            steps.setdefault(reason, []).append(str(step))
        rows["restarts"] = [f"at step {', '.join(numbers)}: {reason}" for reason, numbers in steps.items()]
        if self.caches_built:
            rows |= {
                "attention calls": [f"{count:,} {name}" for name, count in self.attention_calls.items()],
                "cache": [f"{self.cache_bytes:,} bytes at most, {self.caches_built} built"],
            }
        if self.prompt_cache_hits or self.prompt_cache_misses:
            counts = {"hits": self.prompt_cache_hits, "misses": self.prompt_cache_misses}
            uses = ", ".join(f"{count} {what}" for what, count in counts.items())
            rows["prompt cache"] = [f"{uses}, {self.prompt_cache_bytes:,} bytes held"]
        if self.rank is not None or len(self.kv_bytes_by_device) > 1:
            rows["K/V"] = [f"{count:,} bytes on {device}" for device, count in self.kv_bytes_by_device.items()]
        if self.rank is not None:
            rows["rank"] = [f"{self.rank}" + f", sent {self.bytes_sent:,} bytes" * bool(self.bytes_sent)]
        return "\n".join(
            f"{'' if index else label:<18}{line}" for label, lines in rows.items() for index, line in enumerate(lines)
        )

    def _headline(self) -> str:
        if self.error or not self.seconds:
            return f"failed after {self.seconds:.3g} s with {self.error}" if self.error else "no call has ended yet"
        if self.forwards:
            share = f"{self.work:.0%} of stock's forwards"
        else:
            share = "about " * (self.work != self.spent) + f"{self.work:.0%} of stock's work"
        return f"{self.seconds:.2f} s, {'exact' if self.exact else 'not exact'}, {share}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
