"""Keeps records of audits between calls, and on disk between processes. No fault of the disk ever reaches a call."""

import hashlib
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..files import replace_files
from .record import MAX_AUDITS, POSTPONEMENT, Record

PLACES = "disk", "memory"
# An audit measures one rule's predictions, so this rises when the rule or a record's fields change.
VERSION = 1
MAX_RECORDS = 256
MAX_BYTES = 2**17  # of one file
LOCK_SECONDS = 1


class Key(NamedTuple):
    """Two digests name a record, so that a call can learn that there is none without reading any weight."""

    setup: str
    weights: str

    @staticmethod
    def part(description: str | bytes) -> str:
        return hashlib.sha256(description.encode() if isinstance(description, str) else description).hexdigest()[:20]


def folder() -> Path:
    from platformdirs import user_cache_path  # `import cfgcache` needs only torch

    home = os.environ.get("CFGCACHE_HOME")
    return (Path(home).expanduser() if home else user_cache_path("cfgcache", appauthor=False)) / f"audits-{VERSION}"


class AuditStore:
    """Reads and updates records, from any thread. A record that cannot be written to the disk stays in memory."""

    def __init__(self) -> None:
        self._unsaved: dict[Key, Record] = {}  # least recently changed first
        self._lock = threading.Lock()

    def has_any(self, setup: str, on_disk: bool) -> bool:
        if any(key.setup == setup for key in list(self._unsaved)):
            return True
        with suppress(OSError, RuntimeError):  # RuntimeError if there is no home folder
            return on_disk and any(folder().glob(f"{setup}-*.json"))
        return False

    def get(self, key: Key, on_disk: bool) -> Record:
        return self._unsaved.get(key) or (_read(key) if on_disk else Record())

    def update(self, key: Key, change: Callable[[Record], Record], on_disk: bool) -> None:
        from filelock import FileLock

        with self._lock:
            if change(self.get(key, on_disk)) == Record().after_call():  # there is nothing worth a file
                return
            if on_disk:
                try:
                    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
                    with FileLock(folder() / "lock", timeout=LOCK_SECONDS):
                        _write(key, change(self.get(key, on_disk)))
                    self._unsaved.pop(key, None)
                    return
                except (OSError, RuntimeError) as error:
                    if not self._unsaved:
                        logging.getLogger("cfgcache").warning("cfgcache keeps its audits in memory only: %s", error)
            record = change(self.get(key, on_disk))
            self._unsaved.pop(key, None)
            self._unsaved = dict([*self._unsaved.items(), (key, record)][-MAX_RECORDS:])


def _path(key: Key) -> Path:
    return folder() / f"{key.setup}-{key.weights}.json"


def _read(key: Key) -> Record:
    """Returns the record on the disk. A file that is missing or damaged counts as empty."""
    import msgspec

    try:
        with _path(key).open("rb") as file:
            record = msgspec.json.decode(file.read(MAX_BYTES), type=Record)
        for audit in record.audits:
            audit.check()
    except (OSError, RuntimeError, ValueError, msgspec.DecodeError):
        return Record()
    counts = record.calls_since_audit + POSTPONEMENT, record.repeats
    is_sound = len(record.audits) <= MAX_AUDITS and all(0 <= count < 2**53 for count in counts)
    return record if is_sound else Record()


def _write(key: Key, record: Record) -> None:
    import msgspec

    is_new = not _path(key).exists()
    replace_files({_path(key): msgspec.json.encode(record)})
    if is_new:
        for oldest in sorted(folder().glob("*.json"), key=os.path.getmtime)[:-MAX_RECORDS]:
            oldest.unlink()
