"""Decides whether a model, as it stands now, is one whose tokens can be packed."""

from typing import Any

from torch import nn

from ..common import modules
from ..common.fallback import Unsupported
from ..common.quantised import is_token_wise
from . import internals

# In these, tokens meet in causal attention and nowhere else, and a token's place comes from `position_ids` alone.
FAMILIES = {
    "LlamaForCausalLM": "Llama",
    "Qwen2ForCausalLM": "Qwen2",
    "Qwen3ForCausalLM": "Qwen3",
    "MistralForCausalLM": "Mistral",
    "Gemma3ForCausalLM": "Gemma 3",
    "Gemma3ForConditionalGeneration": "Gemma 3",
    "Phi3ForCausalLM": "Phi-3",
    "MixtralForCausalLM": "Mixtral",
    "GPT2LMHeadModel": "GPT-2",
    "GPTNeoXForCausalLM": "GPT-NeoX",
    "OPTForCausalLM": "OPT",
    "Emu3ForCausalLM": "Emu3",
    "Emu3ForConditionalGeneration": "Emu3",
    "ChameleonForConditionalGeneration": "Chameleon",
}
_FEATURES = {
    "attn_logit_softcapping": "an attention softcap",
    "attention_chunk_size": "chunked attention",
    "use_bidirectional_attention": "bidirectional attention",
    "add_cross_attention": "cross-attention",
    "is_encoder_decoder": "an encoder",
}
_DECORATORS = ("transformers", "kernels")
_FIXED_ROPE = {"default", "linear", "llama3", "yarn"}
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}


def family(model: Any) -> str:
    """Returns the name of the model's family. Raises `Unsupported` if it has none, or cannot be packed."""
    name = type(model).__name__
    config = model.config.get_text_config(decoder=True)
    if method := internals.replaced_method(model):
        raise Unsupported(f"{name} has a {method} of its own, which may apply CFG in its own way")
    if feature := _feature(model, config):
        raise Unsupported(f"{name} has {feature}")
    if name not in FAMILIES or not type(model).__module__.startswith("transformers.models."):
        raise Unsupported(f"{name} is not of a supported family, which docs/models.md lists")
    choice, function = internals.attention_choice(model, config)
    if choice.startswith("paged") or not modules.is_library_code(function, "transformers"):
        raise Unsupported(f"the attention implementation {choice!r} is not one of transformers' plain ones")
    if choice == "eager" and getattr(config, "reorder_and_upcast_attn", False):
        raise Unsupported(f"{name} has an attention of its own, reorder_and_upcast_attn")
    return FAMILIES[name]


def hooked_module(model: Any) -> str | None:
    """Returns the name of a module that has a user's hook, or None.

    Raises `Unsupported` if any module could treat a token by its place in the batch.
    """
    named = [(name or "the model", module) for name, module in model.named_modules()]
    for name, module in named:
        # peft adds its layers in training mode, with their dropout.
        if module.training and (module is model or getattr(module, "p", 0) or getattr(module, "attention_dropout", 0)):
            raise Unsupported(f"{name} is in training mode; call model.eval()")
        if not (isinstance(module, nn.Linear) or modules.is_library_code(_unwrapped(module), "transformers")):
            raise Unsupported(f"{name} has a forward from outside transformers, which may mix the branches' tokens")
        if not is_token_wise(module):
            raise Unsupported(f"{name} may quantise its input, and one branch would then change the other's result")
    names = {module: name for name, module in named}
    for module in (custom := modules.customised(names)):
        name = names[module]
        if (what := modules.foreign_forward(module)) and not internals.is_sharded_by_feature(module):
            raise Unsupported(f"{name} {what}")
        if module is not model and modules.is_compiled(module):
            raise Unsupported(f"{name} is compiled by itself; compile the whole model instead")
    return next((names.get(each, "every module") for each in (*custom, None) if modules.has_users_hook(each)), None)


def _unwrapped(module: nn.Module) -> Any:
    """Returns the class's forward, without the decorators that transformers puts on it."""
    forward: Any = type(module).forward
    while hasattr(forward, "__wrapped__") and modules.is_library_code(forward, *_DECORATORS):
        forward = forward.__wrapped__
    return forward


def _feature(model: Any, config: Any) -> str | None:
    """Returns a feature of the model that packed causal attention would get wrong, or None."""
    if feature := next((text for key, text in _FEATURES.items() if getattr(config, key, None)), None):
        return feature
    if getattr(config, "is_causal", True) is False:
        return _FEATURES["use_bidirectional_attention"]
    if _RECURRENT_LAYERS & set(getattr(config, "layer_types", None) or ()) or hasattr(config, "state_size"):
        return "recurrent layers"
    for module in model.modules():
        if hasattr(module, "sinks"):
            return "attention sinks"
        rope = vars(module).get("rope_type", {})
        if kinds := set(rope.values() if isinstance(rope, dict) else [rope]) - _FIXED_ROPE:
            return f"{min(kinds)} RoPE, which may depend on the length"
    return None
