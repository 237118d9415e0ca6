"""Qwen-Image 2.1. Stock already caches each branch's prefix, and only reads that cache after the first step."""

from ..model.family import Family, is_plain
from ..passes.batching import Arguments


def blockwise(arguments: Arguments) -> bool:
    return arguments.get("kv_cache_mode") != "extract" and is_plain(arguments | {"kv_cache": None})


FAMILY = Family(
    name="Qwen-Image 2.1",
    model="QwenImage21Transformer2DModel",
    processors=("QwenImage21AttnProcessor", "QwenImage21FlexAttnProcessor"),
    blockwise=blockwise,
)
