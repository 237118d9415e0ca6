"""What a hit saves and a miss costs: `python -m benchmarks.prompt_cache`."""

import argparse
import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers

import cfgcache
from cfgcache.integrations.diffusers import demo
from cfgcache.integrations.diffusers.prompt_cache.scope import PromptCacheScope
from tests.fixtures import prompted
from tests.fixtures.counting import count_flops
from tests.fixtures.pipelines import Case
from tests.sweep.parts import tokenizer

from .measure import Call, Ratio, interleaved, seconds, silence
from .tables import show
from .workloads import NARROW


def with_text_encoder(name: str) -> Case:
    """A narrow workload, with a T5 of about its denoiser's size, as Wan 1.3B's and Flux's are at least."""
    case = NARROW[name]()
    config = {"d_ff": 2048, "num_layers": 4, "num_heads": 8, "d_kv": 64}
    encoder = prompted.encoder(transformers.UMT5EncoderModel, case.denoiser.config.text_dim, **config)
    return prompted.prompted(case, text_encoder=encoder, tokenizer=tokenizer())


WORKLOADS = {
    "OmniGen edit, 4 steps": (NARROW["OmniGen edit"], 4),
    "Wan with a T5, 20 steps": (partial(with_text_encoder, "Wan"), 20),
    "The demo, 20 steps": (lambda: Case(demo.load(), demo.SETTINGS | {"prompt": "a red boat"}), 20),
}


def bookkeeping(call: Call, rounds: int) -> float:
    """The share of a call that goes to the cache itself. It is below the noise between two calls."""
    spent: list[float] = []

    def timed(method: Any) -> Any:
        def wrapper(*args: Any) -> Any:
            start = time.perf_counter()
            result = method(*args)
            spent.append(time.perf_counter() - start)
            return result

        return wrapper

    methods = {name: timed(getattr(PromptCacheScope, name)) for name in ("keys", "get", "put")}
    with mock.patch.multiple(PromptCacheScope, **methods):
        total = sum(seconds(call) for _ in range(rounds))
    return sum(spent) / total


def measure(case: Case, steps: int, rounds: int) -> dict[str, Any]:
    """Every call has a seed of its own. The three ways share their weights."""
    seeds = itertools.count()
    twins = {name: prompted.stock_twin(case) for name in ("off", "miss", "hit")}
    handles = {name: cfgcache.enable(twins[name].pipe, prompt_cache="1GB" if name != "off" else None) for name in twins}

    def call(name: str, steps: int = steps) -> None:
        if name == "miss":
            handles[name].clear()
        twins[name](num_inference_steps=steps, generator=torch.Generator().manual_seed(next(seeds)))

    calls = {name: partial(call, name) for name in twins}
    interleaved(calls, 1)
    times = interleaved(calls, rounds)
    report = handles["hit"].report()
    assert not report.prompt_cache_misses and not report.condition_tokens
    return {
        "Speed-up of a hit": Ratio(times["off"], times["hit"]).with_interval(),
        "Time of a miss": Ratio(times["miss"], times["off"]).with_interval(),
        "Of which keys and copies": f"{bookkeeping(calls['miss'], rounds):.1%}",
        "FLOP ratio of a hit": f"{count_flops(calls['off']) / count_flops(calls['hit']):.2f}x",
        "MB held": f"{report.prompt_cache_bytes / 1e6:.1f}",
    }


def rows(rounds: int) -> Iterator[dict[str, Any]]:
    for name, (build, steps) in WORKLOADS.items():
        torch.manual_seed(0)
        yield {"Workload": name} | measure(build(), steps, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    silence()
    show(rows(rounds))


if __name__ == "__main__":
    main()
