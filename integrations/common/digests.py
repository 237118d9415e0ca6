"""Digests of inputs, and checksums of weights."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128_digest

from .fallback import Unsupported

LITERAL = type(None), bool, int, float, str, bytes, slice, range, Enum, PurePath, np.generic, torch.dtype, torch.device
ROW = 2**12  # words that share one sum
ROWS = 2**9  # that are widened at once: 16 MB
THREADED_BYTES = 2**28


def digest(*values: Any) -> bytes:
    """Returns a SHA-256 of every bit, so that one user of a shared cache cannot make an input pass for another's."""
    hasher = hashlib.sha256()
    pending = list(values)
    for value in pending:
        if isinstance(value, Tensor) and not value.is_meta:
            hasher.update(repr((value.shape, value.dtype, value.device)).encode())
            hasher.update(_bytes(value).cpu().numpy().data)
        elif isinstance(value, (Mapping, list, tuple)):
            hasher.update(f"{isinstance(value, Mapping)} {len(value)},".encode())
            pending += value.items() if isinstance(value, Mapping) else value
        elif isinstance(value, LITERAL):
            hasher.update(f"{value!r},".encode())
        else:
            raise Unsupported(f"it is given a {type(value).__name__}")
    return hasher.digest()


def checksum(weights: Sequence[Tensor]) -> bytes:
    """Returns a checksum of every bit of the weights and its place. Each weight is read on its own device."""
    on_host = [weight for weight in weights if weight.is_cpu]
    if sum(weight.nbytes for weight in on_host) < THREADED_BYTES:
        hashes = list(map(_hash, on_host))
    else:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            hashes = list(pool.map(_hash, on_host))
    return digest(b"".join(hashes), gathered([sums for x in weights if not x.is_cpu for sums in keyed_sums(x)]))


def keyed_sums(weight: Tensor) -> list[Tensor]:
    """Returns, for each row, the sum of its 32-bit words times random 64-bit keys.

    Two rows that differ have the same sum with a chance of 2**-32.
    """
    flat = _bytes(weight)
    words = flat if len(flat) % 4 else (flat.clone() if flat.storage_offset() % 4 else flat).view(torch.int32)
    keys = _keys(words.device)
    rest = len(words) % ROW
    sums = [(rows * keys).sum(1) for rows in words[rest:].view(-1, ROW).split(ROWS) if len(rows)]
    return [*sums, (words[:rest] * keys[:rest]).sum(0, keepdim=True)] if rest else sums


def gathered(vectors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the vectors joined and on the host, after one wait for each device and dtype."""
    groups = defaultdict(list)
    for vector in vectors:
        groups[vector.device, vector.dtype].append(vector)
    return [torch.cat(parts).cpu() for parts in groups.values()]


def _hash(weight: Tensor) -> bytes:
    return xxh3_128_digest(_bytes(weight).numpy().data)


@functools.cache
def _keys(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, ROW)).to(device)


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
