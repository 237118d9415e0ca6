"""`compare` and `calibrate` share these flags, which name any pipeline, and become its own arguments."""

import argparse
import math
import os
import reprlib
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps

from cfgcache.cli import CommandError, pick_device
from cfgcache.options import MAX_COUNT, Options
from cfgcache.report import first_line

from . import demo

DEMO_STEPS = 40  # under a budget; its default of 20 leaves few steps to compute
SEEDS = range(-(2**63), 2**64)  # that torch takes
WEIGHT_FILES = (".safetensors", ".gguf", ".ckpt", ".bin", ".pt")
LENGTHS = ("audio_end_in_s", "audio_length_in_s", "audio_duration", "audio_duration_s", "duration")


class Lora(NamedTuple):
    source: str  # a file, a folder or a Hub id
    weight: float = 1.0


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", type=name, help="a Hub id, a folder, or an SD or SDXL .safetensors file (default: the bundled demo)")
    add("--config", type=name, metavar="HUB_ID_OR_FOLDER", help="the configs for a --model that is a single file")
    swap = "a .gguf or .safetensors file to use as the model's transformer or UNet; give two for Wan 2.2"
    add("--denoiser", action="append", default=[], type=file, metavar="FILE", help=swap)
    add("--lora", action="append", default=[], type=lora, metavar="HUB_ID_OR_FILE[:WEIGHT]", help="may be repeated")
    add("--scheduler", type=name, metavar="NAME", help='such as "Euler a", "DPM++ 2M Karras", uni_pc or DDIM')
    add("--offload", nargs="?", const="model", type=_offload, metavar="sequential", help="keep weights on the CPU")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: half for a --model on CUDA, else float32")
    add("--device", type=name, help="default: the accelerator, if there is one")
    add("--negative-prompt", metavar="TEXT")
    add("--image", action="append", default=[], type=file, metavar="FILE", help="an input image; may be repeated")
    add("--strength", type=strength, help="how much of --image to redraw, up to 1; only that share of the steps runs")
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


def strength(text: str) -> float:
    if not 0 < finite(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1, got {text!r}")
    return float(text)


def lora(text: str) -> Lora:
    """Reads "x.safetensors:0.7". A colon may also be part of a path, as it is after the letter of a Windows drive."""
    source, colon, weight = name(text).rpartition(":")
    is_drive = len(source) == 1 and not os.path.exists(source)
    if not colon or is_drive or os.path.exists(text) or "/" in weight or "\\" in weight:
        return Lora(text)
    try:
        return Lora(name(source), finite(weight))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(
            f"expected a name and a weight, as in x.safetensors:0.7, got {text!r}"
        ) from None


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
    for source in filter(None, [options.model, options.config, *(each.source for each in options.lora)]):
        _check_source(source)
    for path in options.denoiser:
        if not os.path.isfile(path):
            raise CommandError(f"cannot load the denoiser {path}: there is no such file")
    if options.config and not os.path.isfile(options.model or ""):
        raise CommandError("--config is for a --model that is a single file")
    if options.config and os.path.isfile(options.config):
        raise CommandError(f"--config takes a diffusers pipeline's folder or Hub id, and {options.config} is a file")
    if options.strength and not options.image:
        raise CommandError("--strength says how much of an input image to redraw; give one with --image")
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
    if source.lower().endswith(WEIGHT_FILES):
        raise CommandError(f"cannot load {source}: there is no such file")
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


def input_files(options: argparse.Namespace) -> list[Path]:
    """Returns the paths that `--out` must not overwrite."""
    sources = filter(None, [options.model, *(each.source for each in options.lora)])
    return [*options.image, *options.denoiser, *map(Path, sources)]


def takes_prompt(pipe: Any) -> bool:
    return "prompt" in parameters_of(pipe)


def call_arguments(
    pipe: Any, options: argparse.Namespace, images: list[Image.Image], size: Any, steps: int | None
) -> tuple[dict[str, Any], list[str]]:
    """Returns all the call's arguments but the prompt, and what to tell the user about them."""
    parameters = parameters_of(pipe)
    negative = options.negative_prompt
    notes = []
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
        ("--strength", "strength", options.strength),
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
    count = steps or parameters.get("num_inference_steps")
    if options.strength and count and count * options.strength < 1:
        raise CommandError(f"--strength {options.strength:g} leaves none of the {count} steps to run; raise either")
    return arguments, notes


@contextmanager
def as_command_error(scheduler: str | None = None) -> Iterator[None]:
    """`scheduler` is what --scheduler named. Only a call shows whether a pipeline and a scheduler fit each other."""
    try:
        yield
    except (ValueError, TypeError, OSError, AssertionError, NotImplementedError) as error:
        places = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if scheduler and places & {"retrieve_timesteps", "set_timesteps"}:
            raise CommandError(
                f"this pipeline sets its timesteps in a way that diffusers' {scheduler!r} does not take ({error!r}); "
                "leave out --scheduler, or try Euler or UniPC"
            ) from error
        if isinstance(error, (AssertionError, NotImplementedError)):
            raise CommandError(f"the pipeline cannot run with these flags or this scheduler ({error!r})") from error
        raise CommandError(str(error)) from error
    except torch.OutOfMemoryError as error:
        raise CommandError(f"{first_line(error)} Try --offload.") from error


def parameters_of(pipe: Any) -> dict[str, Any]:
    # Imported here, so that --help and a mistyped flag are answered at once.
    from ..diffusers.scope.signature import call_defaults

    return call_defaults(pipe)
