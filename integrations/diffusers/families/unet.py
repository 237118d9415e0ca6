"""SD 1.5, SD 2 and SDXL. The class also serves many other models, which its config tells apart."""

from typing import Any

from ...common.fallback import Unsupported
from ..model.family import Family, Stage
from ..passes.batching import MASK, TEXT, Arguments
from ..passes.branches import DenoiserCall
from ..plans.cross import CrossPlan
from ..plans.plan import Plan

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


def plan(call: DenoiserCall) -> Plan:
    model = call.spec.model
    for name, known in KNOWN.items():
        value = model.config[name]
        if not known.issuperset(value if isinstance(value, (list, tuple)) else [value]):
            raise Unsupported(f"the UNet has {name}={value!r}, unlike Stable Diffusion's")
    has_adapter = any(type(each).__name__ == "IPAdapterAttnProcessor2_0" for each in call.survey.processors)
    if has_adapter != (model.config.encoder_hid_dim_type == "ip_image_proj"):
        raise Unsupported("the UNet has only a part of an IP-Adapter")
    if has_adapter:
        # Its processors run as they are, with their scales and masks, and only the text's projections are kept.
        return Plan(call, text_stages=(rf"{LAYERS}\.to_[kv]",))
    return CrossPlan(call)


def image_stages(model: Any, arguments: Arguments) -> tuple[Stage, ...] | None:
    """Returns the layers before the first cross-attention, or None if the time embedding holds the prompt (SDXL)."""
    if model.config.addition_embed_type or model.class_embedding is not None:
        return None
    return (r"down_blocks\.0\.(resnets\.0|attentions\.0\.transformer_blocks\.0\.attn1)",)


FAMILY = Family(
    name="Stable Diffusion",
    model="UNet2DConditionModel",
    layers=LAYERS,
    processors=("AttnProcessor2_0", "FusedAttnProcessor2_0", "IPAdapterAttnProcessor2_0"),
    sources=(),
    condition=(TEXT, MASK),
    plan=plan,
    latents="sample",
    image_stages=image_stages,
    image_inputs="sample|timestep|timestep_cond|attention_mask|cross_attention_kwargs",
)
