"""`calibrate` and `compare`. They call pipelines, so their code is in an integration, found by an entry point."""

import os
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

from .budget import Profile
from .plugin import NOT_INSTALLED

Prompt = str | Mapping[str, Any]
ProfileSource = Profile | str | os.PathLike[str]


def calibrate(
    pipe: Any,
    prompts: Sequence[Prompt],
    *,
    budget: float | None = None,
    psnr: float | None = None,
    seed: int = 0,
    **call: Any,
) -> Profile:
    """Fit a budget to this diffusers pipeline: the best quality at `budget`, or the lowest cost that gives `psnr` dB.

    `prompts` has 4 to 256 samples, each a string or a dict of call arguments. Other keywords go to every call.
    Sample i has the seed `seed + i`. At most 8 samples are fitted on, and the rest measure the result.
    It costs at most 6 stock runs a sample, or 12 for `psnr`, and leaves the pipeline as it was.
    """
    return _tool("calibrate")(pipe, prompts, budget, psnr, seed, call)


def compare(
    pipe: Any,
    prompts: Prompt | Sequence[Prompt],
    *,
    budget: float | Sequence[float] = (),
    profile: ProfileSource | Sequence[ProfileSource] = (),
    seed: int | Sequence[int] = 0,
    rounds: int = 2,
    predict: str = "all",
    backend: str = "auto",
    kv_bits: int | None = None,
    **call: Any,
) -> Any:
    """Time stock, the exact mode, and each budget and profile beside fewer steps, on every prompt with every seed.

    The result prints as a table, and its `save(path)` draws the worst samples. Other keywords go to every call.
    The fastest of `rounds` runs counts. The pipeline is left as it was, enabled or not.
    """
    options = {"predict": predict, "backend": backend, "kv_bits": kv_bits}
    return _tool("compare")(pipe, prompts, budget, profile, seed, rounds, options, call)


def _tool(name: str) -> Any:
    for entry in entry_points(group="cfgcache.tools", name=name):
        return entry.load()
    raise RuntimeError(NOT_INSTALLED)
