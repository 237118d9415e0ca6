"""Calls a user's pipeline many times over, and leaves it as it was."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfgcache.context import Context

from ..common.modules import holds
from ..common.trees import map_tensors
from ..diffusers import internals, pipeline
from ..diffusers.batching import Arguments
from ..diffusers.run import Run


@dataclass(eq=False)
class Sample:
    arguments: Arguments
    seed: int

    def __post_init__(self) -> None:
        if isinstance(self.seed, bool) or not isinstance(self.seed, Integral):
            raise TypeError(f"seed must be a whole number, got {self.seed!r}")
        if not -(2**63) <= self.seed < 2**64:
            raise ValueError(f"seed must fit in 64 bits, got {self.seed}")
        self.seed = int(self.seed)


def call_arguments(prompts: Sequence[Any], shared: Arguments) -> list[Arguments]:
    if isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Sequence):
        raise TypeError(f"prompts must be a list of strings or of dicts, got {type(prompts).__name__}")
    calls = []
    for index, prompt in enumerate(prompts):
        if not isinstance(prompt, (str, Mapping)):
            raise TypeError(f"prompts[{index}] is a {type(prompt).__name__}, not a string or a dict of call arguments")
        calls.append(shared | ({"prompt": prompt} if isinstance(prompt, str) else dict(prompt)))
        if calls[-1].get("generator") is not None:
            raise ValueError("each sample gets a generator of its own; give seed= in place of generator")
    return calls


def check_pipeline(pipe: Any) -> None:
    if not pipeline.accepts(pipe):
        raise TypeError(f"expected a diffusers pipeline, got {type(pipe).__name__}")


class WorkingCopy:
    """It shares the pipeline's models, and has schedulers, a guider and attributes of its own. It is never enabled."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = copy.copy(pipe)
        self.is_quiet = internals.hides_progress(pipe)
        self.parameters = inspect.signature(self.pipe.__call__).parameters
        self.generator = torch.Generator()
        internals.own_blocks(self.pipe)
        stateful = {name: part for name, part in vars(pipe).items() if name.endswith(("scheduler", "guider"))}
        vars(self.pipe).update(copy.deepcopy(stateful))
        models = [part for part in vars(pipe).values() if isinstance(part, nn.Module)]
        modules = [module for model in models for module in model.modules()]
        # What a pipeline changes for the length of a call: PAG's processors, LoRA scales and an upcast VAE.
        self._processors = {module: module.processor for module in modules if holds(module, "processor")}
        self._scales = [(each, dict(each)) for m in modules if isinstance(each := vars(m).get("scaling"), dict)]
        self._dtypes: dict[Any, Any] = {m: m.dtype for m in models if hasattr(m, "decode") and hasattr(m, "dtype")}

    def use_scheduler(self, scheduler: Any) -> None:
        vars(self.pipe)["scheduler"] = scheduler

    def show_progress(self, **settings: Any) -> None:
        for part in (self.pipe, *internals.modular_blocks(self.pipe)):
            if hasattr(part, "set_progress_bar_config"):
                part.set_progress_bar_config(**settings | ({"disable": True} if self.is_quiet else {}))

    def steps(self, sample: Sample) -> int | None:
        """The call's `num_inference_steps`, if that is what sets the length of its loop."""
        default = getattr(self.parameters.get("num_inference_steps"), "default", None)
        steps = sample.arguments.get("num_inference_steps", default)
        is_explicit = any(sample.arguments.get(name) is not None for name in ("sigmas", "timesteps"))
        return int(steps) if isinstance(steps, Integral) and not is_explicit else None

    def draw(self, sample: Sample, context: Context | None, run: Any = Run, **changes: Any) -> Tensor:
        """The images, frames or latents, on the host. With no context, by stock's call."""
        arguments = sample.arguments | changes | {"generator": self.generator.manual_seed(sample.seed)}
        if arguments.get("output_type") != "latent":
            arguments["output_type"] = "np"
        if "latents" in arguments:  # some pipelines step them in place
            arguments["latents"] = map_tensors(Tensor.clone, arguments["latents"])
        torch.manual_seed(sample.seed)  # some pipelines sample their image latents without the generator
        try:
            if context is None:
                return _result(self.pipe(**arguments))
            return _result(pipeline.call(type(self.pipe), self.pipe, context, (), arguments, run))
        except BaseException:
            self._restore()
            raise

    def offload(self) -> None:
        """As the end of a call does. One that is cut short leaves its denoiser on the device."""
        _offload(self.pipe)

    def _restore(self) -> None:
        for module, processor in self._processors.items():
            if module.processor is not processor:
                module.set_processor(processor)  # type: ignore[operator]
        for scales, saved in self._scales:
            scales.update(saved)
        for model, dtype in self._dtypes.items():
            if model.dtype != dtype:
                model.to(dtype=dtype)


@contextmanager
def borrowed(pipe: Any) -> Iterator[WorkingCopy]:
    with own_random_state():
        try:
            yield WorkingCopy(pipe)
        finally:
            _offload(pipe)  # which also hooks the models again, should Ctrl-C have come while the copy did so


def _offload(pipe: Any) -> None:
    if hasattr(pipe, "maybe_free_model_hooks"):
        pipe.maybe_free_model_hooks()


def own_random_state() -> Any:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count() if accelerator else 0)
    return torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cpu")


def peak_of(stock: Tensor) -> float:
    """For PSNR: 1 for images, and for latents their range."""
    low, high = stock.min().item(), stock.max().item()
    return 1.0 if (low >= 0 and high <= 1) or low == high else high - low


def _result(output: Any) -> Tensor:
    if hasattr(output, "get_by_kwargs"):  # a modular pipeline's state
        output = next(value for name in ("images", "videos", "latents") if (value := output.get(name)) is not None)
    elif isinstance(output, (tuple, Mapping)):
        output = output[0]
    on_host = map_tensors(lambda tensor: tensor.detach().float().cpu().numpy(), output)
    return torch.from_numpy(np.ascontiguousarray(on_host, dtype=np.float32))
