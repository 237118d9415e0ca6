"""Single files of weights: tells what one holds from its header, and hands it to diffusers' loader."""

import importlib.util
import re
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders.single_file_utils import fetch_diffusers_config, infer_diffusers_model_type
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open

from cfgcache.report import first_line

Header = dict[str, torch.Tensor]  # its tensors have shapes and no values

LORA = re.compile(r"lora|\.(hada|lokr)_")
UNET = "model.diffusion_model.input_blocks.0.0.weight"
OTHER_PARTS = {"text encoder": ("cond_stage_model.", "conditioner."), "VAE": ("first_stage_model.", "vae.")}
# The keys are diffusers' own names for the kinds of checkpoint.
PIPELINES = {
    "v1": "StableDiffusionPipeline",
    "v2": "StableDiffusionPipeline",
    "instruct-pix2pix": "StableDiffusionInstructPix2PixPipeline",
    "xl_base": "StableDiffusionXLPipeline",
    "xl_refiner": "StableDiffusionXLImg2ImgPipeline",
    "playground-v2-5": "StableDiffusionXLPipeline",
}
AS_DENOISER = "give a transformer or UNet as --denoiser, with --model naming the pipeline that it belongs to"


def read_header(path: Path) -> Header:
    if path.suffix == ".gguf" and not importlib.util.find_spec("gguf"):
        raise ValueError("a GGUF file needs the gguf package; pip install gguf")
    try:
        if path.suffix == ".gguf":
            from gguf import GGUFReader

            shapes = {tensor.name: tensor.shape.tolist()[::-1] for tensor in GGUFReader(path).tensors}
        else:
            with safe_open(path, "pt") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, ValueError, IndexError) as error:
        raise ValueError(f"it is not a whole {path.suffix} file; was its download cut short? ({error})") from error
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


def check_lora(path: Path) -> None:
    if not importlib.util.find_spec("peft"):
        raise ValueError("a LoRA needs the peft package; pip install peft")
    if path.suffix == ".safetensors" and not any(map(LORA.search, read_header(path))):
        raise ValueError("it holds no LoRA weights; give a checkpoint as --model or --denoiser")


def check_denoiser(path: Path) -> None:
    if path.suffix not in (".safetensors", ".gguf"):
        raise ValueError("it must be a .safetensors or a .gguf file")
    header = read_header(path)
    _refuse_lora(header)
    if any(name.endswith((".scale_weight", ".weight_scale", ".absmax")) for name in header):
        raise ValueError(
            "its weights have scales, as in scaled fp8 or NF4, which diffusers drops; use GGUF or plain fp8"
        )


class Checkpoint:
    """A whole Stable Diffusion or SDXL pipeline in one file, whose configs and tokenizers come from `config`."""

    def __init__(self, path: Path, config: str | None) -> None:
        if path.suffix == ".gguf":
            raise ValueError(f"a GGUF file is not a whole pipeline; {AS_DENOISER}")
        if path.suffix != ".safetensors":
            raise ValueError("a single file must be a .safetensors checkpoint; otherwise name a pipeline's folder")
        self._path = path
        self._header = header = read_header(path)
        _refuse_lora(header)
        if UNET not in header:  # diffusers would take it for Stable Diffusion 1
            raise ValueError(f"it is not a Stable Diffusion 1, 2 or XL checkpoint; {AS_DENOISER}")
        for part, prefixes in OTHER_PARTS.items():
            if not any(name.startswith(prefixes) for name in header):
                raise ValueError(f"it has a UNet but no {part}; {AS_DENOISER}")
        kind = infer_diffusers_model_type(header)
        if kind not in PIPELINES:
            raise ValueError(f"it is a checkpoint of the kind {kind!r}; load it in Python, and pass that to cfgcache")
        self._pipeline = getattr(diffusers, PIPELINES[kind])
        self.config: str = config or fetch_diffusers_config(header)["pretrained_model_name_or_path"]

    @property
    def scheduler_settings(self) -> dict[str, Any]:
        """What the file's marker tensors ask for. diffusers does not read them, and would draw noise."""
        settings: dict[str, Any] = {}
        if "v_pred" in self._header:
            settings["prediction_type"] = "v_prediction"
        if "ztsnr" in self._header:
            settings["rescale_betas_zero_snr"] = True
        return settings

    def load(self, dtype: torch.dtype, parts: dict[str, Any]) -> Any:
        try:
            pipe = self._pipeline.from_single_file(str(self._path), config=self.config, dtype=dtype, **parts)
        except (LocalEntryNotFoundError, HfHubHTTPError) as error:
            raise ValueError(
                f"a checkpoint holds only weights, and its configs and tokenizers could not be fetched from "
                f"{self.config} ({type(error).__name__}). Go online once, or give --config with the folder or Hub id "
                "of any diffusers pipeline of the same kind"
            ) from error
        if self.scheduler_settings:
            pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, **self.scheduler_settings)
        return pipe


def load_denoiser(path: Path, kind: Any, config: str, subfolder: str | None, dtype: torch.dtype) -> Any:
    """Returns a model of this class with the file's weights, and the config of the one that it replaces."""
    if not hasattr(kind, "from_single_file"):
        raise ValueError(f"diffusers cannot load a {kind.__name__} from a single file")
    settings = {"config": config, "subfolder": subfolder, "dtype": dtype}
    if path.suffix == ".gguf":
        settings["quantization_config"] = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
    try:
        return kind.from_single_file(str(path), **settings)
    except (OSError, ImportError, MemoryError):
        raise
    except Exception as error:  # each converter fails in its own way on weights that are missing or of another shape
        cause = f"{type(error).__name__}: {first_line(error):.200}"
        raise ValueError(f"it does not fit the {kind.__name__} of {config} ({cause})") from error


def _refuse_lora(header: Header) -> None:
    if sum(bool(LORA.search(name)) for name in header) > len(header) / 2:  # some models have a few such layers
        raise ValueError("it is a LoRA; give it as --lora, with --model naming the model that it was trained for")
