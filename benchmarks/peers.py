"""Other step-skipping caches, set up for the demo model at 40 steps.

Apply a setting to a freshly loaded pipeline and call that once: diffusers' hooks keep their state between calls.
The settings are the best found at their cost in a search on this model, and are listed cheapest first.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from diffusers.hooks import (
    FirstBlockCacheConfig,
    TaylorSeerCacheConfig,
    apply_first_block_cache,
    apply_taylorseer_cache,
)
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry
from diffusers.hooks.hooks import CacheContext, _set_cache_context


def _open_context(transformer: Any) -> None:
    # Sana has no `cache_context`. It runs both guidance branches in one batch, so one context serves every step.
    _set_cache_context(transformer, CacheContext("cond_uncond"))


def first_block_cache(pipe: Any, threshold: float) -> None:
    # Sana's block is not registered. The hooks read its entry only as they attach, so the registry is left alone.
    metadata = TransformerBlockMetadata(return_hidden_states_index=0, _cls=type(pipe.transformer.transformer_blocks[0]))
    with patch.object(TransformerBlockRegistry, "get", return_value=metadata):
        apply_first_block_cache(pipe.transformer, FirstBlockCacheConfig(threshold))
    _open_context(pipe.transformer)


def taylorseer(pipe: Any, interval: int, warmup: int, order: int, lite: bool = False) -> None:
    config = TaylorSeerCacheConfig(
        cache_interval=interval,
        disable_cache_before_step=warmup,
        max_order=order,
        taylor_factors_dtype=torch.float32,  # the default, bfloat16, would round this float32 model's features
        # The default patterns match nothing in Sana. Like the paper, forecast attention and feed-forward layers.
        cache_identifiers=None if lite else [r"transformer_blocks\.\d+\.(attn1|attn2|ff)"],
        use_lite_mode=lite,
    )
    apply_taylorseer_cache(pipe.transformer, config)
    _open_context(pipe.transformer)


def dbcache(pipe: Any, threshold: float, warmup: int, order: int = 0) -> None:
    """An `order` above 0 adds the TaylorSeer calibrator."""
    import cache_dit

    # More computed blocks, a cap on consecutive cached steps and the preset step masks gain little or nothing here.
    config = cache_dit.DBCacheConfig(
        residual_diff_threshold=threshold,
        max_warmup_steps=warmup,
        Fn_compute_blocks=1,  # the default, 8, is more blocks than the model has
    )
    calibrator = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order) if order else None
    # cache-dit replaces `__call__` on the pipeline's class, so give it a class that no other pipeline has.
    pipe.__class__ = type(type(pipe).__name__, (type(pipe),), {})
    cache_dit.enable_cache(pipe, cache_config=config, calibrator_config=calibrator)


PEERS: dict[str, list[Callable[[Any], None]]] = {
    "FirstBlockCache": [partial(first_block_cache, threshold=limit) for limit in (0.3, 0.2, 0.12, 0.08, 0.05)],
    "TaylorSeer": [
        partial(taylorseer, interval=interval, warmup=warmup, order=2)
        for interval, warmup in ((7, 7), (4, 7), (3, 9), (2, 11), (2, 17))
    ],
    "TaylorSeer lite": [
        partial(taylorseer, interval=interval, warmup=warmup, order=order, lite=True)
        for interval, warmup, order in ((4, 3, 1), (4, 7, 2), (3, 9, 2), (2, 11, 2), (2, 17, 2))
    ],
}
if find_spec("cache_dit"):
    PEERS["cache-dit DBCache"] = [
        partial(dbcache, threshold=threshold, warmup=warmup)
        for threshold, warmup in ((0.3, 1), (0.3, 6), (0.15, 8), (0.08, 8), (0.05, 10))
    ]
    PEERS["cache-dit DBCache + TaylorSeer"] = [
        partial(dbcache, threshold=threshold, warmup=warmup, order=order)
        for threshold, warmup, order in ((0.3, 1, 1), (0.15, 2, 2), (0.1, 4, 2), (0.08, 8, 2), (0.05, 10, 2))
    ]
