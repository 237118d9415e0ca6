"""The arithmetic of a budget: which steps run, how the others are predicted, and how both are fitted."""

from .predictor import History
from .profile import Profile
from .schedule import MIN_REAL_STEPS, Step, real_steps, steps_between

__all__ = ["MIN_REAL_STEPS", "History", "Profile", "Step", "real_steps", "steps_between"]
