"""The arithmetic of a budget: which steps run, and what stands in for the others."""

from .predictor import Track
from .schedule import MIN_REAL_STEPS, Step, real_steps, steps_between

__all__ = ["MIN_REAL_STEPS", "Step", "Track", "real_steps", "steps_between"]
