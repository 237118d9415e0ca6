"""Results that take minutes, kept in build/ so that a long benchmark resumes. Delete the folder to measure again."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tests.fixtures.trained import Subject

FOLDER = Path("build/benchmarks")


def kept(compute: Callable[[], Any], *key: Any) -> Any:
    path = FOLDER / f"{' '.join(map(str, key))}.pt"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)
    return torch.load(path)


def stock_images(subject: Subject, count: int, steps: int, scheduler: str | None = None) -> torch.Tensor:
    pipe = scheduler and subject.using(scheduler)
    return kept(lambda: subject.draw(count, steps, pipe=pipe), subject.name, count, steps, scheduler or "stock")
