"""Cosmos3. The causal `und` tower reads only the prompt; the `gen` tower attends over it."""

from typing import Any

import torch
from torch import Tensor

from cfgcache.attention import KVSource
from cfgcache.patching import Slot

from ...common.fallback import Unsupported
from .. import internals
from ..model.family import Family, is_plain
from ..passes.batching import Arguments, stack
from ..passes.branches import DenoiserCall
from ..plans.plan import check_unused, skip_if_empty
from ..plans.prefix import PrefixPlan, Rotary

# Places in the joint sequence, which move when the prompt is taken out.
INDEXES = [f"{kind}_{use}_indexes" for kind in ("vision", "sound", "action") for use in ("sequence", "mse_loss")]


class Cosmos3Plan(PrefixPlan):
    outputs = 2

    def __init__(self, call: DenoiserCall) -> None:
        arguments = call.arguments
        if internals.is_sharded(call.spec.model):
            raise Unsupported("the denoiser uses context parallelism")
        length = arguments["und_len"]
        text = arguments["text_indexes"]
        indexes = {name: arguments[name] - length for name in INDEXES if arguments.get(name) is not None}
        if (text >= length).any() or any((places < 0).any() for places in (text, *indexes.values())):
            raise Unsupported("Cosmos3's understanding tokens are not the prompt alone")
        super().__init__(call, [part.arguments["und_len"] for part in call.parts] or [length], length)
        self.without_prompt = {
            "input_ids": arguments["input_ids"][:0],
            "text_indexes": text[:0],
            "position_ids": arguments["position_ids"][..., length:].clone(),
            "und_len": 0,
            "sequence_length": arguments["sequence_length"] - length,
            **indexes,
        }

    def branch_keys(self, call: DenoiserCall) -> list[Any]:
        ids, text, positions = (call.arguments[name] for name in ("input_ids", "text_indexes", "position_ids"))
        return [] if call.parts else [(ids, text, positions[..., : self.lengths[0]])]

    def prepare(self, arguments: Arguments) -> Arguments:
        return self.without_prompt if self.filled else {}

    def slots(self) -> list[Slot]:
        model = self.survey.model
        return [*super().slots(), *(skip_if_empty(layer, "mlp", model.config.hidden_size) for layer in model.layers)]

    def attention(
        self, stock: Any, attn: Any, /, und: Tensor, gen: Tensor, rotary: tuple[Tensor, ...], *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        check_unused(stock, args, kwargs)
        layer = self.survey.layers[attn]
        heads = (-1, attn.head_dim)
        if not self.filled:
            k = attn.norm_k(attn.to_k(und).unflatten(-1, heads))
            if attn.k_norm_und_for_gen is not None:
                k = attn.k_norm_und_for_gen(k)
            self.store(layer, Rotary(*rotary[:2])(k), attn.to_v(und).unflatten(-1, heads))
            # Stock attends over one sequence, so packed branches go one by one.
            unds = zip(*(part.split(self.lengths) for part in (und, *rotary[:2])), strict=True)
            gens = zip(*(part.chunk(len(self.lengths)) for part in (gen, *rotary[2:])), strict=True)
            outs = [stock(attn, u, g, (*ur, *gr)) for (u, *ur), (g, *gr) in zip(unds, gens, strict=True)]
            return outs[0] if len(outs) == 1 else (torch.cat([u for u, _ in outs]), torch.cat([g for _, g in outs]))

        rotate = self.rotary(rotary[2], rotary[3], gen.device)
        q = rotate(attn.norm_added_q(attn.add_q_proj(gen).unflatten(-1, heads)))
        k = rotate(attn.norm_added_k(attn.add_k_proj(gen).unflatten(-1, heads)))
        v = attn.add_v_proj(gen).unflatten(-1, heads)
        out = self.attend(layer, q, KVSource((k, v), self.cache, layer), self.layout(q))
        return torch.empty_like(und), attn.to_add_out(out.flatten(1))  # `und` has no tokens


def pack(calls: list[Arguments], rows: int) -> Arguments:
    """Joins the calls into one sequence: every branch's prompt, then every branch's generated tokens."""
    lengths = [call["und_len"] for call in calls]
    generated = calls[0]["sequence_length"] - lengths[0]
    if any(call["sequence_length"] - call["und_len"] != generated for call in calls):
        raise Unsupported("they generate different tokens")
    own = {"und_len", "sequence_length", "input_ids", "text_indexes", "position_ids", *INDEXES}
    rest = [{name: value for name, value in call.items() if name not in own} for call in calls]
    merged = stack(rest, None, [name for name, value in rest[0].items() if isinstance(value, list)])

    def shifted(name: str, shifts: list[int]) -> Tensor:
        return torch.cat([call[name] + shift for call, shift in zip(calls, shifts, strict=True)])

    shifts = [sum(lengths) + place * generated - length for place, length in enumerate(lengths)]
    merged |= {name: shifted(name, shifts) for name in INDEXES if calls[0].get(name) is not None}
    prompts, rests = zip(*(call["position_ids"].tensor_split([call["und_len"]], -1) for call in calls), strict=True)
    return merged | {
        "und_len": sum(lengths),
        "sequence_length": sum(lengths) + len(calls) * generated,
        "input_ids": torch.cat([call["input_ids"] for call in calls]),
        "text_indexes": shifted("text_indexes", [sum(lengths[:place]) for place in range(len(calls))]),
        "position_ids": torch.cat([*prompts, *rests], -1),
    }


FAMILY = Family(
    name="Cosmos3",
    model="Cosmos3OmniTransformer",
    layers=r"layers\.\d+\.self_attn",
    processors=("Cosmos3AttnProcessor",),
    condition=("und_len", "sequence_length", "input_ids", "text_indexes", "position_ids", *INDEXES),
    time="vision_timesteps",
    latents="vision_tokens",
    plan=Cosmos3Plan,
    blockwise=is_plain,
    pack=pack,
)
