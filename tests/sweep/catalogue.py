"""Every swept pipeline, by its class's name less "Pipeline"."""

import importlib.util

from . import families, modular, others, unets
from .assembly import assemble, expand
from .discovery import is_current

ORDINARY = unets.RECIPES | families.RECIPES | others.RECIPES
MODULAR = {f"{name}Modular": recipe for name, recipe in modular.RECIPES.items()}
RECIPES = ORDINARY | MODULAR
_NEED_TORCHVISION = expand("OmniGen Cosmos{TextToWorld,VideoToWorld,2TextToImage,2VideoToWorld,2_5_PredictBase}")


def lacking(name):
    """Why it cannot run here, if so."""
    if name in _NEED_TORCHVISION and not importlib.util.find_spec("torchvision"):
        return "the stock pipeline needs torchvision"
    if name in ORDINARY and not is_current(name):
        return "this release of diffusers has retired it"
    return None


def build(name):
    return (modular.assemble if name in MODULAR else assemble)(name, RECIPES[name])


def classes(names):
    """Without the variants."""
    return {name.partition("-")[0] for name in names}
