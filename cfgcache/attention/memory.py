"""What GPU attention kernels assume of memory."""

import torch
from torch import Tensor


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded."""
    return device.type == "cuda" and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it, fit to be loaded 16 bytes at a time along its last dimension."""
    *outer, last = tensor.stride()
    step = 16 // tensor.element_size()
    if last == 1 and not any(offset % step for offset in (*outer, int(tensor.storage_offset()))):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
