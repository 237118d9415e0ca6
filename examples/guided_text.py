"""Steer a language model away from a negative prompt, in one forward per token. Downloads 270 MB."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import cfgcache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def chat(text: str) -> dict[str, torch.Tensor]:
    turns = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True, return_tensors="pt")


handle = cfgcache.enable(model)
model.generate(
    **chat("Describe a lighthouse in a storm."),
    negative_prompt_ids=chat("Describe a lighthouse.")["input_ids"],
    guidance_scale=1.5,
    max_new_tokens=48,
    streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
)
print(handle.report())
