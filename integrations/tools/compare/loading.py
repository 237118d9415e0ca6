"""Loads any pipeline, and turns the flags into its own arguments."""

import argparse
import inspect
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from cfgcache.cli import CommandError
from cfgcache.report import first_line

from .. import demo

DEMO_BUDGET_STEPS = 40  # its default of 20 is too short for a budget below 0.5


def load_pipeline(model: str | None, for_images: bool, device: torch.device, dtype: torch.dtype) -> Any:
    # Imported here, so that --help and a mistyped flag are answered at once.
    import diffusers
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        if model is None:
            library.utils.logging.disable_progress_bar()
    try:
        if model is not None and Path(model).exists() and not (Path(model) / "model_index.json").exists():
            raise ValueError("it is not a pipeline's folder, which holds a model_index.json")
        pipe = diffusers.DiffusionPipeline.from_pretrained(model or demo.FOLDER, dtype=dtype)
        if for_images and not {"image", "input_images"} & set(_parameters(pipe)):
            pipe = diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
        return pipe.to(device)
    except Exception as error:  # the Hub, the file formats and each library raise types of their own
        raise CommandError(
            f"cannot load {model or 'the demo model'}{' for input images' * for_images}: {first_line(error)}"
        ) from error


def call_arguments(pipe: Any, options: argparse.Namespace, images: list[Image.Image]) -> dict[str, Any]:
    parameters = _parameters(pipe)
    width, height = options.size or (None, None)
    # Where both exist, `guidance_scale` is a distilled model's input, and a negative prompt turns real guidance on.
    true_cfg = "true_cfg_scale" in parameters and options.negative_prompt is not None
    image: tuple[str, Any] = ("image", images[0] if len(images) == 1 else images or None)
    wanted = [
        ("a prompt", "prompt", options.prompt),
        ("--negative-prompt", "negative_prompt", options.negative_prompt),
        ("--image", *(("input_images", images or None) if "input_images" in parameters else image)),
        ("--size", "width", width),
        ("--size", "height", height),
        ("--frames", "num_frames", options.frames),
        ("--steps", "num_inference_steps", options.steps),
        ("--scale", "true_cfg_scale" if true_cfg else "guidance_scale", options.scale),
    ]
    arguments: dict[str, Any] = dict(demo.SETTINGS) if options.model is None else {}
    for flag, name, value in wanted:
        if value is not None:
            if name not in parameters:
                raise CommandError(f"{type(pipe).__name__} does not take {flag}")
            arguments[name] = value
    if options.budget and options.steps is None:
        arguments["num_inference_steps"] = DEMO_BUDGET_STEPS if options.model is None else _default_steps(pipe)
    return arguments


def _default_steps(pipe: Any) -> int:
    steps = getattr(inspect.signature(pipe.__call__).parameters.get("num_inference_steps"), "default", None)
    if not isinstance(steps, int):
        raise CommandError(f"--budget needs --steps, since {type(pipe).__name__} states no default")
    return steps


def _parameters(pipe: Any) -> list[str]:
    return list(inspect.signature(pipe.__call__).parameters)
