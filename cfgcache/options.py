"""The keywords of `enable`, checked and combined."""

import inspect
import math
import os
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from .attention import check_backend, triton
from .attention.layout import as_count
from .attention.quantised import check_bits
from .audits.store import PLACES
from .budget.profile import Profile, is_per_branch
from .cache.prompts import PromptCache
from .distributed import check_group
from .report import Report

PREDICTIONS = ("all", "guidance")
MAX_COUNT = 2**31 - 1  # of steps, tokens or runs; a larger one would overflow far from where it was given


def is_finite(value: Any) -> bool:
    """Returns whether it is a number that a float can hold."""
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:
        return False


@dataclass(frozen=True)
class Options:
    """Holds the settings of one call. `enable` describes each."""

    backend: str = "auto"
    strict: bool = False
    budget: float = 1.0
    predict: str = "all"
    pack: bool | str = "auto"
    page_size: int | None = None
    kv_bits: int | None = None
    group: Any = None
    profile: Profile | None = None  # with it, `budget` is the profile's
    prompt_cache: PromptCache | None = None
    on_report: Callable[[Report], object] | None = None
    tables: bool | str = "auto"
    cache_salt: str | None = None
    psnr: float | None = None
    audits: str = "disk"

    def __post_init__(self) -> None:
        check_backend(self.backend)
        if self.backend == "triton" and not triton.is_installed():
            raise ValueError(f"backend 'triton' cannot be used: {triton.MISSING}")
        check_bits(self.kv_bits)
        check_group(self.group)
        if not isinstance(self.strict, bool):
            raise TypeError(f"strict must be True or False, got {self.strict!r}")
        if isinstance(self.budget, bool) or not isinstance(self.budget, Real):
            raise TypeError(f"budget must be a number, got {self.budget!r}")
        if not 0 < self.budget <= 1:
            raise ValueError(f"budget must be above 0 and at most 1, got {reprlib.repr(self.budget)}")
        if self.predict not in PREDICTIONS:
            raise ValueError(f'predict must be "all" or "guidance", got {self.predict!r}')
        if self.psnr is not None and not (is_finite(self.psnr) and self.psnr > 0):
            raise ValueError(f"psnr must be a finite number of dB above 0, or None, got {reprlib.repr(self.psnr)}")
        if self.psnr and self.predict != "all":
            raise ValueError('psnr chooses which whole steps to predict; leave out predict="guidance"')
        if self.audits not in PLACES:
            raise ValueError(f'audits must be "disk" or "memory", got {reprlib.repr(self.audits)}')
        for name, value in (("pack", self.pack), ("tables", self.tables)):
            if not isinstance(value, bool) and value != "auto":
                raise ValueError(f'{name} must be "auto", True or False, got {value!r}')
        if self.page_size is not None and as_count(self.page_size, "page_size", least=1) > MAX_COUNT:
            raise ValueError(f"page_size must be at most {MAX_COUNT}, got {reprlib.repr(self.page_size)}")
        if self.cache_salt is not None and not (isinstance(self.cache_salt, str) and self.cache_salt):
            raise ValueError("cache_salt must be a string that is not empty, or None")
        if self.on_report is not None and (not callable(self.on_report) or inspect.iscoroutinefunction(self.on_report)):
            raise TypeError(f"on_report must be a plain function that takes a Report, got {self.on_report!r}")

    @property
    def predicts(self) -> bool:
        """Returns whether passes may be predicted, and not computed."""
        return self.budget < 1 or self.profile is not None or self.psnr is not None

    @property
    def ceiling(self) -> float:
        """Returns the share of the passes that a target may spend."""
        return 1.0 if self.profile else self.budget

    @property
    def runs_conditional_alone(self) -> bool:
        """Returns whether some steps may run the conditional branch alone.

        A step's first call then cannot know whether others will follow.
        """
        return is_per_branch(self.profile) if self.profile else self.budget < 1 and self.predict == "guidance"

    def changed(self, **changes: Any) -> "Options":
        """Returns these options with keywords of `enable` applied.

        A budget takes the place of a profile, and a profile that of a budget. A budget of 1 asks for stock's result,
        so it also ends a target that is not given with it. A budget of None ends only an earlier budget.
        """
        budget = changes.get("budget")
        if is_finite(budget) and budget == 1:
            changes.setdefault("psnr", None)
        if budget is None and "budget" in changes:
            changes["budget"] = 1.0
        kept = self.profile if budget is None else None
        if (profile := changes.get("profile", kept)) is not None:
            if changes.get("budget", 1) != 1 or changes.get("predict", "all") != "all":
                raise ValueError("a profile sets the budget and what is predicted; leave out budget and predict")
            if not isinstance(profile, (Profile, str, os.PathLike)):
                raise TypeError(f"profile must be a path or a Profile, got {type(profile).__name__}")
            profile = profile if isinstance(profile, Profile) else Profile.load(profile)
            changes |= {"profile": profile, "budget": profile.budget, "predict": "all"}
        elif self.profile:
            changes = {"budget": 1.0, "profile": None} | changes
        if "prompt_cache" in changes:
            changes["prompt_cache"] = PromptCache.of_size(changes["prompt_cache"])
        return replace(self, **changes)
