"""Reads a denoising loop from its scheduler, as the first step is taken."""

import functools
import inspect
import math
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from cfgcache.budget import Loop, Step, steps_between
from cfgcache.budget.schedule import MAX_PLANNED_STEPS

from ....common.fallback import Unsupported
from ....common.modules import library_class
from ...passes.batching import Arguments
from ...passes.branches import position_in
from .response import can_measure, measure_response

OFF_SCHEDULE = "the loop does not follow the scheduler's timesteps"
# KDPM2's midpoint may lie this far below the next timestep, which is rounded to a whole one under Karras's sigmas.
TIMESTEP_ROUNDING = 0.501
LEVEL_ROUNDING = 1e-6  # of noise levels that a scheduler works out in fp32

Config = Mapping[str, Any]

# Scheduler classes, less "Scheduler". Those that are not always noisy can be made so by a setting.
NOISY = {  # each with the nearest that adds no noise
    **dict.fromkeys(("DDPM", "DDPMParallel", "LCM", "TCD"), "DDIM"),
    **dict.fromkeys(("EulerAncestralDiscrete", "LTXEulerAncestralRF"), "EulerDiscrete"),
    **dict.fromkeys(("DPMSolverSDE", "SASolver"), "DPMSolverMultistep"),
    "CogVideoXDPM": "CogVideoXDDIM",
    "CosineDPMSolverMultistep": "",  # Stable Audio's timesteps suit no other
    "KDPM2AncestralDiscrete": "KDPM2Discrete",
}
FLOW = {"FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete", "Helios", "LTXEulerAncestralRF", "MiniMaxH3"}
OTHERS = {
    *("CogVideoXDDIM", "DDIM", "DDIMParallel", "DEISMultistep", "DPMSolverMultistep", "DPMSolverSinglestep"),
    *("EDMDPMSolverMultistep", "EDMEuler", "EulerDiscrete", "HeunDiscrete", "KDPM2Discrete", "LMSDiscrete"),
    *("PNDM", "UniPCMultistep"),
}
# Those whose step reads more than its own output.
HIGHER_ORDER = re.compile(r"\w*(Multistep|Singlestep|HeunDiscrete)|KDPM2Discrete|LMSDiscrete|PNDM")


class Sampler:
    def __init__(
        self, pipe: Any, scheduler: Any, arguments: Arguments, denoising_end: Any, config: Config | None = None
    ) -> None:
        """`arguments` are those of the first call of `step`. A `config` is read in place of the scheduler's own."""
        name = _name(scheduler)
        if name not in {*NOISY, *FLOW, *OTHERS}:
            raise Unsupported(f"{type(scheduler).__name__} is not a scheduler whose steps can be predicted")
        config = self._config = config or own_config(scheduler)
        times = torch.as_tensor(scheduler.timesteps).tolist()
        start, count = _extent(pipe, scheduler, times, arguments["timestep"])
        if isinstance(denoising_end, float) and 0 < denoising_end < 1:
            cutoff = round(scheduler.config.num_train_timesteps * (1 - denoising_end))
            count = min(count, max(1, sum(time >= cutoff for time in times[start:])))
        if count > MAX_PLANNED_STEPS:
            raise Unsupported(f"the loop has {count:,} steps, and at most {MAX_PLANNED_STEPS:,} can be planned")

        levels = _levels(scheduler, config, times)[start : start + count + 1]
        if len(levels) <= count or not all(1 >= level >= lower >= 0 for level, lower in pairwise(levels)):
            raise Unsupported("the scheduler's noise levels do not fall from step to step")
        if name == "PNDM" and start and not config["skip_prk_steps"]:
            raise Unsupported("PNDM takes its Runge-Kutta steps at other noise levels than its timesteps give")
        self.quiet_twin = _quiet_twin(scheduler, config, arguments)
        self.noisy = self.quiet_twin is not None  # whether a step adds fresh noise
        self.prediction: Any = _prediction(scheduler, config)
        if self.noisy and self.prediction is None:
            raise Unsupported(f"{type(scheduler).__name__} adds noise, and scales its latents in a way of its own")
        self.scheduler, self.timesteps = scheduler, scheduler.timesteps  # its own tensor, which a new loop replaces
        self.times, self.start, self.steps = times, start, steps_between(levels)  # `start` indexes `times`
        self.second: Sampler | None = None  # of the sound, if the pipeline keeps a scheduler for it
        self._response = None
        if HIGHER_ORDER.fullmatch(name) and self.prediction and not self.noisy and can_measure(scheduler, self.steps):
            self._response = measure_response(scheduler, start, self.steps, self.prediction)

    @property
    def multistep(self) -> bool:
        return self._config.get("solver_order", 1) > 1

    def loop(self, conditioned: bool) -> Loop:
        starts_wide = bool(getattr(self.scheduler, "init_noise_sigma", 1) > 1)
        exploding = starts_wide and not is_flow(self.scheduler, self._config)
        is_own = self.second and self.second.steps != self.steps and len(self.second.steps) == len(self.steps)
        second = self.second.loop(conditioned) if self.second and is_own else None
        return Loop(self.steps, self.prediction, self.noisy, conditioned, exploding, self._response, second)

    def is_at(self, index: int, timestep: Any) -> bool:
        position = position_in(self.timesteps, timestep)
        return _is_close(self.times[self.start + index], timestep if position is None else self.times[position])

    def clean_weights(self, step: Step) -> tuple[float, float]:
        """(p, q) such that the denoiser's estimate of the clean image is `p * its input + q * its output`."""
        noise = min(max(step.noise_level, 1e-4), 1 - 1e-4)
        if self.prediction == "flow_prediction":
            return 1, -noise
        alpha, sigma = (part / math.hypot(noise, 1 - noise) for part in (1 - noise, noise))
        weights = {"epsilon": (1 / alpha, -sigma / alpha), "v_prediction": (alpha, -sigma), "sample": (0, 1)}
        return weights[self.prediction]


