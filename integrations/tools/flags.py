"""The flags that `compare` and `calibrate` share: they load any pipeline, and become its own arguments."""

import argparse
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from cfgcache.cli import CommandError, pick_device
from cfgcache.context import Options
from cfgcache.report import first_line

from . import demo

DEMO_STEPS = 40  # under a budget; its default of 20 leaves few steps to compute


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="HUB_ID_OR_FOLDER", help="default: the bundled demo")
    add("--lora", action="append", default=[], metavar="HUB_ID_OR_FILE", help="may be repeated")
    add("--scheduler", metavar="NAME", help="another of diffusers' schedulers, such as DDIM or UniPC")
    add("--offload", nargs="?", const="model", type=_offload, metavar="sequential", help="keep weights on the CPU")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: half for a --model on CUDA, else float32")
    add("--device", help="default: the accelerator, if there is one")
    add("--negative-prompt", metavar="TEXT")
    add("--image", action="append", default=[], type=Path, metavar="FILE", help="an input image; may be repeated")
    add("--frames", type=positive, help="for video pipelines")
    add("--scale", type=float, help="the guidance scale")
    add("--seed", type=int, default=0)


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
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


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
    if options.model is not None:
        return
    if unknown := list(dict.fromkeys(demo.unknown_words(" ".join(texts)))):
        vocabulary = "; ".join(f"{name}: {', '.join(words)}" for name, words in demo.WORDS.items())
        raise CommandError(f"the demo model does not know {', '.join(map(repr, unknown[:8]))}. It knows {vocabulary}")
    if options.image or options.frames or set(sizes) - {None, (demo.SIZE, demo.SIZE)}:
        raise CommandError(
            f"the demo model only draws {demo.SIZE}x{demo.SIZE} images from text; name another with --model"
        )


def check_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise CommandError(f"cannot write {path}: there is no folder {path.parent}")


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


def load_pipeline(options: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Any:
    if options.offload == "sequential" and device.type == "cpu":
        raise CommandError("--offload sequential needs an accelerator, and the device is the CPU")
    for path in map(Path, options.lora):
        if path.suffix.lower() in (".safetensors", ".bin") and not path.is_file():
            raise CommandError(f"cannot load the LoRA {path}: there is no such file")
    # Imported here, so that --help and a mistyped flag are answered at once.
    import diffusers
    import transformers

    from .schedulers import scheduler_like

    model = options.model
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        if model is None or not sys.stderr.isatty():
            library.utils.logging.disable_progress_bar()
    name = f"{model or 'the demo model'}{' for input images' * bool(options.image)}"
    with _attempt(f"load {name}"):
        if model is not None and Path(model).exists() and not (Path(model) / "model_index.json").exists():
            raise ValueError("it is not a pipeline's folder, which holds a model_index.json")
        pipe = diffusers.DiffusionPipeline.from_pretrained(model or demo.FOLDER, dtype=dtype)
        if options.image and not {"image", "input_images"} & set(_parameters(pipe)):
            pipe = diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
    if options.scheduler:
        with _attempt("use --scheduler"):
            pipe.scheduler = scheduler_like(pipe.scheduler, options.scheduler)
    for index, lora in enumerate(options.lora):
        with _attempt(f"load the LoRA {lora}"):
            path, adapters = Path(lora), [f"lora{each}" for each in range(index + 1)]
            source = {"weight_name": path.name} if path.is_file() else {}
            pipe.load_lora_weights(str(path.parent) if source else lora, adapter_name=adapters[-1], **source)
            pipe.set_adapters(adapters)  # which also fails if none of the file's weights are for this model
    with _attempt(f"load {name}"):
        if options.offload:
            getattr(pipe, f"enable_{options.offload}_cpu_offload")(device=device)
        return pipe if options.offload else pipe.to(device)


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
    has_one_scale = getattr(parameters.get("guidance_scale"), "default", 0) is None and not config.get(
        "guidance_embeds"
    )
    if "true_cfg_scale" in parameters and negative is None and has_one_scale:  # as Qwen-Image has
        if options.scale is None and not getattr(options, "profile", None):
            notes.append(f"{type(pipe).__name__} ran with no guidance. --scale or --negative-prompt turns it on.")
        elif options.scale is not None:
            negative = " "
            notes.append(f"{type(pipe).__name__} is guided only with a negative prompt, so --scale used a blank one.")
    true_cfg = "true_cfg_scale" in parameters and negative is not None
    image: tuple[str, Any] = ("image", images[0] if len(images) == 1 else images or None)
    wanted: list[tuple[Any, ...]] = [
        ("--negative-prompt", "negative_prompt", negative),
        ("--image", *(("input_images", images or None) if "input_images" in parameters else image)),
        ("--size", "width", width),
        ("--size", "height", height),
        ("--frames", "num_frames", options.frames),
        ("--steps", "num_inference_steps", steps),
        ("--scale", "true_cfg_scale" if true_cfg else "guidance_scale", options.scale),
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


@contextmanager
def _attempt(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub, the file formats and each library raise types of their own
        raise CommandError(f"cannot {action}: {first_line(error)}") from error


def _parameters(pipe: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipe.__call__).parameters
