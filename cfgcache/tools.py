"""`sample`, `calibrate` and `compare`. Their code is in integrations, which entry points lead to."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

from torch import Tensor

from .budget import Profile
from .plugin import NOT_INSTALLED
from .report import Report

Prompt = str | Mapping[str, Any]
ProfileSource = Profile | str | os.PathLike[str]


def sample(
    sampler: Callable[..., Any],
    model: Callable[..., Tensor],
    x: Tensor,
    sigmas: Tensor | Sequence[float],
    *,
    budget: float | None = None,
    psnr: float | None = None,
    prediction: str = "denoised",
    conditioned: bool = True,
    name: str | None = None,
    audits: str = "disk",
    strict: bool = False,
    on_report: Callable[[Report], object] | None = None,
    **keywords: Any,
) -> Any:
    """Return `sampler(model, x, sigmas, **keywords)`, with only some of its calls of `model(x, sigma, ...)` computed.

    The model returns the clean estimate for `x = clean + sigma * noise`, as in k-diffusion. With `prediction="flow"`
    it returns the velocity `noise - clean` for `x = (1 - sigma) * clean + sigma * noise`.
    Give `conditioned=False` for a model that has no prompt, class or image to follow, which is predicted differently.
    `budget`, `psnr`, `audits`, `strict` and `on_report` are those of `enable`. The PSNR is of the returned latents.
    A module's audits are kept under its weights. Any other model's outlast it only under a `name`, which must change
    whenever its weights do.
    The sampler is first run on small fake latents and a fake model, once for each schedule, to learn how it steps.
    """
    options = {"budget": budget, "psnr": psnr, "audits": audits, "strict": strict, "on_report": on_report}
    return _tool("sample")(sampler, model, x, sigmas, keywords, prediction, conditioned, name, options)


def calibrate(
    pipe: Any,
    prompts: Sequence[Prompt],
    *,
    budget: float | None = None,
    psnr: float | None = None,
    runs: int | None = None,
    seed: int = 0,
    **call: Any,
) -> Profile:
    """Fit a budget to this diffusers pipeline: the best quality at `budget`, or the lowest cost that reaches `psnr`.

    `prompts` has 4 to 256 samples, each a string or a dict of call arguments. Other keywords go to every call.
    Sample i has the seed `seed + i`. It costs at most `runs` stock runs an entry, 8 by default or 24 for `psnr`, and
    uses as many of the samples as those pay for. It leaves the pipeline as it was.
    """
    return _tool("calibrate")(pipe, prompts, budget, psnr, runs, seed, call)


def compare(
    pipe: Any,
    prompts: Prompt | Sequence[Prompt],
    *,
    psnr: float | Sequence[float | None] | None = None,
    budget: float | Sequence[float | None] | None = None,
    profile: ProfileSource | Sequence[ProfileSource | None] | None = None,
    seed: int | Sequence[int] = 0,
    rounds: int = 2,
    perceptual: bool | str = False,
    predict: str = "all",
    backend: str = "auto",
    kv_bits: int | None = None,
    audits: str = "disk",
    **call: Any,
) -> Any:
    """Time stock, the exact mode, and each psnr, budget and profile beside fewer steps, on every prompt and seed.

    The result prints as a table, and its `save(path)` draws the worst samples. Other keywords go to every call.
    The fastest of `rounds` runs counts. The pipeline is left as it was, enabled or not.
    Each `psnr` is first audited on other seeds, and those audits serve `enable` too.
    `perceptual` adds a perceptual distance, for which it downloads DINOv2-small, or loads the DINOv2 that it names.
    """
    options = {"predict": predict, "backend": backend, "kv_bits": kv_bits, "audits": audits}
    return _tool("compare")(pipe, prompts, psnr, budget, profile, seed, rounds, perceptual, options, call)


@functools.cache  # it reads the metadata of every installed package
def _tool(name: str) -> Any:
    for entry in entry_points(group="cfgcache.tools", name=name):
        return entry.load()
    raise RuntimeError(NOT_INSTALLED)
