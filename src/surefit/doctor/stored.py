"""Saves and loads a snapshot as a file for a bug report. docs/doctor.md describes the format."""

import json
from dataclasses import replace
from pathlib import Path

import msgspec

from surefit.doctor.snapshot import Snapshot
from surefit.protocol.privacy import write_shareable

SCHEMA = 1
LARGEST_BYTES = 8 << 20
_MOST_DIGITS = len(str(1 << 64))


def save(snapshot: Snapshot, path: Path) -> None:
    software = replace(snapshot.software, consulted=())  # only the cache needs these, and they are all paths
    write_shareable(path, {"schema": SCHEMA, "snapshot": msgspec.to_builtins(replace(snapshot, software=software))})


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
    """The part of the file that every format has."""

    schema: int


class _Document(_Header):
    snapshot: Snapshot
