"""Guided `generate` against unguided, on Llamas of real size."""

from functools import partial
from statistics import median
from typing import Any

from transformers import CompileConfig

from tests.fixtures import language

from ..building import in_bfloat16
from ..generate import NEW_TOKENS, OURS, SHAPES, STOCK, UNGUIDED, cells, contenders
from ..measure import Ratio
from .bench import Bench, Plan, Rows, goal

ROUNDS = 7
LEAST = 0.9
_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "initializer_range": 0.02}
MODELS = {
    "Llama 1B": _LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "Llama 8B": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
TINY = {"Llama": {"num_hidden_layers": 1}}


def plan(bench: Bench, compiled: bool) -> Plan:
    shapes = SHAPES[:1] if compiled or bench.tiny else SHAPES  # each shape would be compiled anew
    return {
        f"{name}, {batch} x {length}": partial(_measure, bench, name, config, (batch, length), compiled)
        for name, config in (TINY if bench.tiny else MODELS).items()
        for batch, length in shapes
    }


def _measure(bench: Bench, name: str, config: dict[str, Any], shape: tuple[int, int], compiled: bool) -> Rows:
    with in_bfloat16(bench.device):
        model = language.build(**config)
    settings = {}
    if compiled:
        compiler = CompileConfig(**bench.compiler("reduce-overhead"))
        compiler._compile_all_devices = True  # transformers would leave a CPU eager
        settings = {"cache_implementation": "static", "compile_config": compiler}
    tokens = 3 if bench.tiny else NEW_TOKENS
    calls = contenders(model, *shape, tokens, **settings)
    if compiled:  # pages do not compile, and the padded batch would be one more graph
        calls = {key: calls[key] for key in (STOCK, OURS, UNGUIDED)}
    for call in [*calls.values()] * (2 if compiled else 1):  # a second call's new cache may be recorded anew
        call()
    times = bench.time(calls, ROUNDS)
    share = Ratio(times[UNGUIDED], times[OURS])
    yield {
        "Model": f"{name}, compiled" if compiled else name,
        **cells(*shape, times),
        "cfgcache tokens/s": f"{shape[0] * tokens / median(times[OURS]):.0f}",
        "Share of unguided tokens/s": share,
        "Goal": goal(f"at least {LEAST}", share.median >= LEAST),
    }
