"""Skips a ControlNet along with the denoiser pass that would have read its residuals."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor

from cfgcache.report import Report

from ....common.trees import blank, tensors
from ...passes.batching import Arguments
from ...passes.branches import Branch


class ControlNets:
    """A skipped ControlNet returns blanks. Should the denoiser have to run after all, they are filled in first.

    That reaches the denoiser only if the pipeline passes on the very tensors, which guess mode does not.
    """

    def __init__(self, report: Report) -> None:
        self._report = report
        self._forms: WeakKeyDictionary[Branch, Any] = WeakKeyDictionary()
        self._direct: WeakSet[Branch] = WeakSet()
        self._sent: dict[Branch, list[Tensor]] = {}  # computed residuals on their way to the denoiser
        self._owed: list[tuple[Any, Callable[[], Any]]] = []

    def forward(self, branch: Branch, compute: Callable[[], Any], skip: bool) -> Any:
        if skip and branch in self._direct:
            self._owed.append((output := blank(self._forms[branch]), compute))
            return output
        output = compute()
        self._forms[branch] = blank(output)
        self._sent[branch] = tensors(output)
        return output

    def deliver(self, arguments: Arguments) -> None:
        """Fills in any blanks. It must be called before every denoiser pass that is computed."""
        given = {id(tensor) for tensor in tensors(arguments)} if self._sent else set()
        self._direct |= {branch for branch, sent in self._sent.items() if given.issuperset(map(id, sent))}
        self._sent = {}
        while self._owed:
            output, compute = self._owed.pop()
            for empty, residual in zip(tensors(output), tensors(compute()), strict=True):
                empty.set_(residual.clone())  # type: ignore[call-overload]

    def end_step(self) -> None:
        self._report.controlnet_passes_skipped += len(self._owed)
        self._sent = {}
        self._owed = []
