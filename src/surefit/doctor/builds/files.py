"""The files of a build, by the names that they have once installed, whether they lie in folders or in a wheel."""

import mmap
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Protocol

from surefit.doctor.builds.elf import DamagedError, Image

_LIBRARY = re.compile(r"\.so(\.[0-9]+)*\Z")
_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
_RELOCATED = re.compile(r"^[^/]+\.data/(?:purelib|platlib)/")
_LONGEST_TEXT = 1 << 20
# They hold no library that is loaded, and most of TensorFlow's 25,000 files.
_SKIPPED_FOLDERS = {"include", "__pycache__"}
# Real wheels unpack to under five times their size.
_MOST_EXPANSION = 50
_SMALLEST_BOMB = 1 << 24
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError, OverflowError)


class Files(Protocol):
    """Read access to installed packages, in a folder or a wheel."""

    def has(self, name: str) -> bool: ...

    def text(self, name: str) -> str:
        """A file's text, which is empty if there is no such file."""

    def libraries(self, package: str) -> list[str]:
        """The shared libraries at any depth below a package's folder."""

    def image(self, name: str) -> AbstractContextManager[Image]: ...

    def metadata(self) -> list[str]:
        """The names of the distributions' METADATA files."""

    def installed_at(self, name: str) -> float: ...


class Folder:
    """The files under one entry of sys.path."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path / name)  # noqa: PTH113 (Path.is_file raises on a folder that can't be entered)

    def text(self, name: str) -> str:
        if not self.has(name):
            return ""
        with (self.path / name).open("rb") as file:
            return _text(file)

    def libraries(self, package: str) -> list[str]:
        found = []
        for folder, folders, names in os.walk(self.path / package):
            folders[:] = set(folders) - _SKIPPED_FOLDERS
            found += [Path(folder, name).relative_to(self.path).as_posix() for name in names if _LIBRARY.search(name)]
        return sorted(filter(self.has, found))

    @contextmanager
    def image(self, name: str) -> Iterator[Image]:
        with (self.path / name).open("rb") as file, _mapped(file) as image:
            yield image

    def metadata(self) -> list[str]:
        # Conda and old setuptools leave an egg-info, which is a folder or a single file.
        patterns = ("*.dist-info/METADATA", "*.egg-info/PKG-INFO", "*.egg-info")
        return [path.relative_to(self.path).as_posix() for pattern in patterns for path in self.path.glob(pattern)]

    def installed_at(self, name: str) -> float:
        return (self.path / name).stat().st_mtime


class Wheel:
    """The files in a wheel."""

    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        _refuse_odd_members(archive.infolist(), size)
        self._archive = archive
        self._members = {_RELOCATED.sub("", member.filename): member for member in archive.infolist()}

    def has(self, name: str) -> bool:
        return name in self._members

    def text(self, name: str) -> str:
        if not self.has(name):
            return ""
        with self._archive.open(self._members[name]) as file:
            return _text(file)

    def libraries(self, package: str) -> list[str]:
        return sorted(
            name
            for name in self._members
            if name.startswith(f"{package}/") and _LIBRARY.search(name) and _SKIPPED_FOLDERS.isdisjoint(name.split("/"))
        )

    @contextmanager
    def image(self, name: str) -> Iterator[Image]:
        # A library's table of sections is at its end, and a deflated stream can't go back. On disk it costs no memory.
        with self._archive.open(self._members[name]) as member, tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(member, copy)
            copy.flush()
            with _mapped(copy) as image:
                yield image

    def metadata(self) -> list[str]:
        return [name for name in self._members if _METADATA.fullmatch(name)]

    def installed_at(self, name: str) -> float:
        return 0.0


def _refuse_odd_members(members: Sequence[zipfile.ZipInfo], size: int) -> None:
    unpacked = sum(member.file_size for member in members)
    if unpacked > max(_MOST_EXPANSION * size, _SMALLEST_BOMB):
        raise zipfile.BadZipFile(f"its {size:,} bytes claim to unpack to {unpacked:,}")
    for member in members:
        # zipfile bounds its memory only for these two methods, and wheels use no other.
        is_encrypted = member.flag_bits & 1
        if is_encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile(f"{member.filename!r} is encrypted or packed as no wheel is")
        if not 0 <= member.header_offset < size:
            raise zipfile.BadZipFile(f"{member.filename!r} lies outside the archive")


def _text(file: IO[bytes]) -> str:
    return file.read(_LONGEST_TEXT).decode(errors="replace")


def _mapped(file: IO[bytes]) -> mmap.mmap:
    if not os.fstat(file.fileno()).st_size:
        raise DamagedError("it is empty")
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
