"""The bundled demo pipeline."""

from ..tools.demo import FOLDER, SETTINGS, load

__all__ = ["FOLDER", "SETTINGS", "load"]
