"""Reads builds from an interpreter's folders or from a wheel, without running any of their code."""

import errno
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from email.parser import HeaderParser
from pathlib import Path

from packaging.utils import canonicalize_name

from surefit.doctor.builds.build import Build, Fatbins
from surefit.doctor.builds.elf import DamagedError, parse_elf
from surefit.doctor.builds.fatbin import compiler_release, merge_fatbins, read_fatbins
from surefit.doctor.builds.files import ZIP_ERRORS, Files, Folder, Wheel
from surefit.doctor.builds.frameworks import LAYOUTS, Layout

_ZIP_MAGIC = b"PK\x03\x04"
_GPU_WHEELS = "a Linux wheel of tensorflow, torch or jax-cuda12-pjrt"

_CUDNN_FLOOR = re.compile(r"nvidia[-_]cudnn[^;]{0,80}?[>=~]=\s*([0-9]{1,3}\.[0-9]{1,3})")

_ORIGIN = re.compile(r"\$(?:ORIGIN|\{ORIGIN\})(?:/|\Z)")
_CUDA_LIBRARY = re.compile(r"lib(cu(dart|blas|dnn|fft|file|pti|rand|solver|sparse)|nccl|nv(rtc|shmem|JitLink))\w*\.so")
_BAZEL_LEFTOVER = re.compile(r"_solib_|\.runfiles/")


class UnreadableBuildError(ValueError):
    """A build can't be read. The message names the file, the cause and the fix."""


class CpuOnlyWheelError(UnreadableBuildError):
    """The wheel is sound, and holds nothing for an NVIDIA GPU."""


@dataclass(frozen=True)
class _Distribution:
    """What a distribution's metadata says of it."""

    name: str
    version: str
    cudnn: str | None = None
    """The oldest cuDNN that its requirements admit."""


@dataclass(frozen=True)
class _Library:
    """The GPU code in one shared library, and what it links to."""

    fatbins: tuple[Fatbins, ...]
    compiler: str | None
    linked: tuple[str, ...]
    """The CUDA libraries among those that it needs."""


def installed_builds(folders: Sequence[Path]) -> tuple[Build, ...]:
    """The builds for NVIDIA GPUs that an interpreter with this sys.path would import."""
    places = [Folder(folder) for folder in folders]
    builds = []
    for layout in LAYOUTS:
        try:
            builds.append(_build(layout, places))
        except DamagedError as error:
            fix = f"reinstall {layout.framework}, with pip's --force-reinstall --no-cache-dir"
            raise UnreadableBuildError(f"{error}; {fix}") from None
    return tuple(build for build in builds if build)


def wheel_build(path: Path) -> Build:
    """The build in a wheel. It unpacks one library at a time into the temporary folder."""
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise UnreadableBuildError(f"{path.name} isn't a regular file; give the path of a .whl file")
        with path.open("rb") as file:
            if file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
                raise UnreadableBuildError(f"{path.name} isn't a wheel: it is no zip archive; give {_GPU_WHEELS}")
            with zipfile.ZipFile(file) as archive:
                return _wheel_build(Wheel(archive, path.stat().st_size), path.name)
    except DamagedError as error:
        raise UnreadableBuildError(f"in {path.name}, {error}; download the wheel again") from None
    except ZIP_ERRORS as error:
        raise UnreadableBuildError(f"{path.name} is truncated or damaged ({error}); download it again") from None
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "set TMPDIR to a folder with 2 GB free" if is_full else "check the path and its permissions"
        raise UnreadableBuildError(f"can't read {path.name} ({error.strerror or error}); {fix}") from None


