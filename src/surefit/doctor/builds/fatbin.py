"""Finds the fatbins in a library, and reads their targets.

NVIDIA publishes no specification. The fields are little-endian, at these offsets. A container: 0 the magic number,
4 version 1, 6 header size 16, 8 the entries' bytes. An entry: 0 kind, 4 header size, 8 payload size, 24 and 26 minor
and major PTX version, 28 architecture, 40 flags, 56 unpacked size. cuobjdump doesn't list `.rodata`, which holds three
quarters of a recent TensorFlow's fatbins.
"""

import re
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import zstandard

from surefit.doctor.builds.build import Fatbins
from surefit.doctor.builds.elf import DamagedError, Elf, Image, first_bytes

_MAGIC = bytes.fromhex("50ed55ba 0100 1000")  # with the version and the header's size
_CONTAINER = struct.Struct("<8xQ")
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ8xQ")
_PTX, _SASS = 1, 2
_LZ4, _ZSTD, _EXACT, _FAMILY = 0x2000, 0x8000, 0x100000, 0x200000
_ARCHITECTURES = range(10, 1000)
_PTX_HEAD_BYTES = 256
_PTX_TARGET = re.compile(rb"\.target\s+sm_([1-9][0-9]{1,2}[af]?)\W")
_COMPILER_NOTE = re.compile(rb"tools, release ([0-9]{1,2}\.[0-9]), V")

_LZ4_SHORTEST_MATCH = 4
_LZ4_LONG = 15
_ZSTD_LARGEST_BLOCK = 1 << 17
_ZSTD_LARGEST_WINDOW = 1 << 27


@dataclass(frozen=True, slots=True)
class _Entry:
    """One image in a fatbin: machine code or PTX for one target."""

    kind: int
    target: str
    isa: tuple[int, int]
    unpacked_bytes: int
    flags: int
    payload: range


def read_fatbins(image: Image, elf: Elf) -> Iterator[Fatbins]:
    """Each fatbin that the library can load, alone. `__nv_relfatbin` is left out: it was only the linker's input."""
    # TensorFlow's generated kernels lie in .rodata, among other constants that may look like a fatbin by chance.
    for name, holds_only_fatbins in ((".nv_fatbin", True), (".rodata", False)):
        for entries in _containers(image, elf.sections.get(name, range(0)), holds_only_fatbins):
            if entries:
                yield _summary(image, entries)


def merge_fatbins(fatbins: Iterable[Fatbins]) -> tuple[Fatbins, ...]:
    """Merges the fatbins that have the same targets, the commonest first."""
    counts: Counter[Fatbins] = Counter()
    ptx_bytes: Counter[Fatbins] = Counter()
    for group in fatbins:
        kind = replace(group, count=0, ptx_bytes=0)
        counts[kind] += group.count
        ptx_bytes[kind] += group.ptx_bytes
    return tuple(replace(kind, count=count, ptx_bytes=ptx_bytes[kind]) for kind, count in counts.most_common())


def compiler_release(image: Image, elf: Elf) -> str | None:
    """The CUDA release whose ptxas signed the machine code, where compression has left a signature legible."""
    section = elf.sections.get(".nv_fatbin", range(0))
    note = _COMPILER_NOTE.search(image, section.start, section.stop)
    return note[1].decode() if note else None


def _containers(image: Image, section: range, holds_only_fatbins: bool) -> Iterator[list[_Entry]]:
    at = section.start
    while (at := image.find(_MAGIC, at, section.stop)) >= 0 and at + _CONTAINER.size <= section.stop:
        start = at
        (size,) = _CONTAINER.unpack_from(image, at)
        at += _CONTAINER.size
        end = at + size
        entries = []
        while at < end <= section.stop and (entry := _entry(image, at, end)):
            entries.append(entry)
            at = entry.payload.stop
        if at == end:
            yield [entry for entry in entries if entry.kind in (_PTX, _SASS)]
        elif holds_only_fatbins:
            raise DamagedError(f"the GPU code at byte {start:,} is cut short or malformed")


