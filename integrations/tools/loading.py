"""Loads the pipeline that the flags name, ordinary or modular, and puts it on its device."""

import argparse
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from cfgcache.cli import CommandError
from cfgcache.report import counted, first_line

from . import demo
from .flags import Lora
from .wording import as_keywords

DENOISERS = ("transformer", "unet", "transformer_2")  # in the order in which --denoiser replaces them
STOP_SHORT = ("DEISMultistepScheduler", "SASolverScheduler")  # their flow schedules repeat the last noise level


def load_pipeline(options: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """Returns the pipeline, and what to tell the user of it. What can be refused without weights is refused first."""
    if options.offload == "sequential" and device.type == "cpu":
        raise CommandError("--offload sequential needs an accelerator, and the device is the CPU")
    # Imported here, so that --help and a mistyped flag are answered at once.
    import diffusers

    from ..diffusers.scope.signature import call_defaults
    from .checkpoints import Checkpoint

    _set_logging(shows_progress=options.model is not None and sys.stderr.isatty())
    _check_parts(options)
    model = options.model or str(demo.FOLDER)
    loading = f"load {options.model or 'the demo model'}"
    notes: list[str] = []
    manager = None
    with _attempt(loading):
        is_file = Path(model).is_file()
        if Path(model).is_dir() and not any(Path(model).glob("*model_index.json")):
            raise ValueError("it is not a pipeline's folder, with a model_index.json or modular_model_index.json")
        is_modular = not is_file and _is_modular(model)
        if is_file:
            checkpoint = Checkpoint(Path(model), options.config)
            unet = {"unet": (diffusers.UNet2DConditionModel, checkpoint.config, "unet")}
            pipe = checkpoint.load(dtype, _load_denoisers(options.denoiser, unet, dtype, notes))
            if checkpoint.scheduler_settings:
                notes.append(f"The checkpoint is marked as needing {as_keywords(checkpoint.scheduler_settings)}.")
        elif is_modular:
            if options.offload and device.type != "cpu":
                manager = diffusers.ComponentsManager()
            pipe = _load_modular(model, options, dtype, manager, notes)
        else:
            pipe = _load_ordinary(model, options, dtype, notes)
    if options.image and not is_modular and not {"image", "input_images"} & set(call_defaults(pipe)):
        with _attempt(f"{loading} for input images"):
            pipe = diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
    if options.scheduler:
        notes += _swap_scheduler(pipe, options.scheduler)
    if options.scale is not None and getattr(pipe, "guider", None) is not None:
        with _attempt("use --scale"):
            if "guidance_scale" not in pipe.guider.config:
                raise ValueError(f"{type(pipe.guider).__name__} has no guidance_scale")
            pipe.guider = pipe.guider.new(guidance_scale=options.scale)
    _add_loras(pipe, options.lora)
    with _attempt(loading):
        if manager:
            manager.enable_auto_cpu_offload(device)
        elif options.offload and not is_modular:
            getattr(pipe, f"enable_{options.offload}_cpu_offload")(device=device)
        elif not options.offload:
            pipe.to(device)
    return pipe, notes


def _set_logging(shows_progress: bool) -> None:
    import diffusers
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        if not shows_progress:
            library.utils.logging.disable_progress_bar()
    # It tells of weights that go unused, as those of Flux dev do in the pipeline of Flux schnell.
    logging.getLogger("diffusers.loaders.single_file_model").setLevel(logging.WARNING)


def _check_parts(options: argparse.Namespace) -> None:
    from .checkpoints import check_denoiser, check_lora
    from .samplers import find_sampler

    if options.scheduler:
        with _attempt("use --scheduler"):
            find_sampler(options.scheduler)
    for path in options.denoiser:
        with _attempt(f"load the denoiser {path}"):
            check_denoiser(path)
    for lora in options.lora:
        with _attempt(f"load the LoRA {lora.source}"):
            check_lora(Path(lora.source))


def _load_ordinary(model: str, options: argparse.Namespace, dtype: torch.dtype, notes: list[str]) -> Any:
    import diffusers

    from .schedulers import scheduler_like

    index = diffusers.DiffusionPipeline.load_config(model) if options.scheduler or options.denoiser else {}
    listed = {name: index[name] for name in ("scheduler", *DENOISERS) if name in index}
    kinds = {name: getattr(diffusers, kind) for name, (library, kind) in listed.items() if library == "diffusers"}
    if options.scheduler and "scheduler" in kinds:
        own = kinds["scheduler"].from_pretrained(model, subfolder="scheduler")
        with _attempt("use --scheduler"):
            scheduler_like(own, options.scheduler)  # only to refuse it before the weights are read
    places = {name: (kind, model, name) for name, kind in kinds.items()}
    denoisers = _load_denoisers(options.denoiser, places, dtype, notes)
    # `DiffusionPipeline` itself would silently drop a part that the class holds optional, as Wan does its transformers.
    pipeline = getattr(diffusers, index["_class_name"]) if denoisers else diffusers.DiffusionPipeline
    return pipeline.from_pretrained(model, dtype=dtype, **denoisers)


def _load_denoisers(
    files: list[Path], places: Mapping[str, tuple[Any, str, str | None]], dtype: torch.dtype, notes: list[str]
) -> dict[str, Any]:
    """Returns the models by their names in the pipeline. A place is a class, and its config's source and folder."""
    from .checkpoints import load_denoiser

    names = [name for name in DENOISERS if name in places]
    if len(files) > len(names):
        raise CommandError(
            f"the model has {counted(len(names), 'denoiser')} to replace, and --denoiser gave {len(files)}"
        )
    if 0 < len(files) < len(names):
        notes.append(f"The model's own {names[-1]} ran. A second --denoiser replaces it too.")
    models = {}
    for name, path in zip(names, files, strict=False):
        with _attempt(f"load the denoiser {path}"):
            models[name] = load_denoiser(path, *places[name], dtype)
    return models


def _swap_scheduler(pipe: Any, name: str) -> list[str]:
    """Returns notes, of which the first shows how to do the same in the user's own code."""
    from .samplers import find_sampler
    from .schedulers import recipe

    with _attempt("use --scheduler"):
        kind, settings = recipe(pipe.scheduler, find_sampler(name))
        pipe.scheduler = kind.from_config(pipe.scheduler.config, **settings)
    arguments = ", ".join(filter(None, ["pipe.scheduler.config", as_keywords(settings)]))
    notes = [f"The scheduler was {kind.__name__}.from_config({arguments})."]
    if settings.get("use_flow_sigmas") and kind.__name__ in STOP_SHORT:
        notes.append("On a flow model it skips the last step and leaves some noise, in stock too. Try UniPC.")
    return notes


def _add_loras(pipe: Any, loras: list[Lora]) -> None:
    weights: dict[str, float] = {}
    for index, lora in enumerate(loras):
        adapter = f"lora{index}"
        weights[adapter] = lora.weight
        path = Path(lora.source)
        with _attempt(f"load the LoRA {lora.source}"):
            if path.is_file():
                pipe.load_lora_weights(str(path.parent), weight_name=path.name, adapter_name=adapter)
            else:
                pipe.load_lora_weights(lora.source, adapter_name=adapter)
            # This also fails if none of the file's weights are for this model.
            pipe.set_adapters(list(weights), list(weights.values()))


def _is_modular(model: str) -> bool:
    """A model that has both forms is loaded in the ordinary one."""
    import diffusers

    with suppress(OSError):
        return "Modular" in str(diffusers.DiffusionPipeline.load_config(model).get("_class_name"))
    with suppress(OSError):
        return bool(diffusers.ModularPipeline.load_config(model))
    return False


def _load_modular(model: str, options: argparse.Namespace, dtype: torch.dtype, manager: Any, notes: list[str]) -> Any:
    import diffusers

    if options.offload == "sequential":
        raise ValueError("a modular pipeline takes --offload, but not --offload sequential")
    pipe = diffusers.ModularPipeline.from_pretrained(model, trust_remote_code=False, components_manager=manager)
    specs = [pipe.get_component_spec(name) for name in pipe.pretrained_component_names]
    specs = [spec for spec in specs if spec.pretrained_model_name_or_path]
    places = {spec.name: (spec.type_hint, spec.pretrained_model_name_or_path, spec.subfolder) for spec in specs}
    parts = _load_denoisers(options.denoiser, places, dtype, notes)
    # `load_components` would only log a part that fails, and leave the call to stumble over it.
    parts |= {spec.name: spec.load(dtype=dtype) for spec in specs if spec.name not in parts}
    pipe.update_components(**parts)
    return pipe


@contextmanager
def _attempt(action: str) -> Iterator[None]:
    try:
        yield
    except CommandError:
        raise
    except ImportError as error:  # diffusers names the missing package over several lines
        raise CommandError(f"cannot {action}: {error}") from error
    except Exception as error:  # the Hub, the file formats and each library raise types of their own
        raise CommandError(f"cannot {action}: {first_line(error)}") from error
