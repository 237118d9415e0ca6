"""What one call did, and how a step back to stock is announced."""

from dataclasses import dataclass, field


class FallbackWarning(UserWarning):
    """Some work took a slower path. The result is still right."""


class FallbackError(RuntimeError):
    """`strict=True`, and some work would have taken the stock path."""


@dataclass
class Report:
    """One call of an enabled pipeline. The fields are described in docs/api.md."""

    target: str
    families: list[str] = field(default_factory=list)
    applied: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    passes: int = 0
    passes_from_cache: int = 0
    caches_built: int = 0
    stock_condition_tokens: int = 0
    condition_tokens: int = 0
    attention_calls: dict[str, int] = field(default_factory=dict)
    cache_bytes: int = 0

    def __str__(self) -> str:
        rows = {
            "target": [self.target],
            "family": self.families,
            "applied": self.applied or ["nothing"],
            "left on stock": self.fallbacks,
        }
        if self.caches_built:
            rows |= {
                "denoiser passes": [f"{self.passes}, of which {self.passes_from_cache} reused a cache"],
                "condition tokens": [f"{self.condition_tokens:,} computed (stock: {self.stock_condition_tokens:,})"],
                "attention calls": [f"{count:,} {name}" for name, count in self.attention_calls.items()],
                "cache": [f"{self.cache_bytes:,} bytes at most, {self.caches_built} built"],
            }
        return "\n".join(
            f"{'' if index else label:<18}{line}" for label, lines in rows.items() for index, line in enumerate(lines)
        )