def _entry(image: Image, at: int, end: int) -> _Entry | None:
    """Parses the entry that starts at `at`. None if no sound one does."""
    if at + _ENTRY.size > end:
        return None
    kind, header_size, size, minor, major, architecture, flags, unpacked_size = _ENTRY.unpack_from(image, at)
    payload = range(at + header_size, at + header_size + size)
    has_odd_target = kind in (_PTX, _SASS) and architecture not in _ARCHITECTURES
    if header_size < _ENTRY.size or payload.stop > end or has_odd_target:
        return None
    suffix = "a" if flags & _EXACT else "f" if flags & _FAMILY else ""
    return _Entry(kind, f"{architecture}{suffix}", (major, minor), unpacked_size or size, flags, payload)


def _summary(image: Image, entries: list[_Entry]) -> Fatbins:
    ptx = [entry for entry in entries if entry.kind == _PTX]
    return Fatbins(
        count=1,
        sass=_in_order(entry.target for entry in entries if entry.kind == _SASS),
        ptx=_in_order(_ptx_target(image, entry) for entry in ptx),
        ptx_isa=max((entry.isa for entry in ptx), default=None),
        ptx_bytes=max((entry.unpacked_bytes for entry in ptx), default=0),
        has_zstd=any(entry.flags & _ZSTD for entry in entries),
    )


def _ptx_target(image: Image, entry: _Entry) -> str:
    """The target in the text, which the driver goes by. TensorFlow 2.18 labels 90a, which no later GPU runs, as 90."""
    size = min(_PTX_HEAD_BYTES, entry.unpacked_bytes)  # no further, or the padding would be taken for data
    if entry.flags & _ZSTD:
        head = _zstd_head(image, entry.payload, size)
    elif entry.flags & _LZ4:
        head = lz4_head(image, entry.payload, size)
    else:
        head = first_bytes(image, entry.payload, size)
    stated = _PTX_TARGET.search(head)
    return stated[1].decode() if stated else entry.target


def _in_order(targets: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(targets), key=lambda target: (int(target.rstrip("af")), target)))


def _zstd_head(image: Image, payload: range, size: int) -> bytes:
    """The first `size` bytes of a zstd payload. A build holds hundreds of megabytes of PTX, and only heads matter."""
    frame = first_bytes(image, payload, 2 * _ZSTD_LARGEST_BLOCK)  # zstd yields nothing until it has a whole block
    try:
        return zstandard.ZstdDecompressor(max_window_size=_ZSTD_LARGEST_WINDOW).stream_reader(frame).read(size)
    except zstandard.ZstdError as error:
        raise DamagedError(f"its GPU code doesn't unpack ({error})") from None


def lz4_head(image: Image, payload: range, size: int) -> bytes:
    """The first `size` bytes of a raw LZ4 block. The lz4 package can't stop early: it unpacks all or nothing."""
    block = first_bytes(image, payload, 16 * size)  # ample, even where a long run's length comes first
    head = bytearray()
    at = 0
    while at < len(block) and len(head) < size:
        literals, match = divmod(block[at], 16)
        literals, at = _lz4_length(block, at + 1, literals)
        head += block[at : at + min(literals, size)]
        at += literals
        if at + 2 > len(block) or len(head) >= size:
            break
        distance = int.from_bytes(block[at : at + 2], "little")
        if not 0 < distance <= len(head):
            raise DamagedError("its GPU code doesn't unpack (an LZ4 match points outside the text)")
        match, at = _lz4_length(block, at + 2, match)
        match = min(match + _LZ4_SHORTEST_MATCH, size)
        # A match may overlap its own output, and then repeats.
        head += (head[-distance:] * (match // distance + 1))[:match]
    return bytes(head[:size])


def _lz4_length(block: bytes, at: int, length: int) -> tuple[int, int]:
    has_more = length == _LZ4_LONG
    while has_more and at < len(block):
        length += block[at]
        has_more = block[at] == 0xFF
        at += 1
    return length, at
