"""Reads builds from an interpreter's folders or from a wheel, without running any of their code."""

import errno
import zipfile
from collections.abc import Sequence
from pathlib import Path

from surefit.doctor.builds.build import Build
from surefit.doctor.builds.distributions import Distribution, find_distribution
from surefit.doctor.builds.errors import CpuOnlyWheelError, DamagedError, UnreadableBuildError
from surefit.doctor.builds.fatbin import tally
from surefit.doctor.builds.files import ZIP_ERRORS, Files, Folder, Wheel
from surefit.doctor.builds.frameworks import LAYOUTS, Layout
from surefit.doctor.builds.libraries import Library, read_libraries

_ZIP_MAGIC = b"PK\x03\x04"
_GPU_WHEELS = "a Linux wheel of tensorflow, torch or jax-cuda12-pjrt"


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
    distribution = find_distribution(wheel, ".*")
    if not distribution:
        raise UnreadableBuildError(
            f"{name} isn't a wheel: it has no metadata in a dist-info folder; give {_GPU_WHEELS}"
        )
    for layout in LAYOUTS:
        build = _build(layout, [wheel])
        if build and build.fatbins:
            return build
    held = [
        package.folder
        for layout in LAYOUTS
        for package in layout.packages
        if wheel.has(f"{package.folder}/{package.marker}")
    ]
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
    libraries: list[Library] = []
    for package in layout.packages:
        files = next((files for files in places if files.has(f"{package.folder}/{package.marker}")), None)
        if files and (declaration := package.declaration(files, package.folder)):
            declarations.append(declaration)
            distributions.append(find_distribution(files, package.distributions))
            is_vague = "." not in (declaration.cuda or "")
            libraries += read_libraries(files, package.folder, layout.framework, wants_compiler=is_vague)
    if not declarations:
        return None
    declared = declarations[0]
    published = [each for each in distributions if each] or [Distribution(layout.framework, "unknown")]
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
        fatbins=tally(fatbins for library in libraries for fatbins in library.fatbins),
    )
