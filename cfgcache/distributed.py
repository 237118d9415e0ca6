"""Assigns CFG branches to the ranks of a process group, and shares their results."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

SAMPLES = 2**20  # a fingerprint reads at most about this many values


def check_group(group: Any) -> None:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"group must be a torch.distributed process group that this rank is in, got {group!r}")


def assign(costs: Sequence[float], loads: Sequence[float]) -> tuple[list[int], list[float]]:
    """Returns a rank for each cost, and the ranks' loads after that.

    Going in order wins a tie, since it moves no cache.
    """

    def greedily(order: Sequence[int]) -> tuple[list[int], list[float]]:
        owners = [0] * len(costs)
        after = list(loads)
        for index in order:
            owners[index] = after.index(min(after))
            after[owners[index]] += costs[index]
        return owners, after

    indexes = range(len(costs))
    candidates = greedily(indexes), greedily(sorted(indexes, key=lambda index: -costs[index]))
    return min(candidates, key=lambda candidate: max(candidate[1]))


class Fingerprint(NamedTuple):
    """Sums up a tensor in a few projections. Two GPUs may round one text encoder differently, so no hash would do."""

    form: str
    projections: list[float]
    tolerance: float

    @classmethod
    def of(cls, tensor: Tensor) -> "Fingerprint":
        values = tensor.detach().flatten()[:: (tensor.numel() // SAMPLES) | 1]
        values = (torch.view_as_real(values).flatten() if values.is_complex() else values).float().nan_to_num(0, 0, 0)
        size = values.abs().mean().clamp(min=1e-30)
        values = (values / size).tanh() * size  # text encoders have outliers that would hide all the other values
        # Signs from integer arithmetic, which is the same on every device.
        places = torch.arange(1, len(values) + 1, device=values.device)
        bits = places * places % 65521 * 40503 + places * 9973
        signed = [(values * (1 - 2 * (bits >> shift & 1))).sum() for shift in (5, 8, 11, 14)]
        *projections, norm = torch.stack([*signed, values.norm()]).tolist()
        share = max(4 * torch.finfo(tensor.dtype).eps, 1e-3) if tensor.is_floating_point() else 1e-6
        return cls(f"{tensor.dtype} {list(tensor.shape)}", projections, share * norm)

    def is_near(self, other: "Fingerprint") -> bool:
        pairs = zip(self.projections, other.projections, strict=True)
        tolerance = max(self.tolerance, other.tolerance)
        return self.form == other.form and all(math.isclose(a, b, abs_tol=tolerance) for a, b in pairs)


class _Message(NamedTuple):
    failure: str | None
    marks: Mapping[str, Sequence[Any]]
    note: Any
    forms: list[tuple[torch.Size, torch.dtype]]


class Group:
    """Connects the ranks for one call, as a context. `settings` are marks for its first exchange.

    Every exchange opens with the same collective, whatever a rank has to say. So ranks that have gone separate ways,
    or one that has failed, meet in it and raise, and the group is still fit for the next call.
    """

    def __init__(self, group: Any, settings: Mapping[str, Sequence[Any]]) -> None:
        self._group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self.bytes_sent = 0
        self._known: BaseException | None = None  # the last error that every rank has heard of
        self._lost = False
        self._settings = settings
        self._device = torch.device("cpu")

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if error is None:
            self.share({"the number of steps": ["no more"]}, None, [], self._device)
        else:
            self.announce(error)

    def share(
        self, marks: Mapping[str, Sequence[Any]], note: Any, tensors: Sequence[Tensor], device: torch.device
    ) -> list[tuple[Any, list[Tensor]]]:
        """Exchanges a note and tensors with every rank, and returns each rank's.

        Raises `ValueError` unless all have the same `marks`, which are plain values and fingerprints.
        """
        marks = {**self._settings, **marks}
        self._settings = {}
        self._device = device
        messages = self._gather(_Message(None, marks, note, [(tensor.shape, tensor.dtype) for tensor in tensors]))
        self._check(messages)
        try:
            shared = [
                [tensor.to(device).contiguous() for tensor in tensors]
                if rank == self.rank
                else [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in message.forms]
                for rank, message in enumerate(messages)
            ]
            sends: list[Any] = [
                dist.broadcast(tensor, group=self._group, group_src=rank, async_op=True)
                for rank, own in enumerate(shared)
                for tensor in own
            ]
            for send in sends:
                send.wait()
        except RuntimeError as error:
            raise self._lose(error) from error
        self.bytes_sent += sum(tensor.nbytes for tensor in tensors)
        return [(message.note, own) for message, own in zip(messages, shared, strict=True)]

    def agree(self, value: Any, device: torch.device) -> Any:
        """Returns the first rank's value."""
        return self.share({}, value, [], device)[0][0]

    def announce(self, error: BaseException) -> None:
        """Tells the others that this rank has failed. It waits for their next exchange."""
        if error is not self._known and not self._lost:
            self._known = error
            try:
                self._gather(_Message(f"{type(error).__name__}: {error}", {}, None, []))
            except RuntimeError:
                return  # this rank's own error says more

    def _gather(self, message: _Message) -> list[_Message]:
        if self._lost:
            raise RuntimeError(f"rank {self.rank} has lost contact with its group")
        messages: list[Any] = [None] * self.size
        try:
            # NCCL sends objects from the thread's current device, which in a new thread is the first.
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
                dist.all_gather_object(messages, message, self._group)
        except RuntimeError as error:
            raise self._lose(error) from error
        return messages

    def _lose(self, error: RuntimeError) -> RuntimeError:
        self._lost = True
        return RuntimeError(f"rank {self.rank} lost contact with its group, where a rank may have died: {error}")

    def _check(self, messages: list[_Message]) -> None:
        for rank, message in enumerate(messages):
            if message.failure is not None:
                self._known = RuntimeError(f"rank {rank} failed with {message.failure}")
                raise self._known
        first = messages[0].marks
        for rank, (_, marks, *_) in enumerate(messages):
            if names := [name for name in {**first, **marks} if not _agree(first.get(name), marks.get(name))]:
                self._known = ValueError(
                    f"rank {rank} differs from rank 0 in {', '.join(names)}. Every rank must make the same call, with "
                    "the same prompt and an equally seeded generator"
                )
                raise self._known


def _agree(a: Sequence[Any] | None, b: Sequence[Any] | None) -> bool:
    if a is None or b is None or len(a) != len(b):
        return False
    return all(
        x.is_near(y) if isinstance(x, Fingerprint) and isinstance(y, Fingerprint) else x == y
        for x, y in zip(a, b, strict=True)
    )
