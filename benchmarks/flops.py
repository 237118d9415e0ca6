"""The FLOP ratio of real-size denoisers, counted on a CPU with no weights: `python -m benchmarks.flops [NAME ...]`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from accelerate import init_empty_weights
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import cfgcache
from cfgcache.attention import sdpa
from cfgcache.integrations.common import quantised
from cfgcache.integrations.diffusers.plans import joint
from tests.fixtures.counting import probe
from tests.fixtures.pipelines import Case

from .building import matching
from .measure import STEPS, flops_of_a_full_call
from .speed import REAL
from .tables import header, row

TINY_PARTS = ("vae", "audio_vae", "text_encoder")  # these get values
FAKE = FakeTensorMode(allow_non_fake_inputs=True)


def fill(model: torch.nn.Module, fake: bool) -> None:
    """Gives an empty model random weights, or fake ones."""
    weights = {key: weight.shape for key, weight in model.named_parameters()}
    with FAKE if fake else ExitStack():
        model.load_state_dict({key: 0.1 * torch.randn(shape) for key, shape in weights.items()}, False, True)


def weightless(workload: Callable[[], Case]) -> Case:
    """Prompts and latents stay real, so that they can be planned and compared; inside a model only shapes flow."""
    with init_empty_weights():
        case = workload()
    for name, part in case.pipe.components.items():
        if isinstance(part, torch.nn.Module):
            fill(part, fake=name not in TINY_PARTS)
            part.register_forward_hook(probe(lambda _, args, output: tree_map_only(FakeTensor, _with_values, output)))
    return case


def _with_values(fake: torch.Tensor) -> torch.Tensor:
    return torch.randn(fake.shape) if fake.is_floating_point() else torch.ones(fake.shape, dtype=fake.dtype)


class RealMasks(TorchFunctionMode):
    """Lets real masks meet fake tensors, and keeps [tokens, tokens] masks from being built."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def is_mask(value: Any) -> bool:
            return type(value) is torch.Tensor and value.dtype == torch.bool and not value.is_meta

        if function is torch.Tensor.__getitem__ and isinstance(args[0], FakeTensor) and is_mask(args[1]):
            args = args[0], args[1].nonzero(as_tuple=True)
        elif function is torch.Tensor.repeat and is_mask(args[0]) and args[0].ndim == 4:
            args = FAKE.from_tensor(args[0]), *args[1:]
        elif function is torch.nn.functional.scaled_dot_product_attention and "attn_mask" in (kwargs or ()):
            kwargs = kwargs | {"attn_mask": None}  # masked attention counts in full
        return function(*args, **kwargs or {})


def main() -> None:
    print(f"{STEPS} steps\n")
    header("Workload", "Family", "Stock TFLOP", "FLOP ratio", "Its share", "`report.work`", "Cache MB in fp32")
    for name in matching(REAL, sys.argv[1:]):
        case = weightless(REAL[name])
        call = partial(case, output_type="latent")
        reports = []
        with RealMasks():
            stock = flops_of_a_full_call(call)
            # Plan as for half precision on a GPU, where cross-attention leaves runs of identical keys unfolded.
            with (
                mock.patch.object(sdpa, "takes_fp32_bias", return_value=False),
                mock.patch.object(joint, "hides_a_token", return_value=torch.tensor(False)),  # it reads values
                mock.patch.dict(quantised.WEIGHTS, {("torch", "FakeTensor"): lambda _: True}),  # they are plain
                cfgcache.enable(case.pipe, strict=True, on_report=reports.append),
            ):
                ours = flops_of_a_full_call(call)
        two, three = (report.work for report in reports)  # extended to the whole call, as the counts are
        report = reports[-1]
        work = (2 * two + (STEPS - 2) * (3 * three - 2 * two)) / STEPS
        counts = f"{stock / 1e12:,.0f}", f"{stock / ours:.2f}x"
        row(name, *report.families, *counts, f"{ours / stock:.0%}", f"{work:.0%}", f"{report.cache_bytes / 1e6:,.0f}")


if __name__ == "__main__":
    main()
