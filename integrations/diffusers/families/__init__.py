"""The supported model families, by denoiser class."""

from . import cosmos3, ltx, omnigen, pixart, sana, unet, wan

FAMILIES = {module.FAMILY.model: module.FAMILY for module in (cosmos3, ltx, omnigen, pixart, sana, unet, wan)}
