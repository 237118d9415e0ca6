"""Loads the pipeline that the flags name, ordinary or modular, and puts it on its device."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from cfgcache.cli import CommandError
from cfgcache.report import first_line

from . import demo


def load_pipeline(options: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Any:
    if options.offload == "sequential" and device.type == "cpu":
        raise CommandError("--offload sequential needs an accelerator, and the device is the CPU")
    for path in map(Path, options.lora):
        if path.suffix.lower() in (".safetensors", ".bin") and not path.is_file():
            raise CommandError(f"cannot load the LoRA {path}: there is no such file")
    # Imported here, so that --help and a mistyped flag are answered at once.
    import diffusers
    import transformers

    from ..diffusers.scope.signature import call_defaults
    from .schedulers import scheduler_like

    model = options.model
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        if model is None or not sys.stderr.isatty():
            library.utils.logging.disable_progress_bar()
    name = f"{model or 'the demo model'}{' for input images' * bool(options.image)}"
    with _attempt(f"load {name}"):
        if model is not None and Path(model).exists() and not any(Path(model).glob("*model_index.json")):
            raise ValueError("it is not a pipeline's folder, with a model_index.json or modular_model_index.json")
        if is_modular := model is not None and _is_modular(model):
            if options.offload == "sequential":
                raise ValueError("a modular pipeline takes --offload, but not --offload sequential")
            manager = diffusers.ComponentsManager() if options.offload and device.type != "cpu" else None
            pipe = _load_modular(model, dtype, manager)
        else:
            pipe = diffusers.DiffusionPipeline.from_pretrained(model or demo.FOLDER, dtype=dtype)
        if options.image and not is_modular and not {"image", "input_images"} & set(call_defaults(pipe)):
            pipe = diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
    if options.scheduler:
        with _attempt("use --scheduler"):
            pipe.scheduler = scheduler_like(pipe.scheduler, options.scheduler)
    if options.scale is not None and getattr(pipe, "guider", None) is not None:
        with _attempt("use --scale"):
            if "guidance_scale" not in pipe.guider.config:
                raise ValueError(f"{type(pipe.guider).__name__} has no guidance_scale")
            pipe.guider = pipe.guider.new(guidance_scale=options.scale)
    for index, lora in enumerate(options.lora):
        with _attempt(f"load the LoRA {lora}"):
            path, adapters = Path(lora), [f"lora{each}" for each in range(index + 1)]
            source = {"weight_name": path.name} if path.is_file() else {}
            pipe.load_lora_weights(str(path.parent) if source else lora, adapter_name=adapters[-1], **source)
            pipe.set_adapters(adapters)  # which also fails if none of the file's weights are for this model
    with _attempt(f"load {name}"):
        if is_modular and manager:
            manager.enable_auto_cpu_offload(device)
        elif options.offload and not is_modular:
            getattr(pipe, f"enable_{options.offload}_cpu_offload")(device=device)
        return pipe if options.offload else pipe.to(device)


def _is_modular(model: str) -> bool:
    """A model that has both forms is loaded in the ordinary one."""
    import diffusers

    with suppress(OSError):
        return "Modular" in str(diffusers.DiffusionPipeline.load_config(model).get("_class_name"))
    with suppress(OSError):
        return bool(diffusers.ModularPipeline.load_config(model))
    return False


def _load_modular(model: str, dtype: torch.dtype, manager: Any) -> Any:
    import diffusers

    pipe = diffusers.ModularPipeline.from_pretrained(model, trust_remote_code=False, components_manager=manager)
    specs = [pipe.get_component_spec(name) for name in pipe.pretrained_component_names]
    # `load_components` would only log a part that fails, and leave the call to stumble over it.
    parts = {spec.name: spec.load(dtype=dtype) for spec in specs if spec.pretrained_model_name_or_path}
    pipe.update_components(**parts)
    return pipe


@contextmanager
def _attempt(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub, the file formats and each library raise types of their own
        raise CommandError(f"cannot {action}: {first_line(error)}") from error
