"""A profile's file. The fields of `Entry` are its keys, so changing one needs a new version and a migration."""

import dataclasses
import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

from ..files import replace_files
from .entry import Entry

FORMAT = "cfgcache profile"
VERSION = 4
MAX_BYTES = 4 * 2**20


@dataclasses.dataclass
class _Header:
    version: int


def write(entries: tuple[Entry, ...], path: Path) -> None:
    content = [dataclasses.asdict(entry) for entry in entries]
    document = {"format": FORMAT, "version": VERSION, "checksum": checksum(content), "entries": content}
    text = json.dumps(document, indent=1, allow_nan=False)
    text = re.sub(r"\[\n[-+\d.e,\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)  # on one line
    if len(text) >= MAX_BYTES:
        raise ValueError(f"the profile is over the limit of {MAX_BYTES:,} bytes; save fewer entries in one file")
    replace_files({path: f"{text}\n".encode()})


def read(path: Path) -> tuple[Entry, ...]:
    import msgspec  # `import cfgcache` needs only torch

    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
    try:
        document = json.loads(data, parse_float=_whole_as_int, parse_constant=_finite)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'it is JSON, but its "format" is not "{FORMAT}"')
        if not 1 <= (version := msgspec.convert(document, _Header).version) <= VERSION:
            advice = "; it is from a newer cfgcache, so upgrade" if version > VERSION else ""
            raise ValueError(f"its format version is {version}, and this cfgcache reads 1 to {VERSION}{advice}")
        if document.get("checksum") != checksum(document.get("entries")):
            raise ValueError("it was edited or damaged, so its checksum and its PSNR no longer hold; calibrate again")
        entries = msgspec.convert(document.get("entries"), tuple[Entry, ...])
        if version == 1:
            return tuple(dataclasses.replace(x, predictor="line" if x.weights else "curve") for x in entries)
        return entries
    except msgspec.ValidationError as error:
        raise ValueError(f"a field is missing or of the wrong type ({error})") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is truncated, or is not JSON ({error})") from None


def checksum(content: Any) -> str:
    """Returns a digest of the values alone, so that a formatter may change spaces, key order, or 1.0 into 1."""
    values = json.loads(json.dumps(content), parse_int=_finite, parse_float=_finite)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _whole_as_int(text: str) -> float:
    """Returns a whole number as an int, since a formatter may write 1 as 1.0."""
    return int(number) if (number := _finite(text)).is_integer() and abs(number) < 2**53 else number


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it holds {text[:20]}, which is not a finite number")
    return number + 0.0  # and not -0.0
