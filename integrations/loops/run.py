"""One real run of a sampler, in which the engine answers some of its calls of the model."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cfgcache.budget import Engine, Policy
from cfgcache.budget.schedule import FULL
from cfgcache.context import Context
from cfgcache.facts import Fact

from ..common.trees import copied, tensors
from .reading import Call, Reading, first_value
from .request import Invocation, Request
from .stand_in import ModelCall, stand_in

SIGMA_ROUNDING = 1e-4  # relative
HALF_ROUNDING = 0.01  # the same in a loop in half precision, whose dry run was in fp32
OTHER_SIGMA = "called the model at another sigma than in its dry run"


class Run:
    """Once the sampler strays from its reading, every pass runs."""

    def __init__(self, request: Request, reading: Reading, policy: Policy | None, context: Context) -> None:
        self._request = request
        self._reading = reading
        self._context = context
        self._engine = Engine(reading.loop, policy)
        self._is_following = reading.obstacle is None
        self._count = 0  # of calls
        self._rounding = HALF_ROUNDING if request.x.itemsize < 4 else SIGMA_ROUNDING
        self._forms: dict[int, tuple[torch.Size, torch.dtype]] = {}  # of each branch's output
        self._sigmas: dict[int, Any] = {}  # as they were given, in each step since the last computed one
        self._unread: list[Tensor] = []  # sigmas on a device, which are read once the loop has ended
        self.first_noisy: Tensor | None = None  # the second step's latents, which show the first noise that was added

    def sample(self, invocation: Invocation, x: Tensor) -> Any:
        model = self._request.model
        report = self._context.report
        if not self._is_following:
            return invocation.run(model, x)
        try:
            result = invocation.run(stand_in(self._answer, partial(getattr, model), partial(setattr, model)), x)
        finally:
            report.steps, report.restarts = self._engine.outcome()
            report.spent = report.work = report.passes / self._count if self._count else 1
        if self._is_following and self._count < len(self._reading.calls):
            self._context.state(Fact.NOTE, "the sampler ended earlier than in its dry run")
        return result

    def has_strayed_unseen(self) -> bool:
        """Returns whether steps were predicted for other sigmas than the device held. This waits for it once."""
        if not self._unread or not self._context.report.passes_predicted:
            return False
        sigmas = torch.cat(self._unread).tolist()
        if all(map(self._is_at, self._reading.calls, sigmas)):
            return False
        self._stray(OTHER_SIGMA)
        return True

    def _answer(self, given: ModelCall) -> Tensor:
        def compute(*x_and_sigma: Any) -> Tensor:
            self._context.report.passes += 1
            return given.make(self._request.model, *x_and_sigma)

        self._count += 1
        if (call := self._follow(given)) is None:
            return compute()
        x, sigma = given.x, given.sigma
        engine = self._engine
        if not call.branch:
            if reason := self._reading.restarts.get(call.step):
                engine.restart(reason)
            engine.begin()
        if call.branch in self._forms and self._forms[call.branch][0] != x.shape:
            engine.restart("the latents changed their shape")
        output = self._computed(call, x, sigma, compute) if engine.kind == FULL else self._predicted(call, x, sigma)
        if not any(later.step == call.step for later in self._reading.calls[self._count : self._count + 1]):
            engine.end(range(call.branch + 1))
        return output

    def _follow(self, given: ModelCall) -> Call | None:
        """Returns the call of the dry run that this one is, if it is one."""
        if not self._is_following:
            return None
        if self._count > len(self._reading.calls) or not given.is_plain:
            self._stray("called the model more often or otherwise than in its dry run")
            return None
        call = self._reading.calls[self._count - 1]
        sigma = given.sigma
        if any(each.itemsize < 4 for each in tensors([given.x, sigma])):
            self._rounding = HALF_ROUNDING
        if isinstance(sigma, Tensor) and not sigma.is_cpu:
            self._unread.append(sigma.detach().flatten()[:1].to(torch.float32, copy=True))
        elif not self._is_at(call, first_value(sigma)):
            self._stray(OTHER_SIGMA)
            return None
        if call.step == 1 and self._context.options.psnr:
            self.first_noisy = given.x.detach().clone()
        return call

    def _computed(self, call: Call, x: Tensor, sigma: Any, compute: Any) -> Tensor:
        request = self._request
        engine = self._engine
        latents = self._as_flow(x)
        step, asked = engine.query(call.branch, latents)
        if asked is latents:
            output = compute(x, sigma)
        else:
            output = compute((asked / request.scale(step.noise_level)).to(x.dtype), self._sigmas.get(step.place, sigma))
        if not (isinstance(output, Tensor) and output.is_floating_point() and output.shape == x.shape):
            self._stray("has a model that returns no tensor of its input's shape", is_lasting=False)
            return output
        self._forms[call.branch] = output.shape, output.dtype
        values = [request.to_velocity(output, asked, step.noise_level)]
        corrected = engine.computed(call.branch, latents, values)
        return output if corrected is values else self._as_output(call, corrected[0], latents)

    def _predicted(self, call: Call, x: Tensor, sigma: Any) -> Tensor:
        engine = self._engine
        report = self._context.report
        assert engine.policy
        self._context.state(Fact.SAVING, engine.policy.saving)
        report.passes_predicted += 1
        report.exact = False
        if engine.loop.queryable:
            self._sigmas[call.step] = copied(sigma)
        latents = self._as_flow(x)
        return self._as_output(call, engine.predicted(call.branch, latents)[0], latents)

    def _as_flow(self, x: Tensor) -> Tensor:
        """Returns a copy, since a sampler may step its latents in place."""
        return x.to(torch.promote_types(x.dtype, torch.float32)) * self._request.scale(self._engine.step.noise_level)

    def _as_output(self, call: Call, velocity: Tensor, latents: Tensor) -> Tensor:
        output = self._request.to_output(velocity, latents, self._engine.step.noise_level)
        return output.to(self._forms[call.branch][1])

    def _stray(self, reason: str, is_lasting: bool = True) -> None:
        self._is_following = False
        if is_lasting:
            self._reading.obstacle = reason
        self._context.state(Fact.OVERSPEND, f"{self._request.title} {reason}")

    @property
    def has_followed(self) -> bool:
        """Returns whether the sampler has made just the calls of its dry run."""
        return self._is_following and self._count == len(self._reading.calls)

    def _is_at(self, call: Call, sigma: float) -> bool:
        return math.isclose(call.sigma, sigma, rel_tol=self._rounding, abs_tol=1e-6)
