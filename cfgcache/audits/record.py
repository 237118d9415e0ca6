"""The audits of one set-up: a model's weights, LoRAs and dtype, with one sampler and one kind of output."""

import math
from dataclasses import dataclass, replace

MAX_AUDITS = 48  # that a record keeps
MAX_IMAGES = 8  # that one audit keeps
POSTPONEMENT = 20  # calls by which a failed audit puts off the next


@dataclass(frozen=True)
class Call:
    """Describes what may differ among the calls that share a record. It holds no prompt."""

    steps: int
    size: int  # values in one sample's latents
    first_level: float  # of noise, which an img2img strength lowers
    mean_level: float  # which a shift of the schedule moves
    noisy: bool  # whether the sampler adds noise
    scales: dict[str, float]  # of guidance and the like, by name

    def coordinates(self) -> dict[str, float]:
        """Returns its place among calls, in units such that a difference of 1 is the edge of being near."""
        return {
            "steps": math.log(self.steps, 2),
            "size": math.log(self.size, 2.5),
            "first level": self.first_level / 0.2,
            "mean level": self.mean_level / 0.15,
            **{name: math.asinh(scale) / 0.6 for name, scale in self.scales.items()},  # 4 is near 7, and far from 2
        }

    def is_near(self, other: "Call") -> bool:
        own, others = self.coordinates(), other.coordinates()
        return all(abs(own.get(name, 0) - others.get(name, 0)) <= 1 + 1e-9 for name in own | others)


@dataclass(frozen=True)
class Audit:
    call: Call
    computed: int  # of the call's steps, under the budget
    psnr: dict[str, tuple[float, ...]]  # for each output, such as video or sound, and each image

    @property
    def worst(self) -> list[float]:
        """Returns each image's PSNR, in its worst output."""
        return list(map(min, zip(*self.psnr.values(), strict=True)))

    def check(self) -> None:
        """Raises `ValueError` for what no audit could have measured."""
        call = self.call
        numbers = [call.first_level, call.mean_level, *call.scales.values(), *sum(self.psnr.values(), ())]
        is_sound = 0 < self.computed < call.steps < 2**20 and 0 < call.size < 2**60 and len(self.worst) > 0
        if not (is_sound and all(abs(number) < 1e6 for number in numbers)):
            raise ValueError("an audit is out of range")


@dataclass(frozen=True)
class Record:
    audits: tuple[Audit, ...] = ()  # oldest first
    calls_since_audit: int = 0  # below 0 while audits are put off
    repeats: int = 0  # audits that were not added, since they repeated an earlier one

    @property
    def images(self) -> int:
        return sum(len(audit.worst) for audit in self.audits)

    def near(self, call: Call) -> list[Audit]:
        return [audit for audit in self.audits if audit.call.is_near(call)]

    def after_call(self) -> "Record":
        return replace(self, calls_since_audit=self.calls_since_audit + 1)

    def after_failed_audit(self) -> "Record":
        return replace(self, calls_since_audit=-POSTPONEMENT)

    def after_audit(self, audit: Audit) -> "Record":
        """Returns the record with this audit in it.

        One that repeats another, as a script with a fixed seed does, tells nothing new and counts only once.
        """
        kept = {name: tuple(round(psnr, 2) for psnr in each[:MAX_IMAGES]) for name, each in audit.psnr.items()}
        audit = replace(audit, psnr=kept)
        others = [each for each in self.audits if each != audit]
        return Record((*others, audit)[-MAX_AUDITS:], 0, self.repeats + len(self.audits) - len(others))
