"""Saves and loads a snapshot as a file for a bug report, without names. docs/doctor.md describes the format."""

import json
from pathlib import Path

import msgspec

from surefit.doctor.privacy import without_names
from surefit.doctor.snapshot import Snapshot

SCHEMA = 1
LARGEST_BYTES = 8 << 20
_MOST_DIGITS = len(str(1 << 64))


def save(snapshot: Snapshot, path: Path) -> None:
    fields = without_names(msgspec.to_builtins(snapshot))
    path.write_text(json.dumps({"schema": SCHEMA, "snapshot": fields}, indent=1) + "\n", encoding="ascii")


def load(path: Path) -> Snapshot:
    """Reads a saved snapshot. Raises ValueError, with the cause and the fix, if `path` holds none."""
    fix = "make one with `surefit doctor --save FILE`"
    with path.open("rb") as file:
        content = file.read(LARGEST_BYTES + 1)
    if len(content) > LARGEST_BYTES:
        raise ValueError(f"{path} is larger than any snapshot ({LARGEST_BYTES >> 20} MiB); {fix}")
    try:
        document = json.loads(content, parse_int=_integer)
        schema = msgspec.convert(document, _Header).schema
        if schema == SCHEMA:
            return msgspec.convert(document, _Document).snapshot
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(f"{path} is not a whole snapshot ({error}); {fix}") from None
    raise ValueError(f"{path} has format {schema}, and this Surefit reads format {SCHEMA}; upgrade Surefit")


def _integer(digits: str) -> int:
    """Parses an integer of at most 64 bits, as the driver and the kernel count. Far larger ones overflow arithmetic."""
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f"it holds a number of {len(digits)} digits")
    return int(digits)


class _Header(msgspec.Struct):
    schema: int


class _Document(_Header):
    snapshot: Snapshot