def _name(scheduler: Any) -> str:
    kind = library_class(type(scheduler), "diffusers")
    return kind.__name__.removesuffix("Scheduler") if kind else ""


def own_config(scheduler: Any) -> dict[str, Any]:
    """Returns the settings that its class takes. `from_config` also keeps another class's, which it never reads."""
    names = _setting_names(scheduler.__class__)
    return {key: value for key, value in scheduler.config.items() if key in names}


@functools.lru_cache
def _setting_names(kind: Any) -> frozenset[str]:
    constructors = (vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base))
    return frozenset(name for constructor in constructors for name in inspect.signature(constructor).parameters)


def is_flow(scheduler: Any, config: Config) -> bool:
    return _name(scheduler) in FLOW or bool(config.get("use_flow_sigmas"))


def _quiet_twin(scheduler: Any, config: Config, arguments: Arguments) -> str | None:
    """The nearest sampler that adds no noise, or "" if there is none. None if this one adds none."""
    name = _name(scheduler)
    if name in NOISY:
        twin = "FlowMatchEulerDiscrete" if is_flow(scheduler, config) else NOISY[name]
        return twin and f"{twin}Scheduler"
    settings = {
        'algorithm_type="dpmsolver++"': config.get("algorithm_type", "").startswith("sde"),
        "stochastic_sampling=False": config.get("stochastic_sampling"),
        "eta=0": arguments.get("eta"),
        "s_churn=0": arguments.get("s_churn"),
    }
    return next((f"the same with {setting}" for setting, adds_noise in settings.items() if adds_noise), None)


def _prediction(scheduler: Any, config: Config) -> Any:
    """What the denoiser predicts; None where that and the noise level do not give the clean image."""
    if _name(scheduler).startswith(("EDM", "MiniMax")) or config.get("invert_sigmas"):
        return None
    if _name(scheduler).startswith("Cosine"):  # EDM's scaling is then that of a v-prediction
        is_plain = config["sigma_data"] == 1 and config["prediction_type"] == "v_prediction"
        return "v_prediction" if is_plain else None
    if is_flow(scheduler, config):
        return "flow_prediction" if scheduler.sigmas.max() <= 1 else None
    prediction = config.get("prediction_type")
    return prediction if prediction in ("epsilon", "v_prediction", "sample") else None


def _is_close(time: float, timestep: Any) -> bool:
    value = timestep if isinstance(timestep, (int, float)) else torch.as_tensor(timestep).flatten()[0].item()
    return math.isclose(time, value, rel_tol=1e-5, abs_tol=1e-8)


def _extent(pipe: Any, scheduler: Any, times: list[float], timestep: Any) -> tuple[int, int]:
    """The loop's first index in the scheduler's timesteps, and its length."""
    length = min(getattr(pipe, "num_timesteps", None) or len(times), len(times))
    # A repeated timestep leaves the start in doubt, so the scheduler's and the pipeline's word come first.
    for start in (getattr(scheduler, "begin_index", None), len(times) - length, *range(len(times))):
        if start is not None and start < len(times) and _is_close(times[start], timestep):
            return start, min(length, len(times) - start)
    raise Unsupported(OFF_SCHEDULE)


def _levels(scheduler: Any, config: Config, times: list[float]) -> list[float]:
    """noise / (noise + signal) at each timestep, and after the last."""
    sigmas = getattr(scheduler, "sigmas", None)
    # KDPM2's and DPMSolverSDE's sigmas leave out the midpoints that their timesteps have.
    if sigmas is None or _name(scheduler).startswith(("KDPM2", "DPMSolverSDE")):
        times = _without_rises(times, TIMESTEP_ROUNDING)
        power = np.interp(times, np.arange(len(scheduler.alphas_cumprod)), scheduler.alphas_cumprod.tolist())
        power = np.append(power, max(float(getattr(scheduler, "final_alpha_cumprod", 1)), power[-1]))
        return (np.sqrt(1 - power) / (np.sqrt(1 - power) + np.sqrt(power))).tolist()
    sigmas = sigmas[: len(times) + 1].tolist()
    if not is_flow(scheduler, config) or max(sigmas) > 1:
        sigmas = [sigma / (1 + sigma) for sigma in sigmas]
    elif config.get("invert_sigmas"):
        sigmas = [1 - sigma for sigma in sigmas]
    sigmas, last = _without_rises(sigmas, LEVEL_ROUNDING), len(times) - 1
    return [*sigmas[: last + 1], min(sigmas[last : last + 2]) if sigmas[last + 1 :] else 0.0]


def _without_rises(values: list[float], rounding: float) -> list[float]:
    """Returns the values, with each that exceeds the one before it by no more than `rounding` held at that one."""
    held = values[:1]
    for value in values[1:]:
        held.append(held[-1] if 0 < value - held[-1] <= rounding else value)
    return held
