"""The flags that `compare` and `calibrate` share: they name any pipeline, and become its own arguments."""

import argparse
import math
import os
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from cfgcache.cli import CommandError, pick_device
from cfgcache.options import MAX_COUNT, Options
from cfgcache.report import first_line

from . import demo

DEMO_STEPS = 40  # under a budget; its default of 20 leaves few steps to compute
SEEDS = range(-(2**63), 2**64)  # that torch takes
LENGTHS = ("audio_end_in_s", "audio_length_in_s", "audio_duration", "audio_duration_s", "duration")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", type=name, metavar="HUB_ID_OR_FOLDER", help="default: the bundled demo")
    add("--lora", action="append", default=[], type=name, metavar="HUB_ID_OR_FILE", help="may be repeated")
    add("--scheduler", type=name, metavar="NAME", help="another of diffusers' schedulers, such as DDIM or UniPC")
    add("--offload", nargs="?", const="model", type=_offload, metavar="sequential", help="keep weights on the CPU")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: half for a --model on CUDA, else float32")
    add("--device", type=name, help="default: the accelerator, if there is one")
    add("--negative-prompt", metavar="TEXT")
    add("--image", action="append", default=[], type=file, metavar="FILE", help="an input image; may be repeated")
    add("--frames", type=positive, help="for video pipelines")
    add("--seconds", type=seconds, help="for audio pipelines")
    add("--scale", type=finite, help="the guidance scale")
    add("--seed", type=seed, default=0)


def budget(text: str) -> float:
    try:
        return Options(budget=float(text)).budget
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1, got {text!r}") from None


def psnr(text: str) -> float | None:
    try:
        return Options(psnr=float(text)).psnr
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number of dB above 0, got {text!r}") from None


def positive(text: str) -> int:
    return _whole(text, 1, MAX_COUNT)


def seed(text: str) -> int:
    return _whole(text, SEEDS.start, SEEDS.stop - 1)


def _whole(text: str, least: int, most: int) -> int:
    with suppress(ValueError):
        if least <= int(text) <= most:
            return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number from {least} to {most}, got {reprlib.repr(text)}")


