"""Reads the shared libraries of a package."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from surefit.doctor.builds.build import Fatbins
from surefit.doctor.builds.elf import parse_elf
from surefit.doctor.builds.errors import DamagedError
from surefit.doctor.builds.fatbin import compiler_release, read_fatbins, tally
from surefit.doctor.builds.files import Files

_ORIGIN = re.compile(r"\$(?:ORIGIN|\{ORIGIN\})(?:/|\Z)")
_CUDA_LIBRARY = re.compile(r"lib(cu(dart|blas|dnn|fft|file|pti|rand|solver|sparse)|nccl|nv(rtc|shmem|JitLink))\w*\.so")
_BAZEL_LEFTOVER = re.compile(r"_solib_|\.runfiles/")


@dataclass(frozen=True)
class Library:
    """The GPU code in one shared library, and what it links to."""

    fatbins: tuple[Fatbins, ...]
    compiler: str | None
    linked: tuple[str, ...]
    """The CUDA libraries among those that it needs."""


def read_libraries(files: Files, package: str, framework: str, *, wants_compiler: bool) -> Iterator[Library]:
    """Reads a package's libraries, and the framework's own that they load from elsewhere, such as conda's lib."""
    names = files.libraries(package)
    known = {posixpath.basename(name) for name in names}
    loaded = set()
    for name in names:  # grows as it goes
        try:
            with files.image(name) as image:
                elf = parse_elf(image)
                # libfoo.so, libfoo.so.2 and libfoo.so.2.1 are links or copies of one library.
                identity = posixpath.dirname(name), elf.soname or name
                if identity in loaded:
                    continue
                loaded.add(identity)
                fatbins = tally(read_fatbins(image, elf))
                compiler = compiler_release(image, elf) if wants_compiler else None
        except DamagedError as error:
            raise DamagedError(f"{name} is damaged: {error}") from None
        search_paths = _relative_search_paths(name, elf.search_paths)
        for needed in elf.needed:
            if needed.startswith(f"lib{framework}") and needed not in known:
                known.add(needed)
                names += [path for folder in search_paths if files.has(path := f"{folder}/{needed}")][:1]
        yield Library(fatbins, compiler, tuple(filter(_CUDA_LIBRARY.match, elf.needed)))


def _relative_search_paths(library: str, paths: tuple[str, ...]) -> tuple[str, ...]:
    """The search paths under $ORIGIN. An absolute one names the machine that built it, or else the user's home."""
    folders = (
        posixpath.normpath(f"{posixpath.dirname(library)}/{path[origin.end() :]}")
        for path in paths
        if (origin := _ORIGIN.match(path)) and not _BAZEL_LEFTOVER.search(path)
    )
    return tuple(dict.fromkeys(folders))
