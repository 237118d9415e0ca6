"""Runs a swept pipeline under a budget, and lists those that do not take one."""

import warnings
from collections.abc import Mapping

import numpy as np
import torch

import cfgcache

from .assembly import each
from .catalogue import build
from .unets import invert

STEPS = 12


UNCLIP = "UnCLIPScheduler takes prev_timestep in its step"

# Every pass runs, and the report gives this reason.
REFUSED = {
    **each("Kandinsky{Prior,V22Prior,V22PriorEmb2Emb}", UNCLIP),
    **each("SanaSprint{,Img2Img}", "SCMScheduler is not a scheduler that cfgcache can read"),
    "LEditsPPStableDiffusion": "must see every pass",  # its masks come from each step's attention
    "EchoModular": "the pipeline has no loop in which a scheduler steps",
    "HeliosPyramidDistilledModular": "HeliosDMDScheduler takes dmd_noisy_tensor in its step",
    "KandinskyS2VDistilledModular": "PiflowScheduler failed in a dry run",
    "MiniMaxH3ImageModular": "pdd_step_index changed",  # each step has an output head of its own
}
# The decoder takes the budget, and the prior runs in full.
IN_PART = each("Kandinsky{,V22}{,Img2Img,Inpaint}Combined", UNCLIP)


def _longer(case):
    """The arguments that give a case about `STEPS` steps, under whichever names it takes them."""
    known = {
        "num_inference_steps": STEPS,
        "prior_num_inference_steps": STEPS,
        "pyramid_num_inference_steps_list": [STEPS] * 3,
        "guidance_schedule": [4.0] * STEPS,
        "sigmas": np.linspace(1, 0, STEPS + 1)[: None if case.inputs.get("sigmas", [1])[-1] == 0 else -1].tolist(),
    }
    return {name: value for name, value in known.items() if case.inputs.get(name) is not None}


def _arrays(output):
    if isinstance(output, Mapping):
        return _arrays(list(output.values()))
    if isinstance(output, list | tuple):
        return [array for item in output for array in _arrays(item)]
    return [torch.as_tensor(output)] if isinstance(output, torch.Tensor | np.ndarray) else []


def under_budget(name):
    """The arrays that the call returns, and its report."""
    case = build(name)
    if name.startswith("LEditsPP"):  # it takes as many steps as its inversion did
        invert(case, STEPS)
    with cfgcache.enable(case.pipe, budget=0.5) as handle, warnings.catch_warnings():
        warnings.simplefilter("ignore", cfgcache.FallbackWarning)  # the report has them
        return _arrays(case(**_longer(case))), handle.report()
