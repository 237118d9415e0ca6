"""cfgcache for diffusers pipelines. docs/design.md follows one call through these files."""

from typing import Any

__all__ = ["register_family"]


def __getattr__(name: str) -> Any:
    """Imports diffusers only on use, so that the command line's --help is answered at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .registry import register_family

    return register_family
