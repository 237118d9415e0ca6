"""Sorts samples into the groups that one entry can serve."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from cfgcache.budget.profile import MAX_ENTRIES

from ...common.trees import leaves
from ..working_copy import Sample
from .limits import MIN_SAMPLES
from .observers import Trajectory

TEXT = re.compile(r"(negative_)?(pooled_)?prompt\w*|\w*embeds\w*")  # arguments that leave the loop as it is


class Group(NamedTuple):
    samples: list[Sample]
    first_steps: list[Trajectory]  # of those that may differ


def grouped(samples: list[Sample], first_step: Callable[[Sample], Trajectory]) -> list[Group]:
    groups: list[Group] = []
    by_outline: dict[str, Group] = {}
    for sample in samples:
        if (outline := _outline(sample)) not in by_outline:
            loop = first_step(sample)
            if not (alike := [each for each in groups if not each.first_steps[0].setting.difference(loop.setting)]):
                groups += (alike := [Group([], [])])
            by_outline[outline] = alike[0]
            alike[0].first_steps.append(loop)
        by_outline[outline].samples.append(sample)
    for group in groups:
        if len(group.samples) < MIN_SAMPLES:
            other = next(each for each in groups if each is not group)
            raise ValueError(
                f"each size, step count and scale needs {MIN_SAMPLES} samples, and that of "
                f"prompts[{samples.index(group.samples[0])}] has {len(group.samples)}: "
                f"{other.first_steps[0].setting.difference(group.first_steps[0].setting)}"
            )
    if len(groups) > MAX_ENTRIES:
        raise ValueError(f"the prompts have {len(groups)} sizes, step counts and scales; a profile holds {MAX_ENTRIES}")
    return groups


def _outline(sample: Sample) -> str:
    """Returns a text that is equal for calls that differ only in what their text and images show."""

    def form(leaf: Any) -> Any:
        if hasattr(leaf, "shape"):  # a scale or a schedule counts by its values
            return leaf.shape if leaf.ndim > 1 else leaf.tolist()
        return getattr(leaf, "size", leaf)

    given = sorted(sample.arguments.items())
    return repr([(name, x is None if TEXT.fullmatch(name) else list(map(form, leaves(x)))) for name, x in given])
