"""Guided `generate` on a pretrained language model, against stock.

python -m benchmarks.generate [--model HUB_ID] [--rounds N] [--device DEVICE] [--dtype DTYPE]
"""

import argparse
from collections.abc import Iterator, Mapping
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, LogitsProcessorList

import cfgcache

from .building import sharing_weights
from .measure import Call, Ratio, interleaved
from .tables import show

SHAPES = ((1, 30), (4, 30), (1, 1000))
NEGATIVE = 5
NEW_TOKENS = 64
SCALE = 1.5
STOCK, OURS, UNGUIDED = "Stock", "cfgcache", "Stock, unguided"


def contenders(model: Any, batch: int, length: int, new_tokens: int = NEW_TOKENS, **settings: Any) -> dict[str, Call]:
    vocabulary = model.config.vocab_size
    prompts, negatives = (torch.randint(3, vocabulary, (batch, n), device=model.device) for n in (length, NEGATIVE))
    settings |= {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    plain = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts), **settings}
    guided = plain | {"guidance_scale": SCALE, "negative_prompt_ids": negatives}
    enabled: Any = sharing_weights(model)
    handle = cfgcache.enable(enabled, strict=True)

    def ours(**options: Any) -> Tensor:
        with handle.options(**options):
            tokens = enabled.generate(**guided)
        assert handle.report().forwards == new_tokens
        return tokens

    def padded() -> Tensor:
        """The obvious way to save a forward: one batch, with the negatives padded on the left."""
        both = torch.cat([prompts, F.pad(negatives, (length - NEGATIVE, 0))])
        mix = LogitsProcessorList([lambda _, scores: cfgcache.sampling.guide(*scores.chunk(2), SCALE).repeat(2, 1)])
        return model.generate(both, attention_mask=(both != 0).long(), logits_processor=mix, **settings)[:batch]

    return {
        STOCK: partial(model.generate, **guided),
        OURS: ours,
        "With pages": partial(ours, page_size=16),
        "Left-padded": padded,
        UNGUIDED: partial(model.generate, **plain),
    }


def cells(batch: int, length: int, times: Mapping[str, list[float]]) -> dict[str, Any]:
    """Stock's guided time over each other's."""
    ratios = {name: Ratio(times[STOCK], taken) for name, taken in times.items() if name != STOCK}
    return {"Batch x prompt": f"{batch} x {length:,}", "Stock s": f"{median(times[STOCK]):.2f}", **ratios}


def rows(model: Any, rounds: int) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    for shape in SHAPES:
        calls = contenders(model, *shape)
        same = torch.equal(calls[STOCK](), calls[OURS]())
        yield cells(*shape, interleaved(calls, rounds)) | {"Same tokens": same}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(options.device)
    show(rows(model, options.rounds))


if __name__ == "__main__":
    main()
