"""Video with sound under a budget, a profile and a target, on the bouncing balls: `python -m benchmarks.sound`."""

import argparse
from collections.abc import Iterator
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch

import cfgcache
from cfgcache.budget.psnr import decibels
from cfgcache.integrations.tools.outputs import Outputs, read_outputs
from tests.fixtures import bounce
from tests.fixtures.trained import TUNING_SEED

from .measure import silence
from .tables import show

STEPS = 40
BUDGET = 0.5
TARGET = 35
FIRST_SEED = 5000  # no constant was set on these
STREAMS = {"video": "Video, PSNR", "sound": "Sound, SNR"}


def call(seed: int) -> dict[str, Any]:
    return bounce.inputs(torch.tensor([seed % len(bounce.BALLS)])) | {"output_type": "np"}


def draw(pipe: Any, clips: int, steps: int = STEPS, **options: Any) -> Iterator[tuple[Outputs, Any]]:
    with cfgcache.enable(pipe, **options) if options else nullcontext() as handle:
        for seed in range(FIRST_SEED, FIRST_SEED + clips):
            result = pipe(**call(seed), num_inference_steps=steps, generator=torch.Generator().manual_seed(seed))
            yield read_outputs(result, pipe, {}), handle and handle.report()


def rows(clips: int, runs: list[int]) -> Iterator[dict[str, Any]]:
    pipe = bounce.load()
    stock = [outputs for outputs, _ in draw(pipe, clips)]
    methods: dict[str, Any] = {"Half the steps": {"steps": STEPS // 2}, f"`budget={BUDGET}`": {"budget": BUDGET}}
    for count in runs:
        prompts = [call(seed) for seed in range(32)]
        goal = {"budget": BUDGET, "runs": count, "seed": TUNING_SEED}
        profile = cfgcache.calibrate(pipe, prompts, num_inference_steps=STEPS, **goal)
        methods[f"A profile from {count} runs"] = {"profile": profile}
    for method, options in (methods | {f"`psnr={TARGET}`": {"psnr": TARGET, "audits": "memory"}}).items():
        drawn, reports = zip(*draw(pipe, clips, **options), strict=True)
        # An audited call returns stock's clip, so it counts only in the cost.
        pairs = [pair for *pair, each in zip(drawn, stock, reports, strict=True) if not (each and each.measured_psnr)]
        worst = [150.0] * len(pairs)
        row = {"Method": method, "Cost": f"{fmean(each.spent for each in reports) if reports[0] else BUDGET:.2f}"}
        for name, title in STREAMS.items():
            found = [decibels(ours[name].error(expected[name])) for ours, expected in pairs]
            worst = list(map(min, worst, found))
            row[title] = f"{fmean(found):.1f}"
            if profile := options.get("profile"):
                row[title] += f", promised {dict(profile.entries[0].score.outputs)[name]:.1f}"
        row["Log-mel distance"] = f"{fmean(a['sound'].log_mel_distance(b['sound']) for a, b in pairs):.3f}"
        row[f"Both over {TARGET - 1} dB"] = f"{fmean(each >= TARGET - 1 for each in worst):.0%}"
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=48)
    parser.add_argument("--runs", type=int, nargs="*", default=[8, 40], help="of each profile")
    options = parser.parse_args()
    silence()
    show(rows(options.clips, options.runs))


if __name__ == "__main__":
    main()
