"""OmniGen. A row is `padding, text and input images, time token, output image`, and all before the time is fixed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cfgcache.attention import KVSource, Layout

from ...common.fallback import Unsupported
from ..model.family import Family
from ..passes.batching import Arguments
from ..passes.branches import DenoiserCall
from ..plans.plan import check_unused
from ..plans.prefix import PrefixPlan, Rotary

SAMPLED_IMAGES = (
    "OmniGen samples its input images' latents from torch's global generator, so their K/V recur only if each call "
    "follows the same torch.manual_seed; vary the image with generator="
)


class OmniGenPlan(PrefixPlan):
    def __init__(self, call: DenoiserCall) -> None:
        ids = call.arguments["input_ids"]
        mask = call.arguments["attention_mask"]
        if ids is None or mask is None or mask.ndim != 3 or len(mask) != len(ids) or mask.dtype == torch.bool:
            raise Unsupported("OmniGen was not given a prompt with a [batch, tokens, tokens] mask")
        batch, slots = ids.shape
        keep = torch.stack([_visible_prefix(row, slots) for row in mask])
        positions = call.arguments["position_ids"].view(-1, mask.shape[1])
        self.positions = positions[:, slots:].clone()
        # The rotary factors switch on the largest position, which must therefore stay in view.
        if self.positions.max() < positions.max():
            raise Unsupported("OmniGen's output image does not have the last positions")
        self.rows, self.columns = keep.nonzero(as_tuple=True)
        super().__init__(call, keep.sum(1).tolist(), batch * slots)
        self._joined: dict[tuple[int, torch.device], tuple[Layout, Tensor]] = {}

    def branch_keys(self, call: DenoiserCall) -> list[Any]:
        arguments = call.arguments
        keys = []
        if arguments["input_img_latents"]:
            self.advice = SAMPLED_IMAGES
        for row, ids in enumerate(arguments["input_ids"]):
            own = _take_images(arguments, slice(row, row + 1))
            mask = arguments["attention_mask"][row]
            # The mask is too large to hash. Its row and column sums identify a causal mask's spans.
            prefix = mask[: len(ids), : len(ids)]
            sums = [prefix.sum(dim, dtype=torch.float32) for dim in (0, 1)]
            positions = own.pop("position_ids").view(-1, len(mask))
            keys.append((ids, own, sums, mask[-1, : len(ids)], positions[0, : len(ids)], positions.max()))
        return keys

    def prepare(self, arguments: Arguments) -> Arguments:
        # The model applies row 0's rotary positions to every row, and so it does with these.
        return {"input_ids": None, "attention_mask": None, "position_ids": self.positions} if self.filled else {}

    def attention(
        self,
        stock: Any,
        attn: Any,
        /,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None,
        image_rotary_emb: tuple[Tensor, Tensor],
        **kwargs: Any,
    ) -> Tensor:
        check_unused(stock, (), kwargs)
        batch, tokens, _ = hidden_states.shape
        device = hidden_states.device
        layer = self.survey.layers[attn]
        head_dim = image_rotary_emb[0].shape[-1]
        if not self.filled:
            rows, columns = self.rows.to(device), self.columns.to(device)
            prefix = hidden_states[rows, columns]
            rotate = Rotary(*(x.to(device)[columns] for x in image_rotary_emb))
            k = rotate(attn.to_k(prefix).unflatten(-1, (-1, head_dim)))
            self.store(layer, k, attn.to_v(prefix).unflatten(-1, (-1, head_dim)))
            del prefix, rotate
            return stock(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)

        rotate = self.rotary(*image_rotary_emb, device)
        flat = hidden_states.flatten(0, 1)
        q, k = (rotate(to(flat).view(batch, tokens, -1, head_dim)).flatten(0, 1) for to in (attn.to_q, attn.to_k))
        if self.context.options.kv_bits:
            self.context.record_quantised()
        k, v = KVSource((k, attn.to_v(flat).view(k.shape)), self.cache, layer).packed(self.layout(q))
        layout, time_mask = self._after_prefix(tokens, q)
        out = self.attend(layer, q, KVSource((k, v)), layout)
        # The time tokens do not see the image. They are so few that one masked call over all keys serves them.
        q, k, v = (x.transpose(0, 1)[None] for x in (q[::tokens], k, v))
        out[::tokens] = F.scaled_dot_product_attention(q, k, v, time_mask)[0].transpose(0, 1)
        return attn.to_out[0](out.reshape(batch, tokens, -1))

    def _after_prefix(self, tokens: int, q: Tensor) -> tuple[Layout, Tensor]:
        """Returns the layout of keys `prefix 0, time 0, image 0, prefix 1, ...`, and the time tokens' mask."""
        if (tokens, device := q.device) not in self._joined:
            sizes = [length + tokens for length in self.lengths]
            seen = (torch.arange(size, device=device)[None] <= size - tokens for size in sizes)
            mask = torch.block_diag(*seen).to(q.dtype).log()  # or SDPA would convert it in every layer
            self._joined[tokens, device] = Layout([tokens] * len(sizes), sizes, device), mask
        return self._joined[tokens, device]


def _visible_prefix(mask: Tensor, slots: int) -> Tensor:
    """Returns which prefix slots one row's image sees.

    Raises `Unsupported` unless the mask has the shape that the plan relies on.
    """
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
    """Returns the image arguments of some rows.

    The input images of all rows lie in one list, in the order of the spans that they fill.
    """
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
    model="OmniGenTransformer2DModel",
    layers=r"layers\.\d+\.self_attn",
    processors=("OmniGenAttnProcessor2_0",),
    condition=("input_ids", "input_img_latents", "input_image_sizes", "position_ids", "attention_mask"),
    by_reference=("attention_mask",),  # about 800 MB for an edit at 1024 px
    plan=OmniGenPlan,
    take_rows=_take_images,
)
