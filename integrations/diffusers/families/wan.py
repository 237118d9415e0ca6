"""Wan 2.1 and 2.2, with VACE and Animate. The zero padding is unmasked, so it can be folded but not dropped."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ...common.fallback import Unsupported
from ..model.family import Family, is_plain
from ..passes.batching import TEXT, Arguments, stack, stack_text
from ..passes.branches import DenoiserCall
from ..plans.cross import CrossPlan
from ..plans.plan import Plan
from ..plans.text_keys import TextKeys

IMAGE = "encoder_hidden_states_image"
TEXT_SLOTS = 512  # image-to-video takes this many slots from the end of its context as the text


class WanPlan(CrossPlan):
    def uses_fused_weights(self, stock: Any, attn: Any) -> bool:
        return attn.fused_projections


class WanImagePlan(WanPlan):
    """Serves image-to-video, where the context is `image, text`, and each part is attended on its own."""

    answers_by_constant = False

    def __init__(self, call: DenoiserCall) -> None:
        super().__init__(call)
        self.image_cache = self.new_cache()
        self.applied.append("input image prepared for attention once")

    def select(self, text: Tensor, mask: Tensor | None, may_bias: bool) -> TextKeys:
        # With any other length stock cuts its context in the wrong place. To cut it likewise, move no slot.
        self.miscut = text.shape[1] != TEXT_SLOTS
        if self.miscut:
            return TextKeys(text.clone(), [text.shape[1]] * len(text), bias=None, masked=0, folded=0)
        return super().select(text, mask, may_bias)

    def branch_keys(self, call: DenoiserCall) -> list[Any]:
        texts = super().branch_keys(call)
        image = call.arguments.get(IMAGE)
        images = [None] * len(texts) if image is None else image.tensor_split(len(texts))  # first and last frame
        return [(text, own, self.miscut) for text, own in zip(texts, images, strict=True)]

    def fill(self, layer: int, stock: Any, attn: Any, context: Tensor) -> None:
        cut = context.shape[1] - (TEXT_SLOTS if self.miscut else self.text.shape[1])
        image, text = context[:, :cut], context[:, cut:]
        if self.miscut:
            self.cache.key_values_lens = self.lengths = [text.shape[1]] * len(text)
        super().fill(layer, stock, attn, text)
        if not image.shape[1]:
            return

        def to_kv(x: Tensor) -> tuple[Tensor, Tensor]:
            is_fused = attn.fused_projections
            k, v = attn.to_added_kv(x).chunk(2, dim=-1) if is_fused else (attn.add_k_proj(x), attn.add_v_proj(x))
            return attn.norm_added_k(k), v

        self.image_cache.key_values_lens = lengths = [image.shape[1]] * len(image)
        keys, values = self.project(1, layer, attn.heads, image, lengths, to_kv)
        self.image_cache.key_cache[layer], self.image_cache.value_cache[layer] = keys, values

    def look_up(self, layer: int, attn: Any, q: Tensor) -> Tensor:
        out = super().look_up(layer, attn, q)
        if self.image_cache.key_values_lens is None:
            return out
        return out + self.attend_over(self.image_cache, layer, q, attn.heads, None)


def plan(call: DenoiserCall) -> Plan:
    if call.spec.model.config.added_kv_proj_dim is not None:
        return WanImagePlan(call)
    if call.arguments.get(IMAGE) is not None:
        raise Unsupported("this Wan model was given image embeddings but has no projections for them")
    return WanPlan(call)


def pack(calls: list[Arguments], rows: int) -> Arguments:
    # Image-to-video finds its text by counting slots, so it takes no padding.
    return stack_text(calls, rows) if calls[0].get(IMAGE) is None else stack(calls, rows, (TEXT, IMAGE))


FAMILY = Family(
    name="Wan",
    model="WanTransformer3DModel",
    layers=r"blocks\.\d+\.attn2",
    processors=("WanAttnProcessor",),
    kv_sources=("condition_embedder",),
    condition=(TEXT, IMAGE),
    plan=plan,
    blockwise=is_plain,
    pack=pack,
)
VACE = replace(
    FAMILY,
    name="Wan VACE",
    model="WanVACETransformer3DModel",
    layers=r"(vace_)?blocks\.\d+\.attn2",
    pack=None,
)
ANIMATE = Family(
    name="Wan Animate",
    model="WanAnimateTransformer3DModel",
    processors=("WanAttnProcessor", "WanAnimateFaceBlockAttnProcessor"),
    by_reference=("face_pixel_values",),
    blockwise=is_plain,
)
