"""Parses the few parts of a shared library that tell of its GPU code and of what it loads.

TensorFlow has some eighty libraries. pyelftools takes longer to import and list their sections than the whole
reading takes with `struct`.
"""

import mmap
import struct
from dataclasses import dataclass

Image = bytes | mmap.mmap
"""A whole library."""

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits and little-endian, as every platform of CUDA's is
_HEADER = struct.Struct("<40xQ10xHHH")
_SECTION = struct.Struct("<II16xQQ24x")
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_NOT_IN_FILE = 8
_END, _NEEDED, _SONAME, _RPATH, _RUNPATH = 0, 1, 14, 15, 29
# Far above any real library's. They bound the work that a corrupt one can cause.
_LONGEST_NAME = 255
_LONGEST_SEARCH_PATH = 1 << 20
_MOST_DYNAMIC_ENTRIES = 4096


class DamagedError(ValueError):
    """Bytes that break their format. The message completes "the library is damaged: ..."."""


@dataclass(frozen=True)
class Elf:
    """A shared library's sections, and what it tells the loader."""

    sections: dict[str, range]
    """Each section's bytes in the file, by name."""
    soname: str | None
    needed: tuple[str, ...]
    search_paths: tuple[str, ...]


def parse_elf(image: Image) -> Elf:
    sections = _sections(image)
    strings = sections.get(".dynstr", range(0))
    entries = _dynamic_entries(image, sections.get(".dynamic", range(0)))
    by_tag = dict(entries)
    path_at = by_tag.get(_RUNPATH, by_tag.get(_RPATH))  # the loader ignores RPATH beside RUNPATH
    paths = [] if path_at is None else _string(image, strings, path_at, _LONGEST_SEARCH_PATH).split(":")
    return Elf(
        sections,
        soname=_string(image, strings, by_tag[_SONAME]) if _SONAME in by_tag else None,
        needed=tuple(_string(image, strings, at) for tag, at in entries if tag == _NEEDED),
        search_paths=tuple(paths),
    )


def first_bytes(image: Image, span: range, most: int) -> bytes:
    return image[span.start : min(span.start + most, span.stop)]


def _sections(image: Image) -> dict[str, range]:
    if image[: len(_MAGIC)] != _MAGIC:
        raise DamagedError("it isn't a 64-bit Linux library")
    _span(image, 0, _HEADER.size, "its header")
    table_at, entry_size, count, names_index = _HEADER.unpack_from(image)
    if entry_size != _SECTION.size or names_index >= count:
        raise DamagedError("it has no usable table of sections")
    table = _span(image, table_at, count * entry_size, "its table of sections")
    headers = list(_SECTION.iter_unpack(image[table.start : table.stop]))
    _, _, names_at, names_size = headers[names_index]
    names = _span(image, names_at, names_size, "its table of names")
    return {
        _string(image, names, name_at): _span(image, offset, size, "a section")
        for name_at, kind, offset, size in headers
        if kind != _NOT_IN_FILE
    }


def _dynamic_entries(image: Image, section: range) -> list[tuple[int, int]]:
    entries = []
    for offset in section[:: _DYNAMIC_ENTRY.size][: min(len(section) // _DYNAMIC_ENTRY.size, _MOST_DYNAMIC_ENTRIES)]:
        tag, value = _DYNAMIC_ENTRY.unpack_from(image, offset)
        if tag == _END:
            break
        entries.append((tag, value))
    return entries


def _span(image: Image, offset: int, size: int, what: str) -> range:
    if offset + size > len(image):
        raise DamagedError(f"{what} should end at byte {offset + size:,}, and the file has {len(image):,}")
    return range(offset, offset + size)


def _string(image: Image, table: range, offset: int, longest: int = _LONGEST_NAME) -> str:
    if offset >= len(table):
        raise DamagedError("a name lies outside its table")
    return first_bytes(image, table[offset:], longest).partition(b"\0")[0].decode(errors="replace")
