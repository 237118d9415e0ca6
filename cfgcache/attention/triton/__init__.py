"""The Triton backend, as a `torch.library` operator. Triton itself is imported on first use."""

import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor

from ..layout import FixedLayout, Layout
from ..memory import is_capturing
from ..quantised import Quantised, Rows, raw
from ..source import KVSource

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MISSING = "Triton is not installed"

_captured: list[Tensor | None] = []  # a CUDA graph reads these few ints at every replay, so they are never freed


def is_installed() -> bool:
    return sys.modules.get("triton") is not None or importlib.util.find_spec("triton") is not None


def is_interpreted() -> bool:
    from .kernel import INTERPRETED

    return bool(INTERPRETED)


def why_unsupported(q: Tensor, source: KVSource, key_bias: Tensor | None) -> str | None:
    """Returns why the kernel cannot take these inputs here, or None."""
    tensors = [q, *(source.fresh or ()), *(source.prefix() or ())]
    if others := [tensor.dtype for tensor in tensors if tensor.dtype not in DTYPES]:
        return f"it needs float16, bfloat16 or float32, got {others[0]}"
    if (head_dim := max([tensor.shape[2] for tensor in tensors])) > 256:
        return f"it needs a head dim of at most 256, got {head_dim}"
    if torch.is_grad_enabled() and any(raw(x).requires_grad for x in (*tensors, key_bias) if x is not None):
        return "it has no backward pass; call it under torch.no_grad()"
    return None if torch.compiler.is_compiling() else absence(q.device)


def absence(device: torch.device) -> str | None:
    """Returns why the kernel cannot run on this device, or None."""
    if not is_installed():
        return MISSING
    if is_interpreted():
        is_broken = _version("triton") < (3, 7) and _version("numpy") >= (2, 4)
        return "Triton 3.6's interpreter needs numpy below 2.4" if is_broken else None
    if device.type != "cuda":
        return f"on {device.type} it needs TRITON_INTERPRET=1, set before Triton is imported"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or newer"
    return None


def _version(name: str) -> tuple[int, ...]:
    return tuple(map(int, sys.modules[name].__version__.split(".")[:2]))


def attend(
    q: Tensor, source: KVSource, layout: Layout | FixedLayout, scale: float | None, key_bias: Tensor | None
) -> Tensor:
    prefix = source.prefix()
    spans = layout.spans
    table = layout.table
    if is_capturing(q.device):
        _captured.extend((spans, table))
    return _operator(
        _readable(q),
        *(map(_readable, source.fresh) if source.fresh else (None, None)),
        *(map(_readable, prefix) if prefix else (None, None)),
        None if key_bias is None else key_bias.float().contiguous(),
        spans,
        table,
        source.sample().shape[2],
        layout.max_q,
        layout.max_k,
        layout.page_size,
        prefix[0].bits if prefix and isinstance(prefix[0], Quantised) else 0,
        layout.causal,
        min(layout.window or 0, 2**30),  # so that 32-bit places cannot overflow
        q.shape[2] ** -0.5 if scale is None else float(scale),
    )


def _readable(rows: Rows) -> Tensor:
    tensor = raw(rows)
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


_SCHEMA = (  # the fields of `launch.Problem`
    "(Tensor q, Tensor? k, Tensor? v, Tensor? k_cache, Tensor? v_cache, Tensor? bias, Tensor spans, Tensor? table, "
    "SymInt v_dim, SymInt max_q, SymInt max_k, SymInt page_size, SymInt bits, bool causal, SymInt window, float scale)"
)


@torch.library.custom_op("cfgcache::varlen_attention", mutates_args=(), schema=f"{_SCHEMA} -> Tensor")
def _operator(q: Tensor, *rest: Any) -> Tensor:
    if reason := absence(q.device):  # compiled code cannot check this beforehand
        raise ValueError(f"backend 'triton' cannot serve this call: {reason}")
    from . import launch

    out = _output(q, *rest)
    if len(q):
        launch.run(launch.Problem(q, *rest), out)
    return out


def _output(q: Tensor, *rest: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], rest[7])


_operator.register_fake(_output)
