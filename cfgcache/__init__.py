"""Cheaper classifier-free guidance: `cfgcache.enable(pipe)`, then call the pipeline as before."""

from pkgutil import extend_path

from . import sampling
from .attention import varlen_attention
from .budget import Profile
from .cache import CacheFullError, NaiveCache, PagedCache, StaticCache
from .plugin import disable, enable
from .report import FallbackError, FallbackWarning, Report
from .tools import calibrate, compare, sample

__version__ = "0.2.0"

# In a checkout this folder hides the installed package, and only that one holds `cfgcache.integrations`.
__path__ = extend_path(__path__, __name__)

__all__ = ["FallbackError", "FallbackWarning", "Profile", "Report", "calibrate", "compare", "disable", "enable"]
__all__ += ["sample"]
__all__ += ["CacheFullError", "NaiveCache", "PagedCache", "StaticCache", "sampling", "varlen_attention"]  # the blocks
