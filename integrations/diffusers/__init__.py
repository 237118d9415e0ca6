"""cfgcache for diffusers pipelines. docs/design.md follows one call through these files."""

from .model.placement import offload_modulation
from .model.registry import register_family

__all__ = ["offload_modulation", "register_family"]
