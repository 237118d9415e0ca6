"""The weight bytes that an offloaded denoiser fetches, over stock's: `python -m benchmarks.weights [NAME ...]`.

Loads are counted by parameter on a small model under sequential offload, for a call that is too large to make one
batch, and weighted by that parameter's size in the real model. So they hold at any such size.
"""

import sys
from typing import Any

import torch
from accelerate import init_empty_weights

import cfgcache
from cfgcache.integrations.diffusers.families import family_of
from tests.fixtures.harness import CASES
from tests.fixtures.offloaded_pipelines import OFFLOADED
from tests.fixtures.weights import bytes_read, enlarged, loads, offload

from .building import matching
from .measure import silence
from .speed import REAL
from .tables import show

STEPS = 28
SMALL = CASES | OFFLOADED | {"flux-unguided": lambda: CASES["flux"](true_cfg_scale=1.0)}
NAMES = (
    "omnigen-edit cosmos3 sana sana-video pixart-sigma ltx sd sdxl wan krea2 ideogram4 hunyuan-video auraflow sd3 "
    "lumina2 qwen-image flux flux-unguided flux2 chroma flux3 z-image ltx2"
)
# Where a checkpoint is known to differ from its class's defaults
COSMOS_2B = {"num_attention_heads": 16, "extra_pos_embed_type": None}
CONFIGS = {
    "longcat": {"num_layers": 10, "num_single_layers": 20},
    "glm-image": {"num_attention_heads": 32, "attention_head_dim": 128},
    "cosmos-predict2": COSMOS_2B,
    "cosmos-predict2.5": COSMOS_2B
    | {"in_channels": 17, "use_crossattn_projection": True, "crossattn_proj_in_channels": 100352},
    "anima": COSMOS_2B,
    "wan-animate": {"added_kv_proj_dim": 5120},
}


def real_model(name: str, small: Any) -> torch.nn.Module:
    """Returns the benchmarks' real-size model of that class, or else the class's default."""
    with init_empty_weights():
        if name in OFFLOADED:
            return type(small)(**CONFIGS.get(name, {}))
        for workload in matching(REAL, [family_of(type(small)).name.split()[0].replace("Stable", "SD")]):
            model = REAL[workload]().denoiser
            if type(model) is type(small) and hasattr(model, "add_embedding") == hasattr(small, "add_embedding"):
                return model
        return type(small)()


def row(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    case = offload(enlarged(SMALL[name]()), "sequential")
    steps = {} if name == "minimax-h3-image" else {"num_inference_steps": STEPS}  # its six are distilled
    real = real_model(name, case.denoiser)
    size = sum(weight.numel() for weight in real.parameters())

    def read() -> int:
        with loads(case.denoiser) as counts:
            case(**steps)
        return bytes_read(counts, case.denoiser, real)

    cells = {"Model": name, "Parameters": f"{size / 1e9:.1f}B"}
    try:
        stock = read()
    except ValueError as error:  # a release of diffusers can break one of its own pipelines
        return cells | {"Weight bytes": f"stock fails: {str(error)[:60]}"}
    cfgcache.enable(case.pipe)
    return cells | {"Weight bytes": f"{read() / stock:.2f}x"}


if __name__ == "__main__":
    silence()
    show(map(row, matching([*NAMES.split(), *OFFLOADED], sys.argv[1:])))
