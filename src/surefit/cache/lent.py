"""Guards a folder that a framework caches in. It takes a damaged file there, or a full disk, for a fatal error."""

import contextlib
import errno
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from surefit.cache import folders

_LEAST_FREE_BYTES = 1 << 30


@contextlib.contextmanager
def lent(cache: Path, folder: Path, pattern: str) -> Iterator[None]:
    """Checks `folder`, within `cache`, for a framework to use. `pattern` matches the files that it has finished."""
    folders.make_private(cache)
    folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise OSError(errno.ENOSPC, "under 1 GiB is free there")
    with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:  # a read-only mount, or a quota
        probe.write(b"?")
    folders.trim(cache)
    _seal(folder, pattern, checks=True)
    yield
    with contextlib.suppress(OSError):  # the next run seals them
        _seal(folder, pattern, checks=False)
        folders.trim(cache)


def _seal(folder: Path, pattern: str, checks: bool) -> None:
    """Puts a checksum beside each new file. With `checks`, it removes the files that no longer have theirs."""
    for path in folder.glob(pattern):
        seal = path.with_name(f"{path.name}.crc")
        with contextlib.suppress(FileNotFoundError):  # another run has removed it
            if not seal.exists():
                seal.write_text(_checksum(path), encoding="ascii")
            elif checks and seal.read_bytes() != _checksum(path).encode():
                path.unlink()
                seal.unlink()


def _checksum(path: Path) -> str:
    return f"{zlib.crc32(path.read_bytes()):08x}"
