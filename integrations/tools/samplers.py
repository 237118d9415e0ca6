"""Reads a sampler's name as AUTOMATIC1111, ComfyUI or diffusers spells it."""

import difflib
import inspect
import re
from typing import Any, NamedTuple

import diffusers

DPM = {"algorithm_type": "dpmsolver++", "solver_order": 2, "solver_type": "midpoint"}
SDE = DPM | {"algorithm_type": "sde-dpmsolver++"}
# Each row has a sampler's names, then its class in diffusers less "Scheduler", and that class's settings.
SAMPLERS: list[tuple[tuple[str, ...], str, dict[str, Any]]] = [
    (("Euler",), "EulerDiscrete", {}),
    (("Euler a", "euler_ancestral"), "EulerAncestralDiscrete", {}),
    (("Heun",), "HeunDiscrete", {}),
    (("LMS",), "LMSDiscrete", {}),
    (("DPM2",), "KDPM2Discrete", {}),
    (("DPM2 a", "dpm_2_ancestral"), "KDPM2AncestralDiscrete", {}),
    (("DPM++",), "DPMSolverMultistep", {}),
    (("DPM++ 2M",), "DPMSolverMultistep", DPM),
    (("DPM++ 2M SDE", "dpmpp_2m_sde_gpu"), "DPMSolverMultistep", SDE),
    (("DPM++ 2M SDE Heun", "dpmpp_2m_sde_heun_gpu"), "DPMSolverMultistep", SDE | {"solver_type": "heun"}),
    (("DPM++ 3M SDE", "dpmpp_3m_sde_gpu"), "DPMSolverMultistep", SDE | {"solver_order": 3}),
    (("DPM++ SDE", "dpmpp_sde_gpu"), "DPMSolverSDE", {}),
    (("UniPC",), "UniPCMultistep", {}),
    (("uni_pc_bh2",), "UniPCMultistep", {"solver_type": "bh2"}),
    (("DEIS",), "DEISMultistep", {}),
    (("sa_solver",), "SASolver", {}),
    (("PLMS",), "PNDM", {"skip_prk_steps": True}),
    (("DDIM",), "DDIM", {}),
    (("DDPM",), "DDPM", {}),
    (("LCM",), "LCM", {}),
]
FLOW_FORMS = {"Euler": "FlowMatchEulerDiscrete", "Heun": "FlowMatchHeunDiscrete", "LCM": "FlowMatchLCM"}
SIGMAS = {"Karras": "use_karras_sigmas", "Exponential": "use_exponential_sigmas", "Beta": "use_beta_sigmas"}
TRAILING = ("SGM Uniform", "Simple")  # they start from the highest timestep
SCHEDULES = (*SIGMAS, *TRAILING, "Normal", "Uniform")


class Sampler(NamedTuple):
    name: str
    kind: str  # a class of diffusers
    settings: dict[str, Any]
    schedule: str | None = None  # None keeps the model's own

    @property
    def flow_kind(self) -> str:
        """The class that does the same for a flow model."""
        return f"{FLOW_FORMS[self.name]}Scheduler" if self.name in FLOW_FORMS else self.kind


def find_sampler(name: str) -> Sampler:
    """Returns the sampler of that name, which may end in a schedule such as "Karras". It needs no model."""
    text = _plain(name)
    schedule = next((each for each in SCHEDULES if text.endswith(_plain(each))), None)
    text = text.removesuffix(_plain(schedule or "")).removesuffix("scheduler")
    known = {_plain(each): Sampler(names[0], f"{kind}Scheduler", x) for names, kind, x in SAMPLERS for each in names}
    classes = {_plain(each).removesuffix("scheduler"): each for each in dir(diffusers) if each.endswith("Scheduler")}
    starting = [classes[text]] if text in classes else [kind for key, kind in classes.items() if key.startswith(text)]
    if text in known:
        sampler = known[text]
    elif len(starting) == 1:
        sampler = Sampler(starting[0], starting[0], {})
    else:
        spellings = {key: each.name for key, each in known.items()} | {
            k: v for k, v in classes.items() if k not in known
        }
        nearest = [spellings[key] for key in difflib.get_close_matches(text, spellings, n=6, cutoff=0.2)]
        choices = list(dict.fromkeys([*(starting if text else []), *nearest]))[:5] or ["Euler", "DPM++ 2M Karras"]
        raise ValueError(f"{name!r} is not one of diffusers' schedulers; the nearest are {', '.join(choices)}")

    kind = getattr(diffusers, sampler.kind)
    kind()  # diffusers names the package that it lacks, such as torchsde
    if schedule in SIGMAS:
        if SIGMAS[schedule] not in inspect.signature(kind.__init__).parameters:
            raise ValueError(f"diffusers has no {schedule} schedule for {sampler.name}; leave out {schedule!r}")
        kind(**{SIGMAS[schedule]: True})  # a Beta schedule needs scipy
    return sampler._replace(schedule=schedule)


def _plain(name: str) -> str:
    """Returns the same text for "DPM++ 2M" and "dpmpp_2m"."""
    return re.sub(r"[\s_,-]", "", name.lower().replace("++", "pp"))
