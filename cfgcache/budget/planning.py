"""Turns a budget into the default rule's policy for a loop, and tells the user what to expect of it."""

from ..context import Context
from ..facts import Fact
from ..report import counted
from .placement import computed_steps
from .policy import Policy
from .rule import default_rule
from .schedule import CONDITIONAL, MIN_COMPUTED_STEPS, SKIPPED, Loop, as_passes, computed_count
from .windows import Windows

QUIET_EXCESS = 0.15  # over the budget, which covers a restart or two
SURE_STEPS = 6  # with fewer computed, a run of that many steps came closer to stock on some of the trained models
FEW_STEPS = "only {0} steps are computed, so a shorter run may be closer to stock; cfgcache.compare shows both"
NOISE_WARNING = "the sampler adds noise, so under a budget the result can differ much from stock's"


def plan_budget(
    context: Context, loop: Loop, affordable: float, overhead: float = 0, least: int = MIN_COMPUTED_STEPS
) -> Policy:
    """Returns the policy that computes the `affordable` steps in full, or at `least` so many.

    If those and the `overhead` would cost what stock does, it computes every step.
    """
    length = len(loop.steps)
    is_guidance = context.options.predict == "guidance"
    count = computed_count(affordable, length, least)
    full = computed_steps(loop, count if count + overhead < length else length)
    if is_guidance and 1 not in full:  # it shows whether the conditional branch can run alone
        full = computed_steps(loop, count - 1) | {1}
    if affordable + 1e-6 < least:
        reason = f"a run of {counted(length, 'step')} needs {len(full)} of them in full"
        if is_guidance:
            reason += ' with predict="guidance", which also runs the conditional branch in all others'
        context.state(Fact.OVERSPEND, reason)
    if len(full) < min(length, SURE_STEPS) and not is_guidance:
        context.state(Fact.DOUBT, FEW_STEPS.format(len(full)))
    policy = default_rule(loop, as_passes(full, length, CONDITIONAL if is_guidance else SKIPPED))
    if is_guidance:
        policy.saving = "guidance predicted"
    if len(full) < length and loop.noisy:
        context.state(
            Fact.SAVING,
            "noisy steps averaged" if isinstance(policy, Windows) else "last estimate reused in noisy steps",
        )
        context.state(Fact.CAUTION, NOISE_WARNING)
    return policy


def plan_to_target(context: Context, loop: Loop, share: float) -> Policy:
    """Returns the policy for a share of the steps that audits have chosen, which so needs no warning."""
    length = len(loop.steps)
    least = min(MIN_COMPUTED_STEPS, length)
    if share * length + 1e-6 < least:
        context.state(Fact.OVERSPEND, f"a run of {counted(length, 'step')} needs {least} of them in full")
    policy = default_rule(loop, as_passes(computed_steps(loop, computed_count(share * length, length)), length))
    policy.saving = "steps predicted to a target"
    return policy
