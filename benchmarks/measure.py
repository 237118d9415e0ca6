"""Time, FLOPs and memory of a call."""

import math
import statistics
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

STEPS = 20


def seconds(call: Callable[[], Any]) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def interleaved(stock: Callable[[], Any], ours: Callable[[], Any], rounds: int) -> tuple[float, float, list[float]]:
    """The median seconds of each, and every round's ratio. They take turns to go first."""
    pairs = []
    for index in range(rounds):
        taken = {call: seconds(call) for call in ((ours, stock) if index % 2 else (stock, ours))}
        pairs.append((taken[stock], taken[ours]))
    return statistics.median(a for a, _ in pairs), statistics.median(b for _, b in pairs), [a / b for a, b in pairs]


def count_flops(call: Callable[[], Any]) -> int:
    """Matrix products, convolutions and attention. Masked and causal attention count in full."""
    import torch.nn.attention.varlen  # registers its operator

    def dense(q: Any, k: Any, *_: Any, **__: Any) -> int:
        return 4 * math.prod(q) * k[-2]

    def varlen(q: Any, k: Any, v: Any, q_offsets: Any, k_offsets: Any, *_: Any, **__: Any) -> int:
        return 4 * q.shape[1] * q.shape[2] * int((q_offsets.diff().long() * k_offsets.diff()).sum())

    varlen._get_raw = True  # type: ignore[attr-defined]
    kernels = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    formulas: dict[Any, Any] = {getattr(torch.ops.aten, f"_scaled_dot_product_{name}"): dense for name in kernels}
    formulas[torch.ops.torch_attn._varlen_attn] = varlen
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        call()
    return counter.get_total_flops()


def flops_of_a_full_call(call: Callable[..., Any]) -> int:
    """Every step after the first does the same work, so two short calls give the count for `STEPS` steps."""
    two, three = (count_flops(partial(call, num_inference_steps=steps)) for steps in (2, 3))
    return two + (STEPS - 2) * (three - two)


class LiveBytes(TorchDispatchMode):
    """The bytes of the tensors made inside the block that are still alive, on any device, and their peak."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._known: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        given = {id(leaf.untyped_storage()) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self._known:
                self._known.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key: int, nbytes: int) -> None:
        self._known.remove(key)
        self.now -= nbytes


def peak_bytes(call: Callable[[], Any], vae: Any) -> tuple[int, int]:
    """The peak of live tensor bytes before the autoencoder decodes, and from then on. Weights are left out."""
    peaks = []
    with LiveBytes() as live:

        def decoding(*_: Any) -> None:
            if not peaks:
                peaks.append(live.peak)
                live.peak = live.now

        with vae.decoder.register_forward_pre_hook(decoding):
            call()
    return (peaks[0], live.peak) if peaks else (live.peak, 0)


def gpu_peak_bytes(call: Callable[[], Any]) -> int:
    """The most that the call adds to what torch has allocated on the GPU."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
