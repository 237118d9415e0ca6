"""Markdown tables, printed as their rows come."""

from collections.abc import Iterable, Mapping
from typing import Any


def row(*cells: Any) -> None:
    print("|", " | ".join(str(cell).replace("|", r"\|") for cell in cells), "|", flush=True)


def header(*cells: Any) -> None:
    row(*cells)
    print("|" + "---|" * len(cells))


def show(rows: Iterable[Mapping[str, Any]]) -> None:
    """The keys name the columns. A row with other keys starts a new table."""
    columns: list[str] = []
    for cells in rows:
        if list(cells) != columns:
            columns = list(cells)
            print()
            header(*columns)
        row(*cells.values())
