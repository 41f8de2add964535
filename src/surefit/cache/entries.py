"""A cache whose files Surefit writes itself.

An entry is a file named by the SHA-256 of its key. It holds the SHA-256 of its content, then the content.
"""

import contextlib
import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from surefit.cache import folders
from surefit.protocol.journal import Journal

_DIGEST_BYTES = 32
_TRIMS_PER_LIMIT = 16  # how often the folder is trimmed while as many bytes as its limit are written

Key = Sequence[str | bytes]


class Cache:
    """Bytes by key, in one folder. With no folder, nothing is kept."""

    def __init__(self, folder: Path | None, journal: Journal) -> None:
        self._folder = folder
        self._journal = journal
        self._writable = True
        self._bytes_until_trim = 0

    def get(self, key: Key, make: Callable[[], bytes]) -> bytes:
        """The entry for `key`; `make` builds one that is missing or damaged."""
        content = self.read(key)
        if content is None:
            self.write(key, content := make())
        return content

    def read(self, key: Key) -> bytes | None:
        if self._folder is not None:
            with contextlib.suppress(OSError):
                stored = (entry := self._folder / name_of(key)).read_bytes()
                folders.make_private(self._folder)
                if stored[:_DIGEST_BYTES] == _digest(stored[_DIGEST_BYTES:]):
                    with contextlib.suppress(OSError):  # a read-only cache still serves
                        os.utime(entry)
                    return stored[_DIGEST_BYTES:]
        return None

    def write(self, key: Key, content: bytes) -> None:
        if self._folder is None or not self._writable:
            return
        try:
            self._store(self._folder, name_of(key), content)
        except FileNotFoundError:  # it has just been cleared
            pass
        except OSError as error:
            self._writable = False
            self._journal.add(folders.unusable(self._folder, error))

    def _store(self, folder: Path, name: str, content: bytes) -> None:
        folders.make_private(folder)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # another run never sees half an entry
            draft = Path(scratch, name)
            draft.write_bytes(_digest(content) + content)
            draft.replace(folder / name)
        self._bytes_until_trim -= len(content)
        if self._bytes_until_trim < 0 and folder.name in folders.KINDS:
            folders.trim(folder)
            self._bytes_until_trim = folders.KINDS[folder.name].most_bytes // _TRIMS_PER_LIMIT


def processor_kind() -> str:
    """The CPU's model and features, to key machine code by: machines that share a home folder may differ in them."""
    with Path("/proc/cpuinfo").open(encoding="ascii", errors="replace") as lines:
        first = itertools.takewhile(str.strip, lines)
        return "".join(line for line in first if line.startswith(("model name", "flags", "CPU part", "Features")))


def name_of(key: Key) -> str:
    return _digest(b"".join(_digest(os.fsencode(part)) for part in key)).hex()


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
