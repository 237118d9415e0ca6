"""Shows that a case's inputs reach its predictions. A comparison proves nothing about one that does not."""

import contextlib
import functools
from unittest import mock

from PIL import Image, ImageChops

from tests.fixtures.harness import worst_error
from tests.fixtures.pipelines import words

_INPUTS = ("prompt", "prompt_embeds", "image", "video", "control_image")
# What the encoders of a modular pipeline hand to its denoising blocks.
_INPUTS += ("qwen_prompt_embeds", "connector_prompt_embeds", "frame_hiddens", "image_latents", "image_embeds")


class _Enough(Exception):
    pass


def _first_prediction(case, **changes):
    scheduler, seen = type(case.pipe.scheduler), []

    @functools.wraps(scheduler.step)
    def step(self, prediction, *args, **kwargs):
        seen.append(prediction.cpu().double())
        raise _Enough

    with mock.patch.object(scheduler, "step", step), contextlib.suppress(_Enough):
        case(**changes)
    return seen[0]


def _another(value):
    if isinstance(value, list):
        return [_another(item) for item in value]
    if isinstance(value, Image.Image):
        return ImageChops.invert(value)
    return f"{words(3, seed=9)} {value}" if isinstance(value, str) else -value


def unheeded_inputs(case, first):
    """The prompts and images whose change moves the first prediction by less than ten times the tolerance."""
    given = [name for name in _INPUTS if case.inputs.get(name) is not None]
    changed = {name: _first_prediction(case, **{name: _another(case.inputs[name])}) for name in given}
    return [name for name in given if not worst_error([changed[name]], [first]) > 1e-3]
