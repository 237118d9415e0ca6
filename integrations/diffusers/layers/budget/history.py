"""One branch's outputs over the steps."""

from typing import Any

import torch
from torch import Tensor

from cfgcache.budget import History, Policy, Step

from ....common.fallback import Unsupported
from ....common.trees import blank, fill, leaves, tensors
from ...passes.batching import crop
from ...passes.branches import DenoiserCall
from ...passes.comparisons import same
from .sampler import Sampler


class BranchHistory(History):
    def __init__(self, call: DenoiserCall) -> None:
        super().__init__()
        self.spec, self.survey, self.rows, self.listed = call.spec, call.survey, call.rows, call.listed
        self.is_conditioned = any(tensors(x) for name, x in call.arguments.items() if not call.spec.moves(name))
        self.first_time = call.arguments.get(call.spec.time)
        self.form: Any = None  # the output, blank
        self.values: list[Tensor] = []  # this step's output, if it is computed
        self.latents: Tensor | None = None  # and its input, if that may be needed
        self.state: bytes | None = None  # of the weights, where the user's code may change them

    def repeats_first_time(self, call: DenoiserCall) -> bool:
        """As a loop over tiles does. diffusers' own pass the very timestep again, so only a user's needs reading."""
        first, time = self.first_time, call.arguments.get(call.spec.time)
        if isinstance(first, Tensor) and isinstance(time, Tensor) and not call.user_code.owns_loop:
            return first.data_ptr() == time.data_ptr()
        return (call.user_code.owns_loop or isinstance(time, (int, float))) and same(first, time)

    def keep(self, output: Any, call: DenoiserCall, sampler: Sampler | None) -> None:
        """Hold a copy of a computed output until the scheduler steps, since pipelines edit theirs in place."""
        for leaf in leaves(output):
            if leaf is not None and not (isinstance(leaf, Tensor) and leaf.is_floating_point()):
                what = f"a tensor of {leaf.dtype}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
                raise Unsupported(f"the denoiser returns {what}, which cannot be predicted")
        self.form = blank(output)
        self.values = [x.to(torch.promote_types(x.dtype, torch.float32), copy=True) for x in tensors(output)]
        may_be_noisy = not sampler or sampler.noisy
        self.latents = call.latents.clone() if isinstance(call.latents, Tensor) and may_be_noisy else None

    def settle(self, step: Step, sampler: Sampler, sample: Tensor, memory: int) -> None:
        """Move a computed step's output into the history."""
        values, latents, self.values, self.latents = self.values, self.latents, [], None
        if sampler.noisy:
            assert latents is not None
            self._shape = (self.rows, *sample.shape[1:])
            p, q = sampler.clean_weights(step)
            crop(values[0], self._shape).mul_(q).add_(crop(latents, self._shape), alpha=p)
        self.record(step, values, memory)

    def estimate(self, policy: Policy, step: Step, sampler: Sampler, latents: Any) -> list[Tensor]:
        values = policy.predict(self, step)
        if sampler.noisy:  # the history holds estimates of the clean image, and the rest is noise
            p, q = sampler.clean_weights(step)
            crop(values[0], self._shape).sub_(crop(latents, self._shape), alpha=p).div_(q)
        return values

    def output(self, values: list[Tensor]) -> Any:
        return fill(self.form, values, cast=True)
