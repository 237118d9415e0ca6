"""The FLOPs that reuse and dropped padding could save at real size: `python -m benchmarks.headroom [NAME ...]`.

These are the families whose own saving is in weight bytes. One pass runs with no values, and each product is traced to
the arguments that it depends on. At best, what reads neither latents nor timestep runs once a call, what does not read
the prompt runs once a step, and padding shrinks to one token.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import diffusers
import torch
from accelerate import init_empty_weights
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from .building import matching
from .flops import FAKE, RealMasks, fill
from .measure import STEPS, silence
from .tables import show

PROMPTS = (30, 5)  # an empty negative still holds its template's tokens
OF_THE_STEP = ("hidden_states", "audio_hidden_states", "timestep")
OF_THE_BRANCH = ("encoder_hidden_states", "pooled_projections", "text_bth", "prior_token_drop", "face_pixel_values")


class Dependence(TorchDispatchMode):
    """FLOPs by what they read: the step, the branch, both or neither."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.flops: Counter[frozenset[str]] = Counter()
        self._reads: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
        for source, names in (("step", OF_THE_STEP), ("branch", OF_THE_BRANCH)):
            for reads in self._of([arguments.get(name) for name in names]):
                reads.add(source)

    def _of(self, tree: Any) -> list[set[str]]:
        tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
        return [self._reads.setdefault(tensor.untyped_storage(), set()) for tensor in tensors]

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        sources = frozenset().union(*self._of((args, kwargs)))
        for reads in self._of(result):
            reads |= sources
        if formula := flop_registry.get(function.overloadpacket):
            self.flops[sources] += formula(*args, **kwargs or {}, out_val=result)
        return result


@dataclass
class Workload:
    """`shapes` and `others` are one pass's arguments, for a number of text slots."""

    size: str
    kind: str
    text: int  # its width
    shapes: dict[str, tuple[int, ...]]
    others: Callable[[int], dict[str, Any]] = lambda _: {}
    config: dict[str, Any] = field(default_factory=dict)  # where a checkpoint is known to differ from the class
    slots: int = 0  # if it pads with masked or equal tokens
    prompts: tuple[int, ...] = PROMPTS
    steps: int = STEPS

    def model(self) -> torch.nn.Module:
        with init_empty_weights():
            model = getattr(diffusers, self.kind)(**self.config).eval()
        fill(model, fake=True)
        return model

    def flops(self, model: torch.nn.Module, slots: int) -> Counter[frozenset[str]]:
        shapes = {"timestep": (1,), "encoder_hidden_states": (1, slots, self.text)} | self.shapes
        arguments = {name: _floats(*shape) for name, shape in shapes.items()} | self.others(slots)
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), RealMasks(), Dependence(arguments) as traced:
            model(**{name: value for name, value in arguments.items() if value is not None})
        return traced.flops


def _floats(*shape: int) -> torch.Tensor:
    with FAKE:
        return torch.empty(shape)


def _indices(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.long)


def _one_sequence(slots: int, **tokens: int) -> dict[str, Any]:
    total = slots + sum(tokens.values())
    places = {
        f"{name}_indices": _indices(count) for name, count in (tokens | {"text": slots, "timestep": total}).items()
    }
    return places | {"position_ids": _floats(total, 3), "token_tags": _indices(total)}


COSMOS_2B = {"num_attention_heads": 16, "extra_pos_embed_type": None}
COSMOS = "CosmosTransformer3DModel"

