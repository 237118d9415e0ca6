"""One call of `cfgcache.sample`, from its arguments to its report."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cfgcache.budget.planning import QUIET_EXCESS, plan_budget, plan_to_target
from cfgcache.budget.probe import Unreadable
from cfgcache.context import Context
from cfgcache.facts import Fact
from cfgcache.options import Options

from .reading import Reading, read
from .request import Request
from .run import Run
from .start import Start
from .target import Target

RUN_AGAIN = "that showed only as the loop ended, so it was run again with every pass"


def sample(
    sampler: Callable[..., Any],
    model: Callable[..., Tensor],
    x: Tensor,
    sigmas: Any,
    keywords: dict[str, Any],
    prediction: str,
    conditioned: bool,
    name: str | None,
    given_options: dict[str, Any],
) -> Any:
    options = Options().changed(**given_options)
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"name must be a string that is not empty, or None, got {name!r}")
    request = Request(sampler, model, x, sigmas, keywords, prediction, conditioned)
    context = Context.begin(request.title, options, warned=set())
    with context.reporting():
        if not options.predicts:
            return request.invocation.run(model, x)
        try:
            start = Start(request)
        except Unreadable as error:
            obstacle: str | None = str(error)
        else:
            reading = read(request, start.description)
            if (obstacle := reading.obstacle) is None:
                return _sample_with_budget(request, reading, start, context, name)
        context.state(Fact.OVERSPEND, f"{request.title} {obstacle}")
        return request.invocation.run(model, x)


def _sample_with_budget(request: Request, reading: Reading, start: Start, context: Context, name: str | None) -> Any:
    loop = reading.loop
    report = context.report
    target = Target(request, reading, context, name) if context.options.psnr else None
    if target:
        policy = plan_to_target(context, loop, target.share)
    else:
        policy = plan_budget(context, loop, context.options.budget * len(loop.steps))
    run = Run(request, reading, policy, context)
    result = run.sample(request.invocation, request.x)
    if run.has_strayed_unseen():
        wasted = report.spent
        context.start_over(RUN_AGAIN)
        context.state(Fact.OVERSPEND, f"{request.title} {reading.obstacle}")
        result = start.again(Run(request, reading, None, context))
        report.spent = report.work = 1 + wasted
    elif target:
        target.end(start, run, result)
    elif report.restarts and report.spent > context.options.budget + QUIET_EXCESS:
        context.state(Fact.OVERSPEND, f"its history kept restarting: {next(iter(report.restarts.values()))}")
    return result
