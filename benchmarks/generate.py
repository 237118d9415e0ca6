"""Guided `generate` on a pretrained language model, against stock.

python -m benchmarks.generate [--model HUB_ID] [--rounds N] [--device DEVICE] [--dtype DTYPE]
"""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, LogitsProcessorList

import cfgcache

from .measure import seconds

SHAPES = ((1, 30), (4, 30), (1, 1000))
NEGATIVE, NEW_TOKENS, SCALE = 5, 64, 1.5


def contenders(model: Any, prompts: Tensor, negatives: Tensor) -> dict[str, Callable[[], Tensor]]:
    def generate(ids: Tensor, **more: Any) -> Tensor:
        return model.generate(
            ids, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None, pad_token_id=0, **more
        )

    unguided = partial(generate, prompts, attention_mask=torch.ones_like(prompts))
    stock = partial(unguided, guidance_scale=SCALE, negative_prompt_ids=negatives)

    def ours(**options: Any) -> Tensor:
        with cfgcache.enable(model, strict=True, **options) as handle:
            tokens = stock()
        assert handle.report().forwards == NEW_TOKENS
        return tokens

    def padded() -> Tensor:
        """The obvious way to save a forward: one batch, with the negatives padded on the left."""
        both = torch.cat([prompts, F.pad(negatives, (prompts.shape[1] - NEGATIVE, 0))])
        mix = LogitsProcessorList([lambda _, scores: cfgcache.sampling.guide(*scores.chunk(2), SCALE).repeat(2, 1)])
        return generate(both, attention_mask=(both != 0).long(), logits_processor=mix)[: len(prompts)]

    return {
        "stock": stock,
        "cfgcache": ours,
        "paged": partial(ours, page_size=16),
        "left-padded": padded,
        "unguided": unguided,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(options.device)
    torch.manual_seed(0)
    for batch, length in SHAPES:
        tokens = (torch.randint(100, 20000, (batch, count), device=options.device) for count in (length, NEGATIVE))
        calls = contenders(model, *tokens)
        print(f"{batch} x {length}, same tokens as stock: {torch.equal(calls['stock'](), calls['cfgcache']())}")
        orders = (list(calls)[:: -1 if index % 2 else 1] for index in range(options.rounds))
        rounds = [{name: seconds(calls[name]) for name in order} for order in orders]
        for name in calls:
            taken, ratios = median(times[name] for times in rounds), [times["stock"] / times[name] for times in rounds]
            print(f"  {name:<12} {taken:6.2f} s  {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
