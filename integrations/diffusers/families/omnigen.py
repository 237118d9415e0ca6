"""OmniGen. A row is `padding, text and input images, time token, output image`, and all before the time is fixed."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_omnigen import OmniGenAttnProcessor2_0, OmniGenTransformer2DModel
from torch import Tensor

from cfgcache.context import Context

from ...common.fallback import Unsupported
from ..family import Arguments, Family
from ..plans.prefix import PrefixPlan, rotate


class OmniGenPlan(PrefixPlan):
    def __init__(self, model: Any, arguments: Arguments, call: Context, num_layers: int) -> None:
        ids, mask = arguments["input_ids"], arguments["attention_mask"]
        if ids is None or mask is None or mask.ndim != 3 or len(mask) != len(ids) or mask.dtype == torch.bool:
            raise Unsupported("OmniGen was not given a prompt with a [batch, tokens, tokens] mask")
        batch, self.slots = ids.shape
        keep = torch.stack([_visible_prefix(row, self.slots) for row in mask])
        positions = arguments["position_ids"].view(-1, mask.shape[1])
        self.positions = positions[:, self.slots :].contiguous()
        # The rotary factors switch on the largest position, which must therefore stay in view.
        if self.positions.max() < positions.max():
            raise Unsupported("OmniGen's output image does not have the last positions")
        self.rows, self.columns = keep.nonzero(as_tuple=True)
        super().__init__(call, num_layers, keep.sum(1).tolist(), batch * self.slots)

    def arguments(self, arguments: Arguments, first: bool) -> Arguments:
        # The model applies row 0's rotary positions to every row, and so it does with these.
        return {} if first else {"input_ids": None, "attention_mask": None, "position_ids": self.positions}

    def process(self, layer: int, stock: Any, attn: Any, /, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        cos, sin = (table.to(hidden_states.device) for table in kwargs["image_rotary_emb"])
        heads = (-1, cos.shape[-1])
        if not self.filled(layer):
            rows, columns = self.rows.to(cos.device), self.columns.to(cos.device)
            prefix = hidden_states[rows, columns]
            k = rotate(attn.to_k(prefix).unflatten(-1, heads), cos[columns], sin[columns])
            self.store(layer, k, attn.to_v(prefix).unflatten(-1, heads))
            del prefix
            return stock(attn, hidden_states, **kwargs)

        q = rotate(attn.to_q(hidden_states).unflatten(-1, heads), cos, sin)
        k = rotate(attn.to_k(hidden_states).unflatten(-1, heads), cos, sin)
        v = attn.to_v(hidden_states).unflatten(-1, heads)
        out = self.attend_after_prefix(layer, q, k, v)
        out[:, :1] = self.attend_after_prefix(layer, q[:, :1], k[:, :1], v[:, :1])  # the time does not see the image
        return attn.to_out[0](out.flatten(2))


def _visible_prefix(mask: Tensor, slots: int) -> Tensor:
    """Which prefix slots one row's image sees, once its mask is shown to have the shape that the plan relies on."""
    keep = mask[-1, :slots] == 1
    time, image = mask[slots], mask[slots + 1 :]
    if not (
        (mask[slots:, :slots] == keep).all()
        and time[slots] == 1
        and not time[slots + 1 :].any()
        and (image[:, slots:] == 1).all()
        # Kept tokens see themselves, and nothing that changes. Padding changes, because it sees everything.
        and (mask.diagonal()[:slots] == 1)[keep].all()
        and not mask[:slots, slots:].any(1)[keep].any()
        and not mask[:slots, :slots][:, ~keep].any(1)[keep].any()
    ):
        raise Unsupported("OmniGen's attention mask is not a fixed prefix followed by the time and the image")
    return keep


def _take_images(arguments: Arguments, rows: slice) -> Arguments:
    """The input images of all rows lie in one list, in the order of the spans that they fill."""
    spans = arguments["input_image_sizes"]
    owners = [row for row in spans for _ in spans[row]]
    chosen = range(rows.start, rows.stop)
    images = [image for image, row in zip(arguments["input_img_latents"], owners, strict=False) if row in chosen]
    return {
        "position_ids": arguments["position_ids"],  # every row takes row 0's, and the rotary factors go by all
        "input_img_latents": images,
        "input_image_sizes": {row - rows.start: spans[row] for row in spans if row in chosen},
    }


FAMILY = Family(
    name="OmniGen",
    model=OmniGenTransformer2DModel,
    layers=r"layers\.\d+\.self_attn",
    processors=(OmniGenAttnProcessor2_0,),
    condition=("input_ids", "input_img_latents", "input_image_sizes", "position_ids"),
    bulky=("attention_mask",),  # about 800 MB for an edit at 1024 px
    plan=OmniGenPlan,
    take_rows=_take_images,
)
