"""A request under `psnr=`: it goes by the audits of its model, or is one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from cfgcache.audits import Record
from cfgcache.audits.choice import choose
from cfgcache.budget.planning import plan_to_target
from cfgcache.budget.schedule import computed_count
from cfgcache.context import Context
from cfgcache.facts import Fact

from ..common.audits import BLANK, as_audit, describe_failure, has_same_noise, report_audit, report_shortfall
from ..common.closeness import sample_psnr
from ..common.trees import tensors
from .identity import call_of, shelf_of
from .reading import Reading
from .request import Request
from .run import Run
from .start import Start

OUTPUT = "latents"
UNNAMED = "these audits last only as long as this very function object; give sample a name= to keep them"


class _Lost(Exception):
    """The audit is of no use. The text says why."""


class Target:
    def __init__(self, request: Request, reading: Reading, context: Context, name: str | None) -> None:
        assert context.options.psnr
        self._request = request
        self._reading = reading
        self._context = context
        self._psnr = float(context.options.psnr)
        self._shelf = shelf_of(request, reading, name)
        self._on_disk = self._shelf.is_lasting and context.options.audits == "disk"
        self._call = call = call_of(request, reading)
        most = computed_count(context.options.ceiling * call.steps, call.steps)
        self._choice = choose(self._shelf.store.get(self._shelf.key, self._on_disk), call, self._psnr, most)
        context.report.audits = self._choice.images

    @property
    def share(self) -> float:
        """Returns the share of the steps that the run which the user sees is to compute."""
        if self._choice.audit_at:
            return 1
        return self._choice.computed / self._call.steps if self._choice.computed else self._context.options.ceiling

    def end(self, start: Start, run: Run, result: Any) -> None:
        """Is told of the run that the user saw, and makes the audit's second run if one is due."""
        context = self._context
        choice = self._choice
        if not run.has_followed:
            context.report.audits = 0
        elif choice.audit_at:
            try:
                self._audit(start, run, result, choice.audit_at)
            except _Lost as error:
                self._update(Record.after_failed_audit)
                context.state(Fact.NOTE, f"this call could not be audited, since {error}")
                context.state(Fact.SLOW_CALL, f"psnr={self._psnr:g} saves nothing without an audit, and {error}")
        else:
            self._update(Record.after_call)
            self._explain()

    def _audit(self, start: Start, first: Run, result: Any, computed: int) -> None:
        context = self._context
        pairs = zip(self._second_run(start, first, computed), tensors(result)[0], strict=True)
        measured = {OUTPUT: [sample_psnr(ours, stock) for ours, stock in pairs]}
        audit = as_audit(self._call, computed, measured)
        if audit is None:
            raise _Lost(BLANK)
        self._update(lambda record: record.after_audit(audit))
        report_audit(context, self._choice, audit, measured)
        if not self._shelf.is_lasting:
            context.state(Fact.NOTE, UNNAMED)
            if not self._choice.images:
                context.state(Fact.SLOW_CALL, UNNAMED)

    def _second_run(self, start: Start, first: Run, computed: int) -> Tensor:
        report = self._context.report
        trial = Context.begin(report.target, replace(self._context.options, strict=False), None)
        policy = plan_to_target(trial, self._reading.loop, computed / self._call.steps)
        run = Run(self._request, self._reading, policy, trial)
        try:
            ours = tensors(start.again(run))[0]
        except Exception as error:
            raise _Lost(describe_failure(error)) from None
        finally:
            report.spent += trial.report.passes / report.passes
            report.work = report.spent
        if not (run.has_followed and trial.report.passes_predicted) or run.has_strayed_unseen():
            raise _Lost("its second run went another way than its dry run")
        assert run.first_noisy is not None and first.first_noisy is not None
        if not has_same_noise(run.first_noisy.float(), first.first_noisy.float()):
            raise _Lost("its noise could not be drawn again; give the sampler a generator of its own")
        return ours

    def _explain(self) -> None:
        context = self._context
        choice = self._choice
        if context.report.passes_predicted and choice.estimates:
            estimates = [choice.estimates[OUTPUT]] * len(self._request.x)
            context.report.estimated_psnr = estimates
            context.report.estimated_psnr_by_output = {OUTPUT: list(estimates)}
        if choice.computed is None:
            report_shortfall(context, choice, self._call)

    def _update(self, change: Callable[[Record], Record]) -> None:
        self._shelf.store.update(self._shelf.key, change, self._on_disk)
