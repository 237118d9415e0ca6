"""Calls a user's pipeline many times over, and leaves it as it was."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from cfgcache.context import Context

from ..common.randomness import RandomState
from ..common.trees import map_tensors
from ..diffusers import internals, pipeline
from ..diffusers.passes.batching import Arguments
from ..diffusers.scope.pipeline_copy import PipelineCopy, offload
from ..diffusers.scope.signature import call_defaults
from .flags import SEEDS
from .outputs import Outputs, check_outputs, read_outputs


@dataclass(eq=False)
class Sample:
    arguments: Arguments
    seed: int

    def __post_init__(self) -> None:
        if isinstance(self.seed, bool) or not isinstance(self.seed, Integral):
            raise TypeError(f"seed must be a whole number, got {self.seed!r}")
        if int(self.seed) not in SEEDS:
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


class WorkingCopy(PipelineCopy):
    def __init__(self, pipe: Any) -> None:
        super().__init__(pipe)
        self._defaults = call_defaults(self.pipe)
        self._is_modular = bool(internals.modular_blocks(pipe))
        self.timesteps: int | None = None  # of the last loop of full length, if the pipeline tells
        # Some pipelines draw on the device with it, and FreeNoise on the host.
        self._noise_device = "cpu" if getattr(pipe, "free_noise_enabled", False) else internals.execution_device(pipe)

    def use_scheduler(self, scheduler: Any) -> None:
        vars(self.pipe)["scheduler"] = scheduler

    def with_defaults(self, sample: Sample) -> Arguments:
        return self._defaults | sample.arguments

    def steps(self, sample: Sample) -> int | None:
        """Returns the call's `num_inference_steps`, if that is what sets the length of its loop."""
        steps = self.with_defaults(sample).get("num_inference_steps")
        is_explicit = any(sample.arguments.get(name) is not None for name in ("sigmas", "timesteps"))
        return int(steps) if isinstance(steps, Integral) and not is_explicit else None

    def fewer_steps(self, sample: Sample, share: float) -> int | None:
        """Returns the length of a stock run that costs this share of the sample's: the baseline for any budget."""
        return (steps := self.steps(sample)) and max(1, round(share * steps))

    def draw(self, sample: Sample, context: Context | None, steps: int | None = None, **tools: Any) -> Outputs:
        """Returns what the call makes. With no context, it is stock's call."""
        arguments = {name: value for name, value in sample.arguments.items() if name != "return_dict"}
        if self._is_modular and isinstance(arguments.get("output"), str):  # so that it comes with its name
            arguments["output"] = [arguments["output"]]
        arguments["generator"] = torch.Generator(self._noise_device).manual_seed(sample.seed)
        if steps:
            arguments["num_inference_steps"] = steps
        if arguments.get("output_type") != "latent" and ("output_type" in self._defaults or not self._is_modular):
            arguments["output_type"] = "np"
        if "latents" in arguments:  # some pipelines step them in place
            arguments["latents"] = map_tensors(Tensor.clone, arguments["latents"])
        torch.manual_seed(sample.seed)  # some pipelines sample their image latents without the generator
        try:
            if context is None:
                result = self.pipe(**arguments)
            else:
                result = pipeline.call(type(self.pipe), self.pipe, context, (), arguments, **tools)
        except BaseException:
            self.restore_models()
            raise
        if not steps:
            self.timesteps = getattr(self.pipe, "num_timesteps", None)
        return read_outputs(result, self.pipe, sample.arguments)

    def offload(self) -> None:
        """Offloads as the end of a call does. One that is cut short leaves its denoiser on the device."""
        offload(self.pipe)


@contextmanager
def borrowed(pipe: Any, samples: list[Sample]) -> Iterator[WorkingCopy]:
    for sample in samples:
        check_outputs(pipe, sample.arguments)
    random_state = RandomState()
    try:
        yield WorkingCopy(pipe)
    finally:
        random_state.restore()
        offload(pipe)  # which also hooks the models again, should Ctrl-C have come while the copy did so
