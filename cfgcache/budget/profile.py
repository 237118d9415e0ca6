"""A budget fitted to one model by `calibrate`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from . import storage
from .entry import GUIDANCE_RATIOS, Entry, Setting
from .schedule import CONDITIONAL

MAX_ENTRIES = 32


@dataclass(frozen=True, repr=False)
class Profile:
    """Which denoiser passes to run, how to make up for the rest, and the quality that this gave. Print it to see.

    Make one with `cfgcache.calibrate`, `Profile.load` or `Profile.merge`.
    """

    entries: tuple[Entry, ...]  # one for each size and step count
    name: str = field(default="unsaved", compare=False)

    @property
    def budget(self) -> float:
        """Returns the share of stock's denoiser passes that it runs; of several entries, the highest."""
        return max(entry.score.budget for entry in self.entries)

    @property
    def psnr(self) -> float:
        """Returns the mean PSNR in dB of samples that the fit did not see; of several entries, the lowest."""
        return min(entry.score.psnr for entry in self.entries)

    @property
    def worst_psnr(self) -> float:
        """Returns the PSNR of the worst such sample."""
        return min(entry.score.worst for entry in self.entries)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON. The file is replaced whole or not at all."""
        storage.write(self.entries, _as_path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        """Raises `ValueError` for anything but a profile as it was saved."""
        file = _as_path(path)
        try:
            return cls(_checked(storage.read(file)), file.name)
        except ValueError as error:
            raise ValueError(f"cannot use the profile {path}: {error}") from None

    @classmethod
    def merge(cls, profiles: Iterable["Profile"]) -> "Profile":
        """Returns one profile with the entries of all. Of two for the same setting, the later is kept."""
        entries: list[Entry] = []
        for entry in (entry for profile in profiles for entry in profile.entries):
            entries = [*(kept for kept in entries if kept.fitted_for != entry.fitted_for), entry]
        return cls(_checked(tuple(entries)))

    def __repr__(self) -> str:
        return f"<Profile {self.name}: budget {self.budget:.3g}, {self.psnr:.1f} dB>"

    def __str__(self) -> str:
        setting = self.entries[0].fitted_for
        head = f"{'profile of':<22}{', '.join(setting.denoisers)} in {setting.call.get('the pipeline')}"
        return head + "\n" + "\n\n".join(map(str, self.entries))


def find_entry(profile: Profile, setting: Setting) -> Entry | str:
    """Returns the nearest entry that serves this loop, or else how the likeliest one differs."""

    def difference(entry: Entry) -> str | None:
        return entry.fitted_for.difference(setting, entry.tolerance, GUIDANCE_RATIOS)

    def distance(entry: Entry) -> tuple[bool, float, float, bool]:
        own = entry.fitted_for
        levels = own.distance(setting) if len(own.levels) == len(setting.levels) else 2
        return (
            difference(entry) is not None,
            own.guidance_ratio(setting),
            round(levels, 4),
            own.latents != setting.latents,
        )

    nearest = min(profile.entries, key=distance)
    return difference(nearest) or nearest


def is_per_branch(profile: Profile) -> bool:
    return any(CONDITIONAL in entry.passes for entry in profile.entries)


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path):  # `Path` would take it for the current folder
        raise ValueError("a profile's path must not be empty; name a file, such as profile.json")
    return Path(path)


def _checked(entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
    if not 1 <= len(entries) <= MAX_ENTRIES:
        raise ValueError(f"a profile holds 1 to {MAX_ENTRIES} entries, not {len(entries)}")
    if len(models := {", ".join(entry.fitted_for.denoisers) for entry in entries}) > 1:
        raise ValueError(f"a profile is for one model class, not for {' and '.join(sorted(models))}")
    for entry in entries:
        entry.check()
    return entries
