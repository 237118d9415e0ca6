"""The ways in which a fast path gives up."""

import torch


class Unsupported(Exception):
    """Something that cfgcache does not understand. The text is the reason given to the user."""


def is_out_of_memory(error: Exception) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(sign in str(error) for sign in signs)


def is_shape_error(error: Exception) -> bool:
    line = str(error).partition("\n")[0].lower()
    named = isinstance(error, RuntimeError) and ("size" in line or "shape" in line)
    return (named and not is_out_of_memory(error)) or isinstance(error, IndexError)
