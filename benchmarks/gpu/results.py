"""What each part found, in one JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..tables import show


@dataclass
class Record:
    machine: dict[str, str] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by measurement, contender and round
    logs: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


class Results:
    """A part that is run again replaces its own record, and leaves the others."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write(self._read())  # fails now, if it is going to

    def load(self, part: str) -> Record:
        return Record(**self._read()[part])

    def save(self, part: str, record: Record) -> None:
        self._write(self._read() | {part: asdict(record)})

    def show(self, parts: list[str]) -> None:
        records = {part: self.load(part) for part in parts}
        machines = (", ".join(map(" ".join, record.machine.items())) for record in records.values())
        print("", *dict.fromkeys(filter(None, machines)), sep="\n")
        show(row for record in records.values() for row in record.rows)
        print()
        for part, record in records.items():
            for label, reason in record.skipped.items():
                print(f"Skipped in {part}: {label}: {reason}")
            for label, error in record.errors.items():
                print(f"FAILED in {part}: {label}: {error.splitlines()[0]}")
        print(f"Every round's time, the logs and the tracebacks are in {self.path}")

    def _read(self) -> dict[str, Any]:
        records = json.loads(self.path.read_text()) if self.path.exists() else {}
        if not isinstance(records, dict):
            raise ValueError(f"{self.path.name} was not written by this command")
        return records

    def _write(self, records: dict[str, Any]) -> None:
        draft = self.path.with_suffix(".tmp")  # so that a part that is killed leaves a whole file
        draft.write_text(json.dumps(records, indent=1, default=str))
        draft.replace(self.path)