def _wheel_build(wheel: Wheel, name: str) -> Build:
    distribution = _find_distribution(wheel, ".*")
    if not distribution:
        raise UnreadableBuildError(
            f"{name} isn't a wheel: it has no metadata in a dist-info folder; give {_GPU_WHEELS}"
        )
    for layout in LAYOUTS:
        build = _build(layout, [wheel])
        if build and build.fatbins:
            return build
    held = [package.folder for layout in LAYOUTS for package in layout.packages if package.is_in(wheel)]
    if not held:
        raise UnreadableBuildError(f"{name} holds no libraries of TensorFlow, JAX or PyTorch; give {_GPU_WHEELS}")
    if not any(map(wheel.libraries, held)):
        raise UnreadableBuildError(f"{name} holds no Linux libraries, and only those can be read; give {_GPU_WHEELS}")
    raise CpuOnlyWheelError(
        f"{distribution.name} {distribution.version} holds no code for NVIDIA GPUs, so alone it can't use one; "
        "install tensorflow[and-cuda], jax[cuda12] or a CUDA build of torch"
    )


def _build(layout: Layout, places: Sequence[Files]) -> Build | None:
    declarations = []
    distributions = []
    libraries: list[_Library] = []
    for package in layout.packages:
        files = next(filter(package.is_in, places), None)
        if files and (declaration := package.declaration(files, package.folder)):
            declarations.append(declaration)
            distributions.append(_find_distribution(files, package.distributions))
            is_vague = "." not in (declaration.cuda or "")
            libraries += _read_libraries(files, package.folder, layout.framework, wants_compiler=is_vague)
    if not declarations:
        return None
    declared = declarations[0]
    published = [each for each in distributions if each] or [_Distribution(layout.framework, "unknown")]
    cudnn = next((each.cudnn for each in published if each.cudnn), declared.cudnn)
    sonames = {*declared.opened, *(name for library in libraries for name in library.linked)}
    if cudnn and declared.opened:
        sonames.add(f"libcudnn.so.{cudnn.partition('.')[0]}")
    return Build(
        layout.framework,
        published[0].name,
        published[0].version,
        cuda=next((library.compiler for library in libraries if library.compiler), declared.cuda),
        cudnn=cudnn,
        libraries=tuple(sorted(sonames)),
        fatbins=merge_fatbins(fatbins for library in libraries for fatbins in library.fatbins),
    )


def _find_distribution(files: Files, names: str) -> _Distribution | None:
    """The distribution whose canonical name matches the pattern `names`.

    tensorflow and tensorflow-gpu overwrite each other's files, so of several the last installed is the one that counts.
    """
    candidates = [
        path
        for path in files.metadata()
        if re.fullmatch(names, canonicalize_name(re.split(r"-|\.(?:egg|dist)-info", path)[0])) and files.has(path)
    ]
    if not candidates:
        return None
    headers = HeaderParser().parsestr(files.text(max(candidates, key=files.installed_at)))
    if not (headers["Name"] and headers["Version"]):
        return None
    floors = (_CUDNN_FLOOR.match(str(requirement)) for requirement in headers.get_all("Requires-Dist", []))
    cudnn = next((floor[1] for floor in floors if floor), None)
    return _Distribution(canonicalize_name(str(headers["Name"])), str(headers["Version"]), cudnn)


def _read_libraries(files: Files, package: str, framework: str, *, wants_compiler: bool) -> Iterator[_Library]:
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
                fatbins = merge_fatbins(read_fatbins(image, elf))
                compiler = compiler_release(image, elf) if wants_compiler else None
        except DamagedError as error:
            raise DamagedError(f"{name} is damaged: {error}") from None
        search_paths = _relative_search_paths(name, elf.search_paths)
        for needed in elf.needed:
            if needed.startswith(f"lib{framework}") and needed not in known:
                known.add(needed)
                names += [path for folder in search_paths if files.has(path := f"{folder}/{needed}")][:1]
        yield _Library(fatbins, compiler, tuple(filter(_CUDA_LIBRARY.match, elf.needed)))


def _relative_search_paths(library: str, paths: tuple[str, ...]) -> tuple[str, ...]:
    """The search paths under $ORIGIN. An absolute one names the machine that built it, or else the user's home."""
    folders = (
        posixpath.normpath(f"{posixpath.dirname(library)}/{path[origin.end() :]}")
        for path in paths
        if (origin := _ORIGIN.match(path)) and not _BAZEL_LEFTOVER.search(path)
    )
    return tuple(dict.fromkeys(folders))
