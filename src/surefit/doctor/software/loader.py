"""Which file the dynamic loader would take for a soname, by the rules of ld.so(8). Nothing is loaded."""

import mmap
import os
import re
import shutil
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from surefit.doctor.builds.elf import DamagedError, parse_elf
from surefit.doctor.software.facts import Source
from surefit.doctor.software.surroundings import SearchContext, run_program

Location = tuple[Source, Path]
_ELF_64 = b"\x7fELF\x02"
_DT_RUNPATH = 29
_DEFAULT_FOLDERS = ("lib/{}-linux-gnu", "usr/lib/{}-linux-gnu", "lib64", "usr/lib64", "lib", "usr/lib")


@dataclass(frozen=True)
class Linkage:
    """What an executable or a library tells the loader."""

    needed: tuple[str, ...] = ()
    rpath: tuple[Path, ...] = ()
    runpath: tuple[Path, ...] | None = None
    """The RUNPATH's folders. If there is one, even an empty one, every RPATH is ignored."""


def read_linkage(path: Path) -> Linkage:
    """Reads a file's linkage, which is empty if it is no whole ELF file."""
    if not is_loadable(path):
        return Linkage()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        try:
            elf = parse_elf(image)
        except DamagedError:
            return Linkage()
        dynamic = elf.sections.get(".dynamic", range(0))
        has_runpath = (_DT_RUNPATH,) in struct.iter_unpack("<q8x", image[dynamic.start : dynamic.stop])
    # Bazel leaves thousands of entries, most of them repeated or naming its own build folders.
    entries = (entry for entry in dict.fromkeys(elf.search_paths) if entry and "/_solib_" not in entry)
    expanded = (entry.replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", str(path.parent)) for entry in entries)
    folders = tuple(Path(os.path.realpath(entry)) for entry in expanded)
    return Linkage(elf.needed, runpath=folders) if has_runpath else Linkage(elf.needed, rpath=folders)


def is_loadable(path: Path) -> bool:
    """Whether the loader would take a file. It passes over what it can't open, and over 32-bit libraries."""
    try:
        with path.open("rb") as file:
            return file.read(len(_ELF_64)) == _ELF_64
    except OSError:
        return False


class Loader:
    """A model of the dynamic loader's search in one interpreter's process."""

    def __init__(self, context: SearchContext) -> None:
        self._context = context
        self._linkages: dict[Path, Linkage] = {}

    def linkage(self, path: Path) -> Linkage:
        if path not in self._linkages:
            self._context.consulted.add(path)
            self._linkages[path] = read_linkage(path)
        return self._linkages[path]

    def places(self, soname: str, dependents: Sequence[Path], preloaded: Sequence[Path] = ()) -> Iterator[Location]:
        """The folders to search, in order. `dependents` is the library that asks, the one that loaded it, and so on."""
        chain = [self.linkage(path) for path in (*dependents, self._context.interpreter.executable.resolve())]
        runpath = chain[0].runpath
        if runpath is None:
            yield from (("RPATH", folder) for linkage in chain for folder in linkage.rpath)
        yield from (("preloaded", folder) for folder in preloaded)
        yield from (("LD_LIBRARY_PATH", folder) for folder in self._context.listed_in("LD_LIBRARY_PATH"))
        yield from (("RUNPATH", folder) for folder in runpath or ())
        stem = soname.partition(".so")[0]
        yield from (("system", path.parent) for path in self._cache.get(stem, []) if path.name == soname)
        yield from (("system", self._context.root / folder.format(os.uname().machine)) for folder in _DEFAULT_FOLDERS)

    def cached_releases(self, soname: str) -> list[Path]:
        return self._cache.get(soname.partition(".so")[0], [])

    @cached_property
    def _cache(self) -> dict[str, list[Path]]:
        """ld.so.cache, by the libraries' names without their suffixes."""
        root, cache = self._context.root, dict[str, list[Path]]()
        ldconfig = shutil.which("ldconfig", path=f"{root / 'sbin'}{os.pathsep}{root / 'usr/sbin'}")
        if self._context.has(root / "etc/ld.so.cache") and ldconfig:
            listing = run_program([ldconfig, "-p"], {}).stdout
            for stem, path in re.findall(r"^\s+(\S+?)\.so\S* .*=> (.+)$", listing, re.M):
                cache.setdefault(stem, []).append(Path(path))
        return cache
