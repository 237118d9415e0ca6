"""cfgcache for diffusers pipelines. docs/design.md follows one call through these files."""

from .registry import register_family

__all__ = ["register_family"]
