"""Stock language models built small, and the two oracles for guided `generate`."""

import torch
import transformers
from transformers import LogitsProcessorList

import cfgcache

VOCABULARY, IMAGE_TOKEN = 64, 63
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Large weights, so that the scores depend on every token and on its place.
COMMON = TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
TEXT = COMMON | {"intermediate_size": 48, "num_key_value_heads": 2}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = TEXT | MIXED | {"head_dim": 16}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
CODEC = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "attn_resolutions": []}
EMU_TOKENS = {"<image>": IMAGE_TOKEN, "<|extra_200|>": 62, "<|visual token 000000|>": 61}
CHAMELEON_TOKENS = {"<image>": IMAGE_TOKEN, "IMGIMGAZ": 61, "IMGIMGBZ": 62}

CONFIGS = {
    "LlamaForCausalLM": TEXT,
    "Qwen2ForCausalLM": TEXT | MIXED | {"use_sliding_window": True},
    "Qwen3ForCausalLM": TEXT | {"head_dim": 16},
    "MistralForCausalLM": TEXT | {"sliding_window": 4},
    "Gemma3ForCausalLM": GEMMA,
    "Gemma3ForConditionalGeneration": {
        "text_config": GEMMA,
        "vision_config": VISION | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE_TOKEN,
    },
    "Phi3ForCausalLM": TEXT | {"sliding_window": 5},
    "MixtralForCausalLM": TEXT | {"num_local_experts": 3},
    "GPT2LMHeadModel": COMMON | {"scale_attn_by_inverse_layer_idx": True},
    "GPTNeoXForCausalLM": COMMON | {"intermediate_size": 48},
    "OPTForCausalLM": COMMON | {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "Emu3ForCausalLM": TEXT,
    "Emu3ForConditionalGeneration": {
        "text_config": TEXT,
        "vq_config": CODEC | {"codebook_size": 1, "hidden_size": 32},
        "vocabulary_map": EMU_TOKENS,
    },
    "ChameleonForConditionalGeneration": TEXT
    | {
        "vq_config": CODEC | {"num_embeddings": 2, "embed_dim": 8, "latent_channels": 8, "resolution": 4},
        "vocabulary_map": CHAMELEON_TOKENS,
    },
}


def build(name="LlamaForCausalLM", **changes):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**CONFIGS.get(name, TEXT) | changes)).eval()
    model.generation_config.update(pad_token_id=0, eos_token_id=None)
    return model


def padded(lengths, device="cpu"):
    """Random tokens, padded on the left, and their mask."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return (torch.randint(3, 60, mask.shape) * mask).to(device), mask.long().to(device)


def arguments(prompts=(7,), negatives=(3,), device="cpu", **changes):
    given = dict(zip(("input_ids", "attention_mask"), padded(prompts, device), strict=True))
    if negatives:
        given["negative_prompt_ids"], given["negative_prompt_attention_mask"] = padded(negatives, device)
    return given | {"guidance_scale": 2.5, "max_new_tokens": 8} | changes


def generate(model, **given):
    torch.manual_seed(1)
    return model.generate(**{"return_dict_in_generate": True, "output_scores": True, "output_logits": True} | given)


def enabled(model, given, **options):
    """The output and the report of a call that must not fall back."""
    with cfgcache.enable(model, strict=True, **options) as handle:
        output = generate(model, **given)
    assert "both branches in one forward" in handle.report().applied
    return output, handle.report()


def cache_free(model, given):
    """Guidance that computes each negative whole, alone and unpadded, at every token. Drafts are left out."""
    given = {
        name: value for name, value in given.items() if name not in ("prompt_lookup_num_tokens", "assistant_model")
    }
    scale, start = given.pop("guidance_scale"), given["input_ids"].shape[1]
    ids = given.pop("negative_prompt_ids", given["input_ids"][:, -1:])
    mask = given.pop("negative_prompt_attention_mask", torch.ones_like(ids)).bool()

    def guide(input_ids, scores):
        negatives = []
        for row, tokens in enumerate(input_ids):
            own = row * len(ids) // len(input_ids)
            whole = torch.cat([ids[own][mask[own]], tokens[start:]])
            negatives.append(model(whole[None], use_cache=False).logits[0, -1].log_softmax(-1))
        return torch.stack(negatives).lerp(scores.log_softmax(-1), scale)

    processors = LogitsProcessorList([guide, *given.pop("logits_processor", [])])
    return generate(model, **given, logits_processor=processors, use_cache=False)


def assert_same(ours, expected, tolerance=1e-4):
    assert ours.sequences.tolist() == expected.sequences.tolist()
    for name in ("scores", "logits"):
        torch.testing.assert_close(torch.stack(ours[name]), torch.stack(expected[name]), atol=tolerance, rtol=0)
