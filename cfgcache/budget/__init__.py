"""The arithmetic of a budget: which steps run, and how the others are predicted."""

from .predictor import History
from .schedule import MIN_REAL_STEPS, Step, real_steps, steps_between

__all__ = ["MIN_REAL_STEPS", "History", "Step", "real_steps", "steps_between"]
