"""The options of one call, and its report as it is written."""

import inspect
import logging
import math
import os
import reprlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import torch.distributed as dist

from .attention import check_backend, triton
from .attention.layout import as_count
from .attention.quantised import check_bits
from .audits.store import PLACES, AuditStore
from .budget.profile import Profile, is_per_branch
from .cache import NaiveCache, SlotCache
from .cache.prompts import PromptCache
from .distributed import check_group
from .report import FallbackError, FallbackWarning, Report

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
        """Whether passes may be predicted, and not computed."""
        return self.budget < 1 or self.profile is not None or self.psnr is not None

    @property
    def ceiling(self) -> float:
        """The share of the passes that a target may spend."""
        return 1.0 if self.profile else self.budget

    @property
    def runs_conditional_alone(self) -> bool:
        """Whether some steps may, so that a step's first call cannot know whether others will follow."""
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


@dataclass
class Context:
    """What an integration is given for one call of its target."""

    options: Options
    report: Report
    warned: set[str] | None  # shared by the calls of a handle, so that each reason warns once; None is silent
    audit_store: AuditStore = field(default_factory=AuditStore)
    must_audit: bool | None = None  # a tool may demand an audit, or forbid one
    is_streamed: bool = False  # to another thread, which may then ask for the report
    rows_checked: int = 0  # in the denoiser passes that ran only for a self-check

    @classmethod
    def begin(cls, target: str, options: Options, warned: set[str] | None) -> "Context":
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else None
        profile = options.profile.name if options.profile else None
        budget, psnr = (options.ceiling, float(options.psnr)) if options.psnr else (options.budget, None)
        return cls(options, Report(target, budget=float(budget), rank=rank, profile=profile, target_psnr=psnr), warned)

    def start_over(self, reason: str) -> None:
        """For a call that is made again. Others hold the report, so it is emptied in place."""
        vars(self.report).update(vars(self.begin(self.report.target, self.options, None).report))
        self.rows_checked = 0
        self.explain(reason)

    def note(self, saving: str) -> None:
        _add(self.report.applied, saving)

    def explain(self, note: str) -> None:
        _add(self.report.notes, note)

    def note_cache(self, nbytes: int, caches: Iterable[NaiveCache | SlotCache]) -> None:
        """A new peak, and the K/V caches that are part of it."""
        by_device = Counter[str]()
        for cache in caches:
            for layer in cache.layers:
                for rows in cache.stored(layer) or ():
                    by_device[str(rows.device)] += rows.nbytes
        self.report.cache_bytes, self.report.kv_bytes_by_device = nbytes, dict(by_device)

    def note_quantised(self) -> None:
        self.note(f"K/V stored in {self.options.kv_bits} bits")
        self.report.exact = False

    def note_fallback(self, reason: str) -> None:
        """Report work left to stock that nobody would expect to be saved."""
        _add(self.report.fallbacks, reason)

    def fall_back(self, reason: str, outcome: str = "using the stock path") -> None:
        self.note_fallback(reason)
        if self.options.strict:
            raise FallbackError(f"{reason}; strict=True forbids {outcome}")
        self.warn(f"cfgcache is {outcome}: {reason}")

    def overspend(self, reason: str) -> None:
        self.fall_back(reason, "spending more than the budget")

    def tell(self, message: str) -> None:
        """Log a line that explains the time that a call took, once for each handle."""
        if self.warned is not None and message not in self.warned:
            self.warned.add(message)
            logging.getLogger("cfgcache").warning("cfgcache: %s", message)

    def warn(self, message: str) -> None:
        if self.warned is not None and message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, FallbackWarning, stacklevel=3)


Begin = Callable[[Any], AbstractContextManager[Context]]  # the scope of one call of that target


def _add(lines: list[str], line: str) -> None:
    if line not in lines:
        lines.append(line)
