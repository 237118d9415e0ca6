"""Every swept pipeline, by its class's name less "Pipeline"."""

import importlib.util

from . import families, modular, others, unets
from .assembly import assemble, expand
from .discovery import is_current

ORDINARY = unets.RECIPES | families.RECIPES | others.RECIPES
MODULAR = {f"{name}Modular": recipe for name, recipe in modular.RECIPES.items()}
RECIPES = ORDINARY | MODULAR
_NEED_TORCHVISION = expand("OmniGen Cosmos{TextToWorld,VideoToWorld,2TextToImage,2VideoToWorld,2_5_PredictBase}")

# Guided pipelines with no recipe. LongCat-Image and Kandinsky 6 are of supported families, and have fixtures.
NOT_SWEPT = {
    "of no family; tests/tools/test_sound.py runs them, exact and under a budget": "AceStep AudioLDM2 StableAudio{,3}",
    "they need a working vision-language processor": "DreamLite{,Mobile} JoyImageEditPlus LongCatImage{,Edit}",
    "their configs or inputs need a recipe of their own": "BriaFibo2 Cosmos2_5_Transfer Kandinsky6TI2VA SanaWM",
    "stock raises TypeError, passing encode_prompt a keyword that it lacks": "EasyAnimateControl",
}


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
