"""SD 1.5, SD 2 and SDXL. The class also serves many other models, which its config tells apart."""

from typing import Any

from diffusers.models.attention_processor import AttnProcessor2_0, FusedAttnProcessor2_0, IPAdapterAttnProcessor2_0
from diffusers.models.unets.unet_2d_condition import UNet2DConditionModel

from cfgcache.context import Context

from ...common.fallback import Unsupported
from ..family import MASK, TEXT, Arguments, Family, Plan, Stage
from ..plans.cross import CrossPlan

LAYERS = r".*\.transformer_blocks\.\d+\.attn2"
# With any other value, something besides plain cross-attention reads the text.
KNOWN: dict[str, set[Any]] = {
    "down_block_types": {"DownBlock2D", "CrossAttnDownBlock2D"},
    "mid_block_type": {None, "UNetMidBlock2D", "UNetMidBlock2DCrossAttn"},
    "up_block_types": {"UpBlock2D", "CrossAttnUpBlock2D"},
    "addition_embed_type": {None, "text_time"},
    "encoder_hid_dim_type": {None, "ip_image_proj"},
    "only_cross_attention": {False},
    "dual_cross_attention": {False},
}


def plan(model: Any, arguments: Arguments, call: Context, num_layers: int) -> Plan:
    for name, known in KNOWN.items():
        value = model.config[name]
        if not known.issuperset(value if isinstance(value, (list, tuple)) else [value]):
            raise Unsupported(f"the UNet has {name}={value!r}, unlike Stable Diffusion's")
    has_adapter = any(isinstance(module, IPAdapterAttnProcessor2_0) for module in model.modules())
    if has_adapter != (model.config.encoder_hid_dim_type == "ip_image_proj"):
        raise Unsupported("the UNet has only a part of an IP-Adapter")
    if has_adapter:
        # Its processors run as they are, with their scales and masks, and only the text's projections are kept.
        kept = Plan(call, num_layers)
        kept.text_stages = (rf"{LAYERS}\.to_[kv]",)
        return kept
    return CrossPlan(model, arguments, call, num_layers)


def image_stages(model: Any, arguments: Arguments) -> tuple[Stage, ...] | None:
    """The layers before the first cross-attention, unless the time embedding holds the prompt, as SDXL's does."""
    if model.config.addition_embed_type or model.class_embedding is not None:
        return None
    return (r"down_blocks\.0\.(resnets\.0|attentions\.0\.transformer_blocks\.0\.attn1)",)


FAMILY = Family(
    name="Stable Diffusion",
    model=UNet2DConditionModel,
    layers=LAYERS,
    processors=(AttnProcessor2_0, FusedAttnProcessor2_0, IPAdapterAttnProcessor2_0),
    sources=(),
    condition=(TEXT, MASK, "cross_attention_kwargs"),
    plan=plan,
    latents="sample",
    image_stages=image_stages,
    image_inputs=("sample", "timestep", "timestep_cond", "attention_mask", "cross_attention_kwargs"),
)
