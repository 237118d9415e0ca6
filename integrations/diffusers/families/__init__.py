"""The supported model families, by denoiser class."""

from ..family import Family
from . import (
    cosmos3,
    flux,
    flux3,
    folded,
    hunyuan_video15,
    ideogram4,
    krea2,
    ltx,
    ltx2,
    lumina2,
    omnigen,
    pixart,
    qwen_image,
    sana,
    unet,
    wan,
    z_image,
)

_MODULES = (
    *(cosmos3, flux, flux3, folded, hunyuan_video15, ideogram4, krea2, ltx, ltx2),
    *(lumina2, omnigen, pixart, qwen_image, sana, unet, wan, z_image),
)
FAMILIES = {each.model: each for module in _MODULES for each in vars(module).values() if isinstance(each, Family)}
