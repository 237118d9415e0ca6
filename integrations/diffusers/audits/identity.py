"""Says which record of audits a call belongs to, and where it lies among that record's calls."""

import json
import math
import re
import statistics
from typing import Any

from torch import nn

from cfgcache.audits import Call
from cfgcache.audits.store import Key
from cfgcache.budget import Loop
from cfgcache.budget.entry import Setting

from ...common import modules
from ...common.changes import fingerprint
from ...common.trees import leaves
from ..families import specs_of
from ..passes.batching import Arguments
from ..scope.signature import result_fields, returns_latents

STRENGTHS = re.compile(r"\w*conditioning_scale")  # of ControlNets and adapters
INPUTS = re.compile(r"(\w+_)?(image|video|mask)s?")


def call_of(setting: Setting, loop: Loop, arguments: Arguments) -> Call:
    strengths = {name: value for name, value in arguments.items() if STRENGTHS.fullmatch(name)}
    scales = {}
    for name, value in (setting.scales | strengths).items():
        if numbers := [number for number in leaves(value) if isinstance(number, (int, float))]:
            scales[name] = statistics.fmean(numbers)
    levels = setting.levels
    size = max(math.prod(setting.latents), 1)
    return Call(len(levels), size, levels[0], round(statistics.fmean(levels), 6), loop.noisy, scales)


def setup_of(pipe: Any, setting: Setting, arguments: Arguments) -> str:
    """Returns a digest of all that a record's calls share, but for the weights."""
    fixed = setting.without_scales()
    # A pipeline may write each size's shift into its scheduler. The noise levels show it.
    scheduler = {name: value for name, value in fixed.configs["scheduler"].items() if "shift" not in name}
    attention = [value for name, value in arguments.items() if name.endswith("attention_kwargs") and value]
    description = {
        "call": fixed.call,
        "configs": fixed.configs | {"scheduler": scheduler},
        "noisy": fixed.noisy,
        "LoRA scales": [each["scale"] for each in attention if each.get("scale", 1) != 1],
        "inputs": sorted(name for name, value in arguments.items() if INPUTS.fullmatch(name) and value is not None),
        "outputs": [result_fields(pipe, arguments), returns_latents(pipe, arguments)],
    }
    return Key.part(json.dumps(description, sort_keys=True, default=str))


def weights_of(pipe: Any) -> str:
    """Returns a digest of the loop's models and of the decoders, with their LoRAs. This waits for the device."""
    models = [spec.model for spec in specs_of(pipe) if spec.time]
    decoders = [part for part in vars(pipe).values() if isinstance(part, nn.Module) and hasattr(type(part), "decode")]
    return Key.part(b"".join(fingerprint(modules.unwrapped(model)) for model in (*models, *decoders)))
