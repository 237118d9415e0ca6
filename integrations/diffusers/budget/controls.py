"""Skips a ControlNet along with the denoiser pass that would have read its residuals."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cfgcache.report import Report

from ...common.hooks import tensors
from ..family import Arguments
from ..trees import blank
from .series import Series


class Controls:
    """A skipped ControlNet returns blanks. Should the denoiser have to run after all, they are filled in first.

    That reaches the denoiser only if the pipeline passes on the very tensors, which guess mode does not.
    """

    def __init__(self, report: Report) -> None:
        self._report = report
        self._direct: set[Series] = set()
        self._sent: dict[Series, list[Tensor]] = {}  # real residuals on their way to the denoiser
        self._owed: list[tuple[Any, Callable[[], Any]]] = []

    def forward(self, series: Series, compute: Callable[[], Any], skip: bool) -> Any:
        if skip and series in self._direct:
            self._owed.append((output := blank(series.form), compute))
            return output
        output = compute()
        series.form = blank(output)
        self._sent[series] = list(tensors(output))
        return output

    def deliver(self, arguments: Arguments) -> None:
        """Call before every real denoiser pass."""
        given = {id(tensor) for tensor in tensors(arguments)}
        for series, residuals in self._sent.items():
            if all(id(residual) in given for residual in residuals):
                self._direct.add(series)
        self._sent = {}
        while self._owed:
            output, compute = self._owed.pop()
            for empty, residual in zip(tensors(output), tensors(compute()), strict=True):
                empty.set_(residual)  # type: ignore[call-overload]

    def end_step(self, calls: list[Series]) -> None:
        self._report.controlnet_passes_skipped += len(self._owed)
        self._direct.intersection_update(calls)
        self._sent, self._owed = {}, []