WORKLOADS = {
    "longcat": Workload(
        "1024 px",
        "LongCatImageTransformer2DModel",
        3584,
        {"hidden_states": (1, 4096, 64), "img_ids": (4096, 3)},
        lambda slots: {"txt_ids": _floats(slots, 3)},
        {"num_layers": 10, "num_single_layers": 20},
        prompts=(512, 512),  # its padding is distinct and unmasked
    ),
    "glm-image": Workload(
        "1024 px",
        "GlmImageTransformer2DModel",
        1472,
        {"hidden_states": (1, 16, 128, 128), "target_size": (1, 2), "crop_coords": (1, 2)},
        lambda _: {"prior_token_id": _indices(1, 4096), "prior_token_drop": _indices(1, 4096).bool()},
        {"num_attention_heads": 32, "attention_head_dim": 128},
    ),
    "hunyuan-video-1": Workload(
        "1280x720x129",
        "HunyuanVideoTransformer3DModel",
        4096,
        {"hidden_states": (1, 16, 33, 90, 160), "pooled_projections": (1, 768), "guidance": (1,)},
        lambda slots: {"encoder_attention_mask": _indices(1, slots)},
        slots=256,
    ),
    "kandinsky5": Workload(
        "768x512x121",
        "Kandinsky5Transformer3DModel",
        3584,
        {"hidden_states": (1, 31, 64, 96, 4), "pooled_projections": (1, 768)},
        lambda slots: {"visual_rope_pos": [_indices(31), _indices(32), _indices(48)], "text_rope_pos": _indices(slots)},
    ),
    "kandinsky6": Workload(
        "768x512x121",
        "Kandinsky6Transformer3DModel",
        3584,
        {"hidden_states": (1, 31, 64, 96, 33), "pooled_projections": (1, 768)},
        slots=1024,
    ),
    "minimax-h3": Workload(
        "1344x768x124",
        "MiniMaxH3Transformer3DModel",
        5120,
        {"hidden_states": (1, 37 * 1008, 96), "audio_hidden_states": (1, 414, 32)},
        partial(_one_sequence, video=37 * 1008, audio=414),
        prompts=PROMPTS[:1],
    ),
    "minimax-h3-image": Workload(
        "1024 px",
        "MiniMaxH3ImageTransformer2DModel",
        5120,
        {"hidden_states": (1, 1024, 96)},
        lambda slots: _one_sequence(slots, image=1024) | {"pdd_step_index": 0},
        prompts=PROMPTS[:1],
        steps=6,
    ),
    "qwen-image-2.1": Workload(
        "1024 px",
        "QwenImage21Transformer2DModel",
        4096,
        {"hidden_states": (1, 4096, 64)},
        lambda slots: {
            "img_shapes": [[(1, 64, 64)]],
            "img_mask": torch.arange(slots + 1024)[None] >= slots,
        },
    ),
    "cosmos-predict2": Workload(
        "1360x768",
        COSMOS,
        1024,
        {"hidden_states": (1, 16, 1, 96, 170), "padding_mask": (1, 1, 768, 1360)},
        config=COSMOS_2B,
        slots=512,
    ),
    "cosmos-predict2.5": Workload(
        "1280x704x93",
        COSMOS,
        100352,
        {
            "hidden_states": (1, 16, 24, 88, 160),
            "condition_mask": (1, 1, 24, 88, 160),
            "timestep": (1, 1, 24, 1, 1),
            "padding_mask": (1, 1, 704, 1280),
        },
        config=COSMOS_2B | {"in_channels": 17, "use_crossattn_projection": True, "crossattn_proj_in_channels": 100352},
        prompts=(512, 512),
    ),
    "anima": Workload(
        "1024 px",
        COSMOS,
        1024,
        {"hidden_states": (1, 16, 1, 128, 128), "padding_mask": (1, 1, 1024, 1024)},
        config=COSMOS_2B,
        slots=512,
    ),
    "wan-vace": Workload(
        "832x480x81",
        "WanVACETransformer3DModel",
        4096,
        {"hidden_states": (1, 16, 21, 60, 104), "control_hidden_states": (1, 96, 21, 60, 104)},
        slots=512,
    ),
    "wan-animate": Workload(
        "1280x720x77",
        "WanAnimateTransformer3DModel",
        4096,
        {
            "hidden_states": (1, 36, 21, 90, 160),
            "pose_hidden_states": (1, 16, 20, 90, 160),
            "face_pixel_values": (1, 3, 77, 512, 512),
            "encoder_hidden_states_image": (1, 257, 1280),
        },
        config={"added_kv_proj_dim": 5120},
        slots=512,
    ),
    "ernie-image": Workload(
        "1024 px",
        "ErnieImageTransformer2DModel",
        2560,
        {"hidden_states": (1, 128, 64, 64)},
        lambda slots: {
            "encoder_hidden_states": None,
            "text_bth": _floats(1, slots, 2560),
            "text_lens": _indices(1),
        },
        slots=PROMPTS[0],
    ),
}


def rows(names: list[str]) -> Iterator[dict[str, Any]]:
    for name in matching(WORKLOADS, names):
        workload = WORKLOADS[name]
        model, steps, branches = workload.model(), workload.steps, len(workload.prompts)
        stock = sum(steps * workload.flops(model, workload.slots or tokens).total() for tokens in workload.prompts)
        least = sum(
            flops * (steps if "step" in sources else 1) / (1 if "branch" in sources else branches)
            for tokens in workload.prompts
            for sources, flops in workload.flops(model, tokens + bool(workload.slots)).items()
        )
        yield {
            "Model": name,
            "Size": workload.size,
            "Parameters": f"{sum(weight.numel() for weight in model.parameters()) / 1e9:.1f}B",
            "Stock TFLOP": f"{stock / 1e12:,.0f}",
            "Headroom": f"{stock / least:.3f}x",
        }


if __name__ == "__main__":
    silence()
    show(rows(sys.argv[1:]))
