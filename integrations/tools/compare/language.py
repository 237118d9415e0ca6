"""Runs `cfgcache compare` on a language model: guided greedy decoding, stock beside cfgcache."""

import argparse
import json
import math
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

import cfgcache
from cfgcache.cli import CommandError
from cfgcache.report import first_line, table

NEW_TOKENS = 64
SCALE = 1.5
IMAGE_FLAGS = (
    "psnr",
    "perceptual",
    "image",
    "size",
    "frames",
    "seconds",
    "budget",
    "out",
    "profile",
    "lora",
    "denoiser",
    "scheduler",
    "offload",
)


def is_language_model(name: str) -> bool:
    from huggingface_hub import hf_hub_download
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    if Path(name).is_file():
        return False
    try:  # a pipeline's repository may hold a language model's config too
        if (Path(name) / "model_index.json").exists() or (
            not Path(name).exists() and hf_hub_download(name, "model_index.json")
        ):
            return False
    except Exception:  # the Hub raises types of its own
        pass
    try:
        return type(AutoConfig.from_pretrained(name, trust_remote_code=False)) in MODEL_FOR_CAUSAL_LM_MAPPING
    except Exception:  # loading it as a pipeline will say what is wrong
        return False


def run(options: argparse.Namespace, device: torch.device, dtype: torch.dtype, settings: dict[str, Any]) -> None:
    if flag := next((flag for flag in IMAGE_FLAGS if getattr(options, flag)), None):
        raise CommandError(f"a language model does not take --{flag}")
    if len(options.prompts) != 1 or options.seeds > 1:
        raise CommandError("a language model takes one prompt, and decodes it greedily")
    model, tokenizer = _load(options.model, device, dtype)
    prompt = _encode(tokenizer, options.prompts[0], "the prompt").to(device)
    arguments = {
        "input_ids": prompt,
        "attention_mask": torch.ones_like(prompt),
        "guidance_scale": SCALE if options.scale is None else options.scale,
        "max_new_tokens": options.steps or NEW_TOKENS,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_scores": True,
    }
    if options.negative_prompt is not None:
        arguments["negative_prompt_ids"] = _encode(tokenizer, options.negative_prompt, "--negative-prompt").to(device)

    seconds = dict.fromkeys(("cfgcache", "stock"), math.inf)
    tokens, scores = {}, {}
    for index in range(options.rounds):
        # cfgcache goes first, so that with one round the warm-up counts against it and not for it.
        for name in list(seconds)[:: -1 if index % 2 else 1]:
            with nullcontext() if name == "stock" else cfgcache.enable(model, **settings) as handle:
                start = time.perf_counter()
                output = _generate(model, arguments)
                tokens[name] = output.sequences[0, prompt.shape[1] :].tolist()  # waits for the device
                seconds[name] = min(seconds[name], time.perf_counter() - start)
                scores[name] = output.scores
            if handle:
                report = handle.report()

    # Once a token differs, the two score different texts.
    same = next((i for i, (a, b) in enumerate(zip(*tokens.values(), strict=False)) if a != b), len(tokens["stock"]))
    ours, stock = (torch.stack(steps[: same + 1]) for steps in scores.values())
    difference = (ours - stock).masked_fill(ours == stock, 0).abs().max().item()
    texts = {name: tokenizer.decode(ids, skip_special_tokens=True) for name, ids in reversed(tokens.items())}
    speedup = seconds["stock"] / seconds["cfgcache"]
    count = len(tokens["stock"])
    if options.json:
        summary: dict[str, Any] = {f"{name}_seconds": taken for name, taken in seconds.items()}
        summary |= {"speedup": speedup, "tokens": count, "same_tokens": same, "max_difference": difference}
        summary |= {f"{name}_text": text for name, text in texts.items()} | {"report": report.to_dict()}
        return print(json.dumps(summary, indent=2))
    rows = {
        "speed": f"{speedup:.2f}x stock's: {seconds['cfgcache']:.2f} s against {seconds['stock']:.2f} s",
        "result": f"the same text, in all {count} tokens"
        if same == count
        else f"the same for {same} of {count} tokens",
        **{name: repr(text) for name, text in texts.items()},
        "difference": f"at most {difference:.2g} in the guided log-probabilities",
    }
    print(table({**rows, "savings": report.applied or "none", "left on stock": report.fallbacks, "note": report.notes}))


def _load(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    import transformers

    transformers.utils.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
        return model.to(device), tokenizer
    except Exception as error:  # the Hub and the file formats raise types of their own
        raise CommandError(f"cannot load {name}: {first_line(error)}") from error


def _encode(tokenizer: Any, text: str, name: str) -> torch.Tensor:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        ids = tokenizer(text)["input_ids"]
    if not ids:
        raise CommandError(f"{name} has no tokens")
    return torch.tensor([ids])


def _generate(model: Any, arguments: dict[str, Any]) -> Any:
    try:
        return model.generate(**arguments)
    except (ValueError, TypeError, IndexError, torch.OutOfMemoryError) as error:
        raise CommandError(f"{type(model).__name__} failed: {error}") from error
