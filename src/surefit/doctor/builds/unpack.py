"""The first bytes of a compressed payload. A build holds hundreds of megabytes of PTX, and only its heads matter."""

import zstandard

from surefit.doctor.builds.elf import Image, first_bytes
from surefit.doctor.builds.errors import DamagedError

_LZ4_SHORTEST_MATCH = 4
_LZ4_LONG = 15
_ZSTD_LARGEST_BLOCK = 1 << 17
_ZSTD_LARGEST_WINDOW = 1 << 27


def zstd_head(image: Image, payload: range, size: int) -> bytes:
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
