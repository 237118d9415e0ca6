"""Builds any pipeline from its signatures: components by annotation, and call arguments by name."""

import contextlib
import inspect
import itertools
import re
import sys
import typing
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import diffusers
import torch

from tests.fixtures import internals
from tests.fixtures.pipelines import Case, noise_image, words

from . import parts
from .discovery import pipeline_class
from .outcomes import Outcome

# Left out unless a recipe names them. A recipe that passes a prompt gets the text encoders too.
_TEXT = r"(text_encoder|tokenizer)(_\d)?"
_SPARE = r"safety_checker|feature_extractor|image_encoder|watermarker|processor|vocoder|siglip.*"


@dataclass
class Recipe:
    """What the signatures of a pipeline do not say, and what its report should.

    `base` makes a case that lends its components and inputs. A value of `parts` is a class to shrink, a dict of config
    for the annotated class, a function that makes the component, or a constant. A callable value of `inputs` is
    called, and `...` drops the argument.
    """

    outcome: Outcome
    base: Any = None
    parts: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    prepare: Any = None  # gets the finished case
    patches: dict[str, Any] = field(default_factory=dict)  # of the pipeline's module, to lift a fixed resolution


@dataclass
class SweptCase(Case):
    patches: dict[str, Any] = field(default_factory=dict)

    def __call__(self, **changes):
        torch.manual_seed(0)
        module = sys.modules[type(self.pipe).__module__]
        seed = {"generator": torch.Generator().manual_seed(0)}
        with mock.patch.multiple(module, **self.patches) if self.patches else contextlib.nullcontext():
            return self.pipe(**self.inputs | seed | changes)


def expand(patterns):
    """Names apart by spaces, with alternatives in braces as in a shell."""
    names = []
    for pattern in patterns.split():
        choices = [piece.split(",") for piece in re.split("[{}]", pattern)]
        names += map("".join, itertools.product(*choices))
    return names


def each(patterns, recipe):
    return dict.fromkeys(expand(patterns), recipe)


def annotated_class(kind, name):
    hint = inspect.signature(kind.__init__).parameters[name].annotation
    if isinstance(hint, str):
        hint = eval(hint, vars(sys.modules[kind.__init__.__module__]))
    return next(iter(typing.get_args(hint)), hint)


def _components(kind, recipe, base):
    lent = {name: part for name, part in base.pipe.components.items() if part is not None} if base else {}
    spare = _SPARE if recipe.inputs.get("prompt") else f"{_SPARE}|{_TEXT}"
    _, *parameters = inspect.signature(kind.__init__).parameters.values()
    found = {}
    for parameter in parameters:
        name = parameter.name
        given = recipe.parts.get(name, {})
        if isinstance(given, type):
            found[name] = parts.component(given)
        elif not isinstance(given, dict):
            found[name] = given() if callable(given) else given
        elif name in lent and name not in recipe.parts:
            found[name] = lent[name]
        elif name.endswith("_safety_checker"):
            found[name] = False
        elif name in recipe.parts or (parameter.default is parameter.empty and not re.fullmatch(spare, name)):
            denoiser = base.denoiser if base else found.get("unet", found.get("transformer"))
            like = denoiser.config if re.search("controlnet|adapter", name) else None
            found[name] = parts.component(annotated_class(kind, name), like, **given)
        elif parameter.default is parameter.empty:
            found[name] = None
    return found


def frames(count=5, size=32, seed=0):
    return [noise_image(size, seed + index) for index in range(count)]


def prompts():
    return {"prompt": words(7), "negative_prompt": words(3, 1)}


def _embedding(name):
    if "mask" in name:
        return (torch.arange(parts.SLOTS) < (3 if "negative" in name else 7)).long()[None]
    slots = () if re.search("pooled|image|clip", name) else (parts.SLOTS,)
    return torch.randn(1, *slots, parts.WIDTH)


def _inputs(kind, recipe, base):
    names = inspect.signature(kind.__call__).parameters
    lent = base.inputs if base else {}
    size = lent.get("height", 32)
    known = {
        **{"height": size, "width": size, "num_frames": 5, "output_type": "np", "strength": 0.75},
        **{"num_inference_steps": 3, "prior_num_inference_steps": 2, "guidance_scale": 4.0, "true_cfg_scale": 4.0},
        **{"clean_caption": False, "use_resolution_binning": False, "max_area": size**2},
        **internals.NO_AUTO_RESIZE,
        **{"image": noise_image(size), "control_image": noise_image(size, 2), "original_image": noise_image(size, 3)},
        **{"video": frames(5, size), "negative_prompt": None},
        **{name: noise_image(size, 1).convert("L") for name in ("mask_image", "control_mask")},
        **lent,
    }
    if "strength" in names:
        known["num_inference_steps"] = 4  # so that it runs three, and starts from more than pure noise
    if recipe.inputs.get("prompt"):
        known = {name: value for name, value in known.items() if "prompt" not in name}
    elif not base:
        known |= {name: _embedding(name) for name in names if re.search("prompt_(embeds|attention_mask)", name)}
    required = [name for name in names if names[name].default is inspect.Parameter.empty]
    known |= {name: _embedding(name) for name in required if "image_embeds" in name}
    inputs = {name: value for name, value in (known | recipe.inputs).items() if name in names or name not in known}
    return {name: value() if callable(value) else value for name, value in inputs.items() if value is not ...}


def assemble(name, recipe):
    torch.manual_seed(0)
    kind, base = pipeline_class(name), recipe.base and recipe.base()
    pipe = kind(**_components(kind, recipe, base))
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            parts.wake(part)
    for inner in vars(pipe).values():
        if isinstance(inner, diffusers.DiffusionPipeline):
            inner.set_progress_bar_config(disable=True)
    case = SweptCase(pipe, _inputs(kind, recipe, base), recipe.patches)
    if recipe.prepare:
        recipe.prepare(case)
    return case
