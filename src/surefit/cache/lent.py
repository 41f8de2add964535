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
    _update_checksums(folder, pattern, verify=True)
    yield
    with contextlib.suppress(OSError):  # the next run writes their checksums
        _update_checksums(folder, pattern, verify=False)
        folders.trim(cache)


def _update_checksums(folder: Path, pattern: str, verify: bool) -> None:
    """Puts a checksum beside each new file. With `verify`, it removes the files that no longer have theirs."""
    for path in folder.glob(pattern):
        stored = path.with_name(f"{path.name}.crc")
        with contextlib.suppress(FileNotFoundError):  # another run has removed it
            if not stored.exists():
                stored.write_text(_checksum(path), encoding="ascii")
            elif verify and stored.read_bytes() != _checksum(path).encode():
                path.unlink()
                stored.unlink()


def _checksum(path: Path) -> str:
    return f"{zlib.crc32(path.read_bytes()):08x}"