def finite(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a finite number, got {reprlib.repr(text)}")


def seconds(text: str) -> float:
    if finite(text) <= 0:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return float(text)


def name(text: str) -> str:
    if not text.strip():  # as a shell's variable that is not set leaves it
        raise argparse.ArgumentTypeError("expected a name, got an empty string")
    return text


def file(text: str) -> Path:
    return Path(name(text))


def size(text: str) -> tuple[int, int]:
    width, cross, height = text.lower().partition("x")
    return positive(width), positive(height if cross else width)


def _offload(text: str) -> str:
    if text.lower() not in ("model", "sequential"):
        raise argparse.ArgumentTypeError(f"expected model, sequential or nothing; put {text!r} before --offload")
    return text.lower()


def check_input(options: argparse.Namespace, prompts: list[str], sizes: list[Any]) -> None:
    texts = [*prompts, options.negative_prompt or ""]
    for text in texts:
        if any("\ud800" <= character <= "\udfff" for character in text):  # how Python keeps undecodable bytes
            raise CommandError(f"the prompt {text!a} is not valid text in this terminal's encoding")
    for source in filter(None, [options.model, *options.lora]):
        _check_source(source)
    if options.model is not None:
        return
    if unknown := list(dict.fromkeys(demo.unknown_words(" ".join(texts)))):
        vocabulary = "; ".join(f"{name}: {', '.join(words)}" for name, words in demo.WORDS.items())
        raise CommandError(f"the demo model does not know {', '.join(map(repr, unknown[:8]))}. It knows {vocabulary}")
    if options.image or options.frames or options.seconds or set(sizes) - {None, (demo.SIZE, demo.SIZE)}:
        raise CommandError(
            f"the demo model only draws {demo.SIZE}x{demo.SIZE} images from text; name another with --model"
        )


def _check_source(source: str) -> None:
    """Refuses a path that is missing. The libraries would look for it on the Hub."""
    from huggingface_hub.utils import validate_repo_id

    if os.path.exists(source):
        return
    try:
        validate_repo_id(source)
    except ValueError:
        raise CommandError(f"cannot load {source}: there is no such file or folder, and it is not a Hub id") from None


def check_output(path: Path, content: str, inputs: Sequence[Path]) -> None:
    """Refuses, before a long run, a file that could not be written after it, or that is one of the run's inputs."""
    target = Path(os.path.realpath(path))
    folder = target.parent if os.path.islink(path) else path.parent
    with as_command_error():
        if not folder.is_dir():
            raise CommandError(f"cannot write {path}: there is no folder {folder}")
        if (target.exists() and not target.is_file()) or str(target) in map(os.path.realpath, inputs):
            raise CommandError(f"--out must name a file for {content}, and not a folder or an input; got {path}")
    if not os.access(folder, os.W_OK):
        raise CommandError(f"cannot write {path}: the folder {folder} is read-only")


def open_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                upright = upright.convert("I").point(lambda level: level / 257)
            upright = upright.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise CommandError(f"cannot read the image {path}: {error}") from error
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def placement(options: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    device = pick_device(options.device)
    if options.dtype or options.model is None or device.type != "cuda":
        return device, getattr(torch, options.dtype or "float32")
    return device, torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def takes_prompt(pipe: Any) -> bool:
    return "prompt" in _parameters(pipe)


def call_arguments(
    pipe: Any, options: argparse.Namespace, images: list[Image.Image], size: Any, steps: int | None
) -> tuple[dict[str, Any], list[str]]:
    """All but the prompt, and what to tell the user about them."""
    parameters, negative, notes = _parameters(pipe), options.negative_prompt, []
    width, height = size or (None, None)
    # Where both exist, `guidance_scale` is a distilled model's input, and a negative prompt turns real guidance on.
    config = getattr(getattr(pipe, "transformer", None), "config", {})
    has_one_scale = parameters.get("guidance_scale", 0) is None and not config.get("guidance_embeds")
    if "true_cfg_scale" in parameters and negative is None and has_one_scale:  # as Qwen-Image has
        if options.scale is None and not getattr(options, "profile", None):
            notes.append(f"{type(pipe).__name__} ran with no guidance. --scale or --negative-prompt turns it on.")
        elif options.scale is not None:
            negative = " "
            notes.append(f"{type(pipe).__name__} is guided only with a negative prompt, so --scale used a blank one.")
    true_cfg = "true_cfg_scale" in parameters and negative is not None
    has_guider = getattr(pipe, "guider", None) is not None  # which was given the scale as it was loaded
    image: tuple[str, Any] = ("image", images[0] if len(images) == 1 else images or None)
    wanted: list[tuple[Any, ...]] = [
        ("--negative-prompt", "negative_prompt", negative),
        ("--image", *(("input_images", images or None) if "input_images" in parameters else image)),
        ("--size", "width", width),
        ("--size", "height", height),
        ("--frames", "num_frames", options.frames),
        ("--steps", "num_inference_steps", steps),
        ("--scale", "true_cfg_scale" if true_cfg else "guidance_scale", None if has_guider else options.scale),
        ("--seconds", next(filter(parameters.__contains__, LENGTHS), ""), options.seconds),
    ]
    arguments: dict[str, Any] = dict(demo.SETTINGS) if options.model is None else {}
    for flag, name, value in wanted:
        if value is not None:
            if name not in parameters:
                raise CommandError(f"{type(pipe).__name__} does not take {flag}")
            arguments[name] = value
    return arguments, notes


@contextmanager
def as_command_error() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        raise CommandError(str(error)) from error
    except (AssertionError, NotImplementedError) as error:  # how schedulers refuse a pipeline
        raise CommandError(f"the pipeline cannot run with these flags or this scheduler ({error!r})") from error
    except torch.OutOfMemoryError as error:
        raise CommandError(f"{first_line(error)} Try --offload.") from error


def _parameters(pipe: Any) -> dict[str, Any]:
    from ..diffusers.scope.signature import (
        call_defaults,  # here, so that --help and a mistyped flag are answered at once
    )

    return call_defaults(pipe)
