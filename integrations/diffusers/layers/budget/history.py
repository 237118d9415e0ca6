"""What the budget's layer knows of one denoiser call, which the engine knows only as a key."""

from typing import Any

from torch import Tensor

from cfgcache.budget.engine import widened

from ....common.fallback import Unsupported
from ....common.trees import blank, copied, fill, leaves, tensors
from ...passes.branches import DenoiserCall
from ...passes.comparisons import same


class BranchHistory:
    def __init__(self, call: DenoiserCall) -> None:
        self.spec = call.spec
        self.survey = call.survey
        self.rows = call.rows
        self.listed = call.listed
        self.is_conditioned = any(tensors(x) for name, x in call.arguments.items() if not call.spec.moves(name))
        # Any other input that moves, such as a ControlNet's residuals, belongs to the step's own latents.
        moving = {name for name, value in call.moving.items() if value is not None}
        self.is_queryable = moving == {call.spec.latents, call.spec.time} and not call.spec.is_controlnet
        self.first_time = call.arguments.get(call.spec.time)
        self.times: dict[int, Any] = {}  # the timestep argument of each step since the last computed one
        self.form: Any = None  # the output, blank
        self.values: list[Tensor] = []  # this step's output, if it is computed
        self.latents: Tensor | None = None  # and its input, if that may be needed
        self.state: bytes | None = None  # of the weights, where the user's code may change them

    def repeats_first_time(self, call: DenoiserCall) -> bool:
        """Returns whether it does so, as a loop over tiles does.

        diffusers' own loops pass the very timestep again, so only a user's needs reading.
        """
        first = self.first_time
        time = call.arguments.get(call.spec.time)
        if isinstance(first, Tensor) and isinstance(time, Tensor) and not call.user_code.owns_loop:
            return first.data_ptr() == time.data_ptr()
        return (call.user_code.owns_loop or isinstance(time, (int, float))) and same(first, time)

    def keep_time(self, call: DenoiserCall, index: int) -> None:
        self.times[index] = copied(call.arguments[call.spec.time])

    def keep(self, output: Any, call: DenoiserCall, may_be_noisy: bool) -> None:
        """Holds a copy of a computed output until the scheduler steps."""
        for leaf in leaves(output):
            if leaf is not None and not (isinstance(leaf, Tensor) and leaf.is_floating_point()):
                what = f"a tensor of {leaf.dtype}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
                raise Unsupported(f"the denoiser returns {what}, which cannot be predicted")
        self.form = blank(output)
        self.values = widened(tensors(output))
        self.latents = call.latents.clone() if isinstance(call.latents, Tensor) and may_be_noisy else None
        self.times = {}

    def end_step(self) -> None:
        self.values = []
        self.latents = None

    def output(self, values: list[Tensor]) -> Any:
        return fill(self.form, values, cast=True)
