"""The arithmetic of a budget: which steps run, how the others are predicted, and how both are fitted."""

from .policy import Calibrated, History, OffCourse, Policy, Rule
from .profile import Profile
from .schedule import MIN_COMPUTED_STEPS, Step, computed_steps, steps_between

__all__ = ["MIN_COMPUTED_STEPS", "Calibrated", "History", "OffCourse", "Policy", "Profile", "Rule", "Step"]
__all__ += ["computed_steps", "steps_between"]
