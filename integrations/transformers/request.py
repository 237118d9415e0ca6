"""What one guided decoding loop asks for, read from its arguments."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache, UnbatchedClassifierFreeGuidanceLogitsProcessor

from ..common.fallback import Unsupported
from . import internals

IMAGE_INPUTS = ("pixel_values", "image_sizes", "mm_encoder_outputs")
_MODEL_INPUTS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "logits_to_keep", "return_dict"),
    *(internals.CACHE, *IMAGE_INPUTS),
}
_LOOP_ARGUMENTS = {
    *("logits_processor", "stopping_criteria", "generation_config", "streamer", "tokenizer"),
    *("inputs_tensor", "assistant_model", "assistant_tokenizer"),
}
_STOCK_SETTINGS = (
    *("output_attentions", "output_hidden_states", "prefill_chunk_size"),
    *("assistant_early_exit", "use_mtp", "speculation_type"),
)


@dataclass
class Request:
    scale: float
    negative: Tensor  # [rows, tokens], a row for each of the prompts'
    pads: list[int]  # the left padding of each prompt, then of each negative
    past: int  # the tokens, padding included, that the call's cache already holds
    new_tokens: int
    drafts: bool
    static: bool  # whether a static cache was asked for
    static_length: int  # the least that it should hold
    known_inputs: set[str]  # what the loop may give a forward

    @property
    def rows(self) -> int:
        return len(self.negative)


def stock_cache(model: Any) -> Any:
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def read_request(model: Any, input_ids: Tensor, arguments: dict[str, Any], drafts: bool) -> Request:
    """Returns what the loop asks for.

    Raises `Unsupported` for a loop that should be stock's, and `ValueError` for a bad negative prompt.
    """
    config = arguments["generation_config"]
    cache = arguments.get(internals.CACHE)
    guidance: Any = next(iter(arguments["logits_processor"]), None)
    if type(guidance) is not UnbatchedClassifierFreeGuidanceLogitsProcessor or guidance.model is not model:
        raise Unsupported("logits_processor has a CFG processor of its own; pass only guidance_scale")
    if setting := next((name for name in _STOCK_SETTINGS if getattr(config, name, None)), None):
        raise Unsupported(f"{setting} is set, which cfgcache does not handle")
    known = _MODEL_INPUTS.copy()
    # Gemma 3's processor marks image tokens, which attend both ways. All zeros is plain text.
    if (
        model.config.model_type == "gemma3"
        and (marks := arguments.get("token_type_ids")) is not None
        and not marks.any()
    ):
        known.add("token_type_ids")
    if unknown := internals.unknown_argument(arguments, known | _LOOP_ARGUMENTS):
        raise Unsupported(f"generate is given {unknown}, which cfgcache does not handle")
    if cache is None or not config.use_cache:
        raise Unsupported("use_cache is False, and the branches share a forward only with a cache")
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        raise Unsupported(f"cfgcache cannot fill {'an offloaded' if cache.offloading else 'a'} {type(cache).__name__}")
    past = int(cache.get_seq_length())
    padding = arguments.get("attention_mask")
    if past and arguments.get("inputs_embeds") is not None:
        raise Unsupported("the call continues from a cache with inputs_embeds; pass input_ids")
    if past and drafts:
        raise Unsupported("the call continues from a cache with assisted decoding, which feeds its tokens in again")
    if past and any(not layer.is_initialized or len(layer.keys) != len(input_ids) for layer in cache.layers):
        raise Unsupported("the call's cache does not have a row for each sequence in every layer")
    if any(
        own.is_sliding and own.get_max_length() != layer.get_max_length()
        for own, layer in zip(cache.layers, stock_cache(model).layers, strict=False)
        if internals.is_users(cache)
    ):
        raise Unsupported("the call's cache has other sliding windows than the model")
    if drafts and arguments.get("inputs_embeds") is not None:
        raise Unsupported("the call has both assisted decoding and inputs_embeds; pass input_ids")

    copies = max(config.num_beams, config.num_return_sequences)
    negative, mask = _negative(*internals.negative_prompt(guidance), input_ids, copies)
    prompt = input_ids if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
    if past and padding is not None and padding.shape[1] == past + prompt.shape[1]:  # only the new turn is given
        prompt = padding
    pads = _left_pads(padding, prompt, "prompt") + _left_pads(mask, negative, "negative prompt")
    if past and padding is not None and not max(pads[: len(prompt)]) < past < padding.shape[1]:
        raise Unsupported("the attention mask does not cover both the call's cache and a new turn")
    if config.num_beams > 1 and not (_repeats(negative, copies) and (mask is None or _repeats(mask, copies))):
        raise Unsupported("the beams of one prompt have different negative prompts")
    new_tokens = config.max_length - input_ids.shape[1]
    static = type(cache) is StaticCache
    static_length = getattr(config, "max_cache_len", None) or 0
    return Request(guidance.guidance_scale, negative, pads, past, new_tokens, drafts, static, static_length, known)


def _negative(ids: Tensor | None, mask: Tensor | None, prompts: Tensor, copies: int) -> tuple[Tensor, Tensor | None]:
    ids = prompts[:, -1:] if ids is None else ids
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.shape[1]:
        got = list(ids.shape) if isinstance(ids, Tensor) else type(ids).__name__
        raise ValueError(f"negative_prompt_ids must be a [rows, tokens] tensor with at least one token, got {got}")
    if len(ids) not in (1, len(prompts) // copies, len(prompts)):
        raise ValueError(f"negative_prompt_ids has {len(ids)} rows for {len(prompts) // copies} prompts")
    if mask is not None and mask.shape != ids.shape:
        raise ValueError(
            f"negative_prompt_attention_mask is {list(mask.shape)} but negative_prompt_ids is {list(ids.shape)}"
        )
    repeats = len(prompts) // len(ids)
    return ids.repeat_interleave(repeats, 0), None if mask is None else mask.repeat_interleave(repeats, 0)


def _repeats(rows: Tensor, copies: int) -> bool:
    return torch.equal(rows[::copies].repeat_interleave(copies, 0), rows)


def _left_pads(mask: Tensor | None, tokens: Tensor, name: str) -> list[int]:
    if mask is None:
        return [0] * len(tokens)
    if mask.shape != tokens.shape[:2]:
        raise Unsupported(f"the {name} is {list(tokens.shape[:2])} but its attention mask is {list(mask.shape)}")
    pads = (mask == 0).sum(1)
    places = torch.arange(mask.shape[1], device=mask.device)
    if not (mask[:, -1].all() and (mask == (places >= pads[:, None])).all()):
        raise Unsupported(f"a {name} is masked other than by left padding; set the tokenizer's padding_side to 'left'")
    return pads.tolist()
