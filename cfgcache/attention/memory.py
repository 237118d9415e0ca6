"""What GPUs and their attention kernels assume of memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_capturing(device: torch.device) -> bool:
    """Returns whether a CUDA graph is being recorded."""
    return device.type == "cuda" and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def upload(values: Tensor | Sequence[Any], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Copies a host tensor to the device, or makes one of `dtype` there from ints."""
    host = values if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype, device="cpu")
    # A blocking copy waits for all queued work. CUDA reads the source at once; MPS may read it after it is freed.
    return host.to(device, non_blocking=device.type == "cuda")


def aligned(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy if it cannot be loaded 16 bytes at a time along its last dimension."""
    *outer, last = tensor.stride()
    step = 16 // tensor.element_size()
    if last == 1 and not any(offset % step for offset in (*outer, int(tensor.storage_offset()))):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
