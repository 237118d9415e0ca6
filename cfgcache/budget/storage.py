"""A profile's file. The fields of `Entry` are its keys, so changing one needs a new version and a migration."""

import dataclasses
import hashlib
import json
import math
import re
import uuid
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from .entry import Entry

FORMAT, VERSION = "cfgcache profile", 1
MAX_BYTES = 4 * 2**20


def write(entries: tuple[Entry, ...], path: Path) -> None:
    content = [dataclasses.asdict(entry) for entry in entries]
    document = {"format": FORMAT, "version": VERSION, "checksum": checksum(content), "entries": content}
    text = json.dumps(document, indent=1, allow_nan=False)
    text = re.sub(r"\[\n[-+\d.e,\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)  # on one line
    if len(text) >= MAX_BYTES:
        raise ValueError(f"the profile is over the limit of {MAX_BYTES:,} bytes; save fewer entries in one file")
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # not the draft's name
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> tuple[Entry, ...]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
    try:
        document = json.loads(data, parse_float=_finite, parse_constant=_finite)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'it is JSON, but its "format" is not "{FORMAT}"')
        if (version := _build(int, document.get("version"), "its version")) != VERSION:
            advice = "; it is from a newer cfgcache, so upgrade" * (version > VERSION)
            raise ValueError(f"its format version is {version}, and this cfgcache reads {VERSION}{advice}")
        if document.get("checksum") != checksum(document.get("entries")):
            raise ValueError("it was edited or damaged, so its checksum and its PSNR no longer hold; calibrate again")
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is truncated, or is not JSON ({error})") from None
    return _build(tuple[Entry, ...], document.get("entries"), "entries")


def checksum(content: Any) -> str:
    """Of the values alone, so that a formatter may change spaces, the order of keys, or 1.0 into 1."""
    values = json.loads(json.dumps(content), parse_int=_finite, parse_float=_finite)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it holds {text[:20]}, which is not a finite number")
    return number + 0.0  # and not -0.0


def _build(kind: Any, value: Any, where: str) -> Any:
    """JSON as the annotated type."""
    origin = get_origin(kind)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        return kind(*(_build(part, value.get(key), f"{where}.{key}") for key, part in get_type_hints(kind).items()))
    if origin is tuple and isinstance(value, list):
        return tuple(_build(get_args(kind)[0], item, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _build(get_args(kind)[1], item, f"{where}.{key}") for key, item in value.items()}
    if kind is Any or type(value) is kind:
        return value
    if type(value) in (int, float):  # a formatter may write 1 as 1.0, or the reverse
        if kind in (int, int | float) and value % 1 == 0:
            return int(value)
        if kind in (float, int | float):
            return float(value)
    raise ValueError(f"{where} is missing or of the wrong type")
