"""The arithmetic of a budget: which steps run, how the others are predicted, and how both are fitted.

`import cfgcache` needs only torch, so the modules that use numpy are not imported here.
"""

from .engine import Engine
from .policy import History, OffCourse, Policy
from .profile import Profile
from .schedule import Loop, Step, steps_between

__all__ = ["Engine", "History", "Loop", "OffCourse", "Policy", "Profile", "Step", "steps_between"]
