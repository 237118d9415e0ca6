"""One call's options, and its report as it is written."""

import logging
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from .audits.store import AuditStore
from .cache import NaiveCache, SlotCache
from .facts import Fact, consequence_of
from .options import Options
from .report import FallbackError, FallbackWarning, Report, first_line


@dataclass
class Context:
    """Gives one call its options and its report. It needs no pipeline:

    context = Context.begin("sample", options, warned=set())
    with context.reporting():
        context.state(Fact.SAVING, "steps predicted")
    """

    options: Options
    report: Report
    warned: set[str] | None  # shared by the calls of a handle, so that each reason warns once; None is silent
    audit_store: AuditStore = field(default_factory=AuditStore)
    must_audit: bool | None = None  # a tool may demand an audit, or forbid one
    is_streamed: bool = False  # to another thread, which may then ask for the report
    rows_checked: int = 0  # in the denoiser passes that ran only for a self-check

    @classmethod
    def begin(cls, target: str, options: Options, warned: set[str] | None) -> "Context":
        """Returns the context of a new call, whose report names `target`."""
        report = Report(target, budget=float(options.budget))
        if dist.is_available() and dist.is_initialized():
            report.rank = dist.get_rank()
        if options.profile:
            report.profile = options.profile.name
        if options.psnr:
            report.budget = float(options.ceiling)
            report.target_psnr = float(options.psnr)
        return cls(options, report, warned)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Times the block and records its error, then hands the finished report to `on_report`."""
        start = time.perf_counter()
        try:
            yield
        except BaseException as error:
            self.report.error = f"{type(error).__name__}: {first_line(error)}"
            raise
        finally:
            self.report.seconds = time.perf_counter() - start
            self._deliver_report()

    def state(self, fact: Fact, text: str, instead: str | None = None) -> None:
        """States a fact, which `facts.py` turns into a line of the report, a log line, a warning or an error.

        For a lost saving, `text` is the reason, and `instead` completes "cfgcache is ...".
        """
        consequence = consequence_of(fact, self.options, self.report)
        instead = instead or consequence.instead
        if consequence.listed_in:
            lines = getattr(self.report, consequence.listed_in)
            if text not in lines:
                lines.append(text)
        if consequence.fails_if_strict and self.options.strict:
            raise FallbackError(f"{text}; strict=True forbids {instead}")
        message = f"cfgcache is {instead}: {text}" if instead else text
        if consequence.logs and self._is_news(message):
            logging.getLogger("cfgcache").warning("cfgcache: %s", message)
        if consequence.warns and self._is_news(message):
            warnings.warn(message, FallbackWarning, stacklevel=2)

    def start_over(self, reason: str) -> None:
        """Empties the report for a call that is made again. It does so in place, since others hold the report."""
        vars(self.report).update(vars(self.begin(self.report.target, self.options, None).report))
        self.rows_checked = 0
        self.state(Fact.NOTE, reason)

    def record_cache(self, nbytes: int, caches: Iterable[NaiveCache | SlotCache]) -> None:
        """Records a new peak of memory, and how the K/V caches within it are spread over devices."""
        by_device = Counter[str]()
        for cache in caches:
            for layer in cache.layers:
                for rows in cache.stored(layer) or ():
                    by_device[str(rows.device)] += rows.nbytes
        self.report.cache_bytes = nbytes
        self.report.kv_bytes_by_device = dict(by_device)

    def record_quantised(self) -> None:
        """Records that K/V were quantised, so that the result is not exact."""
        self.state(Fact.SAVING, f"K/V stored in {self.options.kv_bits} bits")
        self.report.exact = False

    def _is_news(self, message: str) -> bool:
        """Returns whether the user is yet to be told this, and remembers that they now are."""
        if self.warned is None or message in self.warned:
            return False
        self.warned.add(message)
        return True

    def _deliver_report(self) -> None:
        options = self.options
        report = self.report
        report.prompt_cache_bytes = options.prompt_cache.nbytes(options.cache_salt) if options.prompt_cache else 0
        try:
            if options.on_report:
                options.on_report(report)
        except Exception:  # it must neither lose the result nor hide the call's own error
            logging.getLogger("cfgcache").exception("on_report failed")


Begin = Callable[[Any], AbstractContextManager[Context]]  # the scope of one call of that target
