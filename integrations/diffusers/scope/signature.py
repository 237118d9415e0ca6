"""What a pipeline takes and what it makes, read before it is called. A modular one says so in its blocks."""

import dataclasses
import inspect
from typing import Any

from .. import internals
from ..passes.batching import Arguments

IMAGES, VIDEO, SOUND, VALUES = "images", "video", "sound", "values"
# What each field of a result holds, in the order in which a loop steps them.
FIELDS = {
    **dict.fromkeys(("images", "image", "rgb", "prediction"), IMAGES),
    **dict.fromkeys(("frames", "videos", "video"), VIDEO),
    **dict.fromkeys(("audio", "audios", "sound"), SOUND),
    **dict.fromkeys(("action", "image_embeds", "image_embeddings"), VALUES),
}
LATENT_FIELDS = {"latents": IMAGES, "audio_latents": SOUND, "sound_latents": SOUND}  # of blocks that decode nothing
_PREPARED = {"image", "video", "image_embeds"}  # in a modular state, these are inputs that a block has worked on


def call_defaults(pipe: Any) -> Arguments:
    """Returns every argument of the pipeline's call with its default.

    One that has none has `inspect.Parameter.empty`, or None.
    """
    if not (blocks := internals.modular_blocks(pipe)):
        return {name: each.default for name, each in inspect.signature(pipe.__call__).parameters.items()}
    defaults = {}
    for each in (each for each in blocks[0].inputs if each.name):
        by_block = [default for default in (each.defaults_by_block or {}).values() if default is not None]
        defaults[each.name] = by_block[0] if len(set(map(repr, by_block))) == 1 else each.default
    return defaults


def result_fields(pipe: Any, arguments: Arguments) -> list[str] | None:
    """Returns the fields of what this call returns, or None if the pipeline's code does not tell."""
    if blocks := internals.modular_blocks(pipe):
        if asked := arguments.get("output"):
            return [asked] if isinstance(asked, str) else list(asked)
        made = [each.name for each in blocks[0].intermediate_outputs if each.name not in _PREPARED]
        return [name for name in made if name in FIELDS] or [name for name in made if name in LATENT_FIELDS] or made
    for call in (inspect.unwrap(vars(kind)["__call__"]) for kind in type(pipe).__mro__ if "__call__" in vars(kind)):
        names = [name for name in getattr(getattr(call, "__code__", None), "co_names", ()) if name.endswith("Output")]
        if kinds := [kind for name in names if dataclasses.is_dataclass(kind := call.__globals__.get(name))]:
            return [field.name for kind in kinds for field in dataclasses.fields(kind)]
    return None


def returns_latents(pipe: Any, arguments: Arguments) -> bool:
    fields = result_fields(pipe, arguments)
    return arguments.get("output_type") == "latent" or bool(fields and set(fields) <= LATENT_FIELDS.keys())


def stream_names(pipe: Any, arguments: Arguments) -> list[str]:
    """Returns what the loop's schedulers make, in the order of their steps."""
    fields = result_fields(pipe, {}) or ()
    names = dict.fromkeys(name for field, name in (FIELDS | LATENT_FIELDS).items() if field in fields)
    if VIDEO in names:
        names.pop(IMAGES, None)
    if not arguments.get("enable_sound", True):
        names.pop(SOUND, None)
    return list(names) or [IMAGES]
