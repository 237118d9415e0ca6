"""The FLOP ratio of real-size denoisers, counted on a CPU with no weights: `python -m benchmarks.flops`."""

from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from accelerate import init_empty_weights
from torch._subclasses import FakeTensorMode

import cfgcache
from cfgcache.attention import sdpa

from .measure import STEPS, flops_of_a_full_call
from .pipelines import Case
from .workloads import REAL


def weightless(workload: Callable[[], Case]) -> Case:
    """The prompt stays real, so that it can be planned; all that touches a weight has only a shape."""
    with init_empty_weights():
        case = workload()
    for weight in case.pipe.vae.to_empty(device="cpu").parameters():
        torch.nn.init.normal_(weight, std=0.1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        shapes = {name: torch.empty(weight.shape) for name, weight in case.denoiser.named_parameters()}
    case.denoiser.load_state_dict(shapes, strict=False, assign=True)
    return case


def main() -> None:
    print(f"{STEPS} steps\n\n| Workload | Stock TFLOP | FLOP ratio | Cache MB in fp32 |\n|---|---|---|---|")
    for name, workload in REAL.items():
        case = weightless(workload)
        call = partial(case, output_type="latent")
        stock = flops_of_a_full_call(call)
        # Plan as for half precision on a GPU, where runs of identical keys stay unfolded.
        with (
            mock.patch.object(sdpa, "takes_fp32_bias", return_value=False),
            cfgcache.enable(case.pipe, strict=True) as handle,
        ):
            ours = flops_of_a_full_call(call)
        print(
            f"| {name} | {stock / 1e12:,.0f} | {stock / ours:.2f}x | {handle.report().cache_bytes / 1e6:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
