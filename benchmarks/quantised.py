"""What `kv_bits` costs and saves: `python -m benchmarks.quantised`. It downloads SmolLM2-135M-Instruct."""

from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cfgcache
from tests.fixtures.trained import SUBJECTS, psnr

from .tables import header, row

IMAGES = 16
STEPS = 20
NEW_TOKENS = 48
PROMPTS = (
    "Describe a lighthouse in a storm.",
    "Explain why the sky is blue.",
    "Write a Python function that reverses a list.",
    "Give me three tips for baking bread.",
)


def images() -> None:
    model = SUBJECTS["demo"]
    stock = model.draw(IMAGES, STEPS, seed=0)
    header("Demo, kv_bits", "PSNR, dB")
    for bits in (8, 4):
        with cfgcache.enable(model.pipe, strict=True, kv_bits=bits):
            row(bits, f"{psnr(model.draw(IMAGES, STEPS, seed=0), stock):.1f}")


def text(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    """Every run is held to stock's tokens, so that all of them score the same text."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    encode = partial(tokenizer.apply_chat_template, add_generation_prompt=True, padding=True, return_tensors="pt")
    inputs, negative = encode(chats), encode([[{"role": "user", "content": ""}]] * len(chats))["input_ids"]

    def scores(tokens: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
        seen = []

        def follow(ids: torch.Tensor, guided: torch.Tensor) -> torch.Tensor:
            seen.append(guided.log_softmax(-1))
            return guided if tokens is None else torch.zeros_like(guided).scatter(1, tokens[:, ids.shape[1], None], 1)

        settings = {"guidance_scale": 1.5, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
        output = model.generate(**inputs, **settings, negative_prompt_ids=negative, logits_processor=[follow])
        return output, torch.cat(seen)

    tokens, stock = scores()
    header("SmolLM2, kv_bits", "Mean KL, nats", "Same top token", "Bytes over bf16's")
    for bits in (None, 8, 4):
        with cfgcache.enable(model, strict=True, kv_bits=bits) as handle:
            ours = scores(tokens)[1]
        if bits is None:
            bf16_bytes = handle.report().cache_bytes / 2
        divergence = (stock.exp() * (stock - ours)).sum(1).mean()
        agreement = stock.argmax(1) == ours.argmax(1)
        row(bits, f"{divergence:.2g}", f"{agreement.float().mean():.1%}", handle.report().cache_bytes / bf16_bytes)


if __name__ == "__main__":
    images()
    text()
