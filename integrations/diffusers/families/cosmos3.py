"""Cosmos3. The causal `und` tower reads only the prompt; the `gen` tower attends over it."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_cosmos3 import Cosmos3AttnProcessor, Cosmos3OmniTransformer
from torch import Tensor

from cfgcache.plugin import Call

from .. import internals
from ..family import Arguments, Family, Unsupported
from ..processors.prefix import PrefixPlan, rotate

# Places in the joint sequence, which move when the prompt is taken out.
INDEXES = [f"{kind}_{use}_indexes" for kind in ("vision", "sound", "action") for use in ("sequence", "mse_loss")]


class Cosmos3Plan(PrefixPlan):
    def __init__(self, model: Any, arguments: Arguments, call: Call, num_layers: int) -> None:
        if internals.is_sharded(model):
            raise Unsupported("the denoiser uses context parallelism")
        length, text = arguments["und_len"], arguments["text_indexes"]
        indexes = {name: arguments[name] - length for name in INDEXES if arguments.get(name) is not None}
        if (text >= length).any() or any((places < 0).any() for places in (text, *indexes.values())):
            raise Unsupported("Cosmos3's understanding tokens are not the prompt alone")
        super().__init__(call, num_layers, [length], length)
        self.without_prompt = {
            "input_ids": arguments["input_ids"][:0],
            "text_indexes": text[:0],
            "position_ids": arguments["position_ids"][..., length:].clone(),
            "und_len": 0,
            "sequence_length": arguments["sequence_length"] - length,
            **indexes,
        }

    def arguments(self, arguments: Arguments, first: bool) -> Arguments:
        return {} if first else self.without_prompt

    def process(
        self, layer: int, stock: Any, attn: Any, /, und: Tensor, gen: Tensor, rotary: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor]:
        heads = (-1, attn.head_dim)
        if not self.filled(layer):
            k = attn.norm_k(attn.to_k(und).unflatten(-1, heads))
            if attn.k_norm_und_for_gen is not None:
                k = attn.k_norm_und_for_gen(k)
            self.store(layer, rotate(k, *rotary[:2]), attn.to_v(und).unflatten(-1, heads))
            return stock(attn, und, gen, rotary)

        q = rotate(attn.norm_added_q(attn.add_q_proj(gen).unflatten(-1, heads)), *rotary[2:])
        k = rotate(attn.norm_added_k(attn.add_k_proj(gen).unflatten(-1, heads)), *rotary[2:])
        v = attn.add_v_proj(gen).unflatten(-1, heads)
        out = self.attend_after_prefix(layer, q[None], k[None], v[None])
        return torch.empty_like(und), attn.to_add_out(out[0].flatten(1))  # `und` has no tokens


FAMILY = Family(
    name="Cosmos3",
    model=Cosmos3OmniTransformer,
    layers=r"layers\.\d+\.self_attn",
    processors=(Cosmos3AttnProcessor,),
    sources=("",),
    condition=("und_len", "sequence_length", "input_ids", "text_indexes", "position_ids", *INDEXES),
    time="vision_timesteps",
    plan=Cosmos3Plan,
)
